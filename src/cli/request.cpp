#include "cli/request.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <functional>
#include <iomanip>
#include <limits>
#include <span>
#include <string_view>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "cli/values.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

// In the order of the enumerations.
constexpr auto kModes = std::to_array<std::string_view>({"in-place", "staged"});
constexpr auto kSchedules = std::to_array<std::string_view>({"relay", "broadcast"});
constexpr auto kTransports = std::to_array<std::string_view>({"auto", "mpi", "nccl"});

constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();

template <typename Enum>
Enum parse_choice(std::string_view typed, std::span<const std::string_view> names) {
  std::string word = parse_word(typed);
  std::ranges::replace(word, '_', '-');  // as the library spells it
  const auto found = std::ranges::find(names, word);
  if (found == names.end()) {
    throw UsageError(text("'", typed, "' is not one of ", join(names, ", ")));
  }
  return static_cast<Enum>(found - names.begin());
}

std::string parse_layout(std::string_view typed) {
  std::vector<std::string> names = parse_list(typed);
  std::ranges::sort(names);
  if (const auto twin = std::ranges::adjacent_find(names); twin != names.end()) {
    throw UsageError(text(*twin, " is given twice"));
  }
  return join(names, ",");
}

std::int64_t parse_bucket_size(std::string_view typed) {
  const std::int64_t bytes = parse_bytes(typed);
  if (bytes < kMinBucketBytes || bytes > kMaxBucketBytes) {
    throw UsageError(text("'", typed, "' is not from ", kMinBucketBytes, " bytes to ",
                          format_bytes(kMaxBucketBytes)));
  }
  return bytes;
}

std::filesystem::path parse_path(std::string_view typed) {
  if (typed.empty()) {
    throw UsageError("the name is empty");
  }
  return typed;
}

/// A flag whose value goes to `take`. Whatever that refuses is reported with the flag's name.
CLI::Option* add(CLI::App& app, const std::string& flag, const std::string& value,
                 const std::string& help, const std::function<void(std::string_view)>& take) {
  const auto take_all = [flag, take](const CLI::results_t& values) {
    try {
      std::ranges::for_each(values, take);
    } catch (const UsageError& error) {
      throw UsageError(text(flag, ": ", error.what()));
    }
    return true;
  };
  return app.add_option(flag, take_all, help)->type_name(value);
}

void add_common_flags(CLI::App& app, Request& request) {
  add(app, "--transport", "NAME", "auto, mpi or nccl [auto]",
      [&](auto typed) { request.options.transport = parse_choice<Transport>(typed, kTransports); });
  app.add_flag("--json", request.json, "Print one JSON object a line");
}

void add_timeout_flag(CLI::App& app, Options& options) {
  add(app, "--timeout", "SECONDS",
      text("Fail once a rank has been silent for this long [", options.timeout.count(), ']'),
      [&](auto typed) { options.timeout = parse_seconds(typed); });
}

/// Gives `--model`.
CLI::Option* add_update_flags(CLI::App& app, Request& request) {
  Options& options = request.options;
  CLI::Option* model = add(app, "--model", "DIR", "A Hugging Face folder", [&](auto typed) {
                         request.models.push_back(parse_path(typed));
                       })->required();
  add(app, "--trainer", "SIZES",
      "Any of tp, pp, vpp, dp, ep and etp, as in tp=3,pp=2 [all 1]. first_layers and last_layers "
      "give the ends of an uneven pipeline",
      [&](auto typed) { request.trainer = parse_trainer(typed); });
  add(app, "--rollout", "SIZES", "Any of tp, pp, ep and replicas [all 1]",
      [&](auto typed) { request.rollout = parse_rollout(typed); });
  add(app, "--family", "NAME", "The family that a model of another type is built like",
      [&](auto typed) { request.family = parse_word(typed); });
  add(app, "--layout", "NAME,...",
      "How engines keep weights: any of fp8-block, fp8-channel, fp8-tensor, int4, ue8m0, "
      "flashinfer, transposed and mla that go together [plain]",
      [&](auto typed) { request.layout = parse_layout(typed); });
  add(app, "--schedule", "NAME", "relay or broadcast [relay]",
      [&](auto typed) { options.schedule = parse_choice<Schedule>(typed, kSchedules); });
  add(app, "--mode", "NAME",
      "in-place, or staged: engines generate while a second copy arrives [in-place]",
      [&](auto typed) { options.mode = parse_choice<Mode>(typed, kModes); });
  app.add_flag("--delta", options.delta, "Send only the elements that changed since the last step");
  add(app, "--bucket-size", "SIZE", "The largest message [chosen by the plan]",
      [&](auto typed) { options.bucket_bytes = parse_bucket_size(typed); });
  add(app, "--max-open-size", "SIZE",
      text("A rank's memory for weights that await their layout [",
           format_bytes(options.max_open_bytes), ']'),
      [&](auto typed) { options.max_open_bytes = parse_bytes(typed); });
  return model;
}

void add_sync_flags(CLI::App& app, Request& request) {
  Options& options = request.options;
  add_update_flags(app, request)
      ->take_all()
      ->description("A Hugging Face folder. Repeat the flag for each next version");
  add(app, "--steps", "N", "Updates to run, cycling through the models [one each]",
      [&](auto typed) { request.steps = parse_integer(typed, 1, kLargest - 1); });
  app.add_flag_callback(
      "--no-share-rings", [&] { options.share_rings = false; },
      "Use the transport even between ranks of one host or GPU");
  add_timeout_flag(app, options);
  add(app, "--min-engines", "N",
      "Drop an engine that has lost a rank, if this many are left. Needs mpirun --with-ft ulfm",
      [&](auto typed) {
        options.min_engines = static_cast<int>(parse_integer(typed, 1, kMaxRanks));
      });
  app.add_flag_callback(
      "--no-checksums", [&] { options.checksums = false; },
      "Commit without comparing each bucket's checksum with its source's");
  add(app, "--trace", "FILE", "Write a timeline of all ranks, for Perfetto",
      [&](auto typed) { options.trace = parse_path(typed).string(); });
  CLI::Option* random =
      app.add_flag("--random", request.random, "Make weights from config.json alone");
  add(app, "--seed", "N", "The seed of the random weights [0]", [&](auto typed) {
    request.seed = parse_integer(typed, 0, kLargest);
  })->needs(random);
  app.add_flag("--check", request.check,
               "After each update, prove by digests that every engine holds what was sent");
  add(app, "--dump", "DIR", "Write each rollout rank's tensors here after the last update",
      [&](auto typed) { request.dump = parse_path(typed); });
}

void add_plan_flags(CLI::App& app, Request& request) {
  add_update_flags(app, request);
  add(app, "--ranks-per-node", "N",
      text("Consecutive ranks that share a node [", request.ranks_per_node, ']'), [&](auto typed) {
        request.ranks_per_node = static_cast<int>(parse_integer(typed, 1, kMaxRanks));
      });
  add(app, "--link", "RATE",
      text("What one node's network carries, each way [", format_rate(request.link), ']'),
      [&](auto typed) { request.link = parse_rate(typed); });
}

}  // namespace

Arguments parse_arguments(int argc, const char* const* argv) {
  Arguments arguments;
  Request& request = arguments.request;

  CLI::App app("Moves new weights from trainer ranks into rollout engines.", "weightcast");
  app.set_version_flag("--version", "weightcast " WEIGHTCAST_VERSION);
  app.require_subcommand(0, 1);
  CLI::App& sync = *app.add_subcommand("sync", "Move a checkpoint as a job would, under mpirun");
  CLI::App& plan = *app.add_subcommand("plan", "Show what an update costs, from config.json alone");
  CLI::App& doctor =
      *app.add_subcommand("doctor", "Compare the ranks and measure their links, under mpirun");
  add_sync_flags(sync, request);
  add_plan_flags(plan, request);
  add_timeout_flag(doctor, request.options);
  for (CLI::App* command : {&sync, &plan, &doctor}) {
    add_common_flags(*command, request);
  }

  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      throw UsageError("give a command, sync, plan or doctor; see --help");
    }
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return arguments;
  } catch (const CLI::ExtrasError& error) {
    arguments.error = text(error.what(), "; see --help, and put quotes round a value with spaces");
  } catch (const CLI::ParseError& error) {
    arguments.error = text(error.what(), "; see --help");
  } catch (const UsageError& error) {
    arguments.error = error.what();
  }
  // A mistyped command may be one rank of a job whose others are waiting for it.
  request.command = Command::sync;
  if (plan.parsed() || doctor.parsed()) {
    request.command = plan.parsed() ? Command::plan : Command::doctor;
  }
  request.steps = request.steps > 0 ? request.steps : std::ssize(request.models);
  // The ranks wait for one another's loading before they join, so joining is quick.
  request.options.join_timeout = request.options.timeout;
  return arguments;
}

void Arguments::check() const {
  if (error) {
    throw UsageError(*error);
  }
}

std::vector<Setting> settings(const Request& request) {
  const Options& options = request.options;
  std::string dump = "absent";
  if (request.dump) {
    std::error_code ignored;  // a folder that cannot be reached is reported when it is made
    dump = (weakly_canonical(absolute(*request.dump), ignored) / "").string();
  }
  return {
      {"the command", request.command == Command::doctor ? "doctor" : "sync"},
      {"the number of --model flags", text(request.models.size())},
      {"--trainer", format_sizes(request.trainer)},
      {"--rollout", format_sizes(request.rollout)},
      {"--layout", request.layout},
      {"--mode", name_of(options.mode)},
      {"--schedule", name_of(options.schedule)},
      {"--transport", name_of(options.transport)},
      {"--no-share-rings", options.share_rings ? "absent" : "given"},
      {"--delta", options.delta ? "given" : "absent"},
      {"--bucket-size", options.bucket_bytes ? text(*options.bucket_bytes) : "absent"},
      {"--max-open-size", text(options.max_open_bytes)},
      {"--timeout", text(std::setprecision(12), options.timeout.count())},
      {"--min-engines", options.min_engines ? text(*options.min_engines) : "absent"},
      {"--no-checksums", options.checksums ? "absent" : "given"},
      {"--trace", options.trace.empty() ? "absent" : "given"},
      {"--steps", text(request.steps)},
      {"--random", request.random ? "given" : "absent"},
      {"--seed", text(request.seed)},
      {"--check", request.check ? "given" : "absent"},
      {"--dump", dump},
      {"--json", request.json ? "given" : "absent"},
  };
}

std::string name_of(Mode mode) { return std::string(kModes.at(static_cast<std::size_t>(mode))); }

std::string name_of(Schedule schedule) {
  return std::string(kSchedules.at(static_cast<std::size_t>(schedule)));
}

std::string name_of(Transport transport) {
  return std::string(kTransports.at(static_cast<std::size_t>(transport)));
}

}  // namespace weightcast::cli
