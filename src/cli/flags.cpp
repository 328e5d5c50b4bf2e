#include "cli/flags.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <functional>
#include <iomanip>
#include <limits>
#include <span>
#include <string_view>

#include "base/limits.hpp"
#include "base/option_names.hpp"
#include "base/text.hpp"
#include "cli/values.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

/// The command runs under MPI, so it cannot use the last transport, `torch`, which needs a store.
constexpr auto kRunnableTransports = std::span(kTransportNames).first<kTransportNames.size() - 1>();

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
  if (const auto duplicate = std::ranges::adjacent_find(names); duplicate != names.end()) {
    throw UsageError(text(*duplicate, " is given twice"));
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

/// Adds a flag whose value goes to `take`. A UsageError from `take` gains the flag's name.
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

void add_common_flags(CLI::App& app, Flags& flags, std::span<const std::string_view> transports) {
  add(app, "--transport", "NAME", text(join(transports, ", "), " [auto]"),
      [&, transports](auto typed) {
        flags.options.transport = parse_choice<Transport>(typed, transports);
      });
  app.add_flag("--json", flags.json, "Print one JSON object a line");
}

void add_timeout_flag(CLI::App& app, Options& options) {
  add(app, "--timeout", "SECONDS",
      text("Fail once a rank has been silent for this long [", options.timeout.count(), ']'),
      [&](auto typed) { options.timeout = parse_seconds(typed); });
}

/// Returns the `--model` option.
CLI::Option* add_update_flags(CLI::App& app, Flags& flags) {
  Options& options = flags.options;
  CLI::Option* model = add(app, "--model", "DIR", "A Hugging Face folder", [&](auto typed) {
                         flags.models.push_back(parse_path(typed));
                       })->required();
  add(app, "--trainer", "SIZES",
      "Any of tp, pp, vpp, dp, ep and etp, as in tp=3,pp=2 [all 1]. first_layers and last_layers "
      "give the ends of an uneven pipeline",
      [&](auto typed) { flags.trainer = parse_trainer(typed); });
  add(app, "--rollout", "SIZES", "Any of tp, pp, dp, ep and replicas [all 1]",
      [&](auto typed) { flags.rollout = parse_rollout(typed); });
  add(app, "--family", "NAME", "The family that a model of another type is built like",
      [&](auto typed) { flags.family = parse_word(typed); });
  add(app, "--layout", "NAME,...",
      "How engines keep weights: any of fp8-block, fp8-channel, fp8-tensor, int8, int4, "
      "mxfp8, mxfp4, nvfp4, ue8m0, modelopt, torchao, flashinfer, transposed and mla that go "
      "together [plain]",
      [&](auto typed) { flags.layout = parse_layout(typed); });
  add(app, "--schedule", "NAME", "relay or broadcast [relay]",
      [&](auto typed) { options.schedule = parse_choice<Schedule>(typed, kScheduleNames); });
  add(app, "--mode", "NAME",
      "in-place, or staged: engines generate while a second copy arrives [in-place]",
      [&](auto typed) { options.mode = parse_choice<Mode>(typed, kModeNames); });
  app.add_flag("--delta", options.delta, "Send only the elements that changed since the last step");
  add(app, "--bucket-size", "SIZE", "The largest message [chosen by the plan]",
      [&](auto typed) { options.bucket_bytes = parse_bucket_size(typed); });
  add(app, "--max-open-size", "SIZE",
      text("A rank's memory for weights that await their layout [",
           format_bytes(options.max_open_bytes), ']'),
      [&](auto typed) { options.max_open_bytes = parse_bytes(typed); });
  return model;
}

void add_sync_flags(CLI::App& app, Flags& flags) {
  Options& options = flags.options;
  add_update_flags(app, flags)
      ->take_all()
      ->description("A Hugging Face folder. Repeat the flag for each next version");
  add(app, "--steps", "N", "Updates to run, cycling through the models [one each]",
      [&](auto typed) { flags.steps = parse_integer(typed, 1, kLargest - 1); });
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
      app.add_flag("--random", flags.random, "Make weights from config.json alone");
  add(app, "--seed", "N", "The seed of the random weights [0]", [&](auto typed) {
    flags.seed = parse_integer(typed, 0, kLargest);
  })->needs(random);
  app.add_flag("--delta-base-on-gpu", options.delta_base_on_gpu,
               "Keep the copy that deltas are taken against on the GPU, not in host memory")
      ->needs("--delta");
  app.add_flag("--check", flags.check,
               "After each update, prove by digests that every engine holds what was sent");
  add(app, "--dump", "DIR", "Write each rollout rank's tensors here after the last update",
      [&](auto typed) { flags.dump = parse_path(typed); });
}

void add_plan_flags(CLI::App& app, Flags& flags) {
  add_update_flags(app, flags);
  add(app, "--ranks-per-node", "N",
      text("Consecutive ranks that share a node [", flags.ranks_per_node, ']'), [&](auto typed) {
        flags.ranks_per_node = static_cast<int>(parse_integer(typed, 1, kMaxRanks));
      });
  Network& network = flags.network;
  add(app, "--nics", "N", text("The NICs of a node [", network.nics, ']'),
      [&](auto typed) { network.nics = static_cast<int>(parse_integer(typed, 1, kMaxRanks)); });
  add(app, "--link", "RATE",
      text("What one NIC carries, each way [", format_rate(network.nic_bytes_per_second), ']'),
      [&](auto typed) { network.nic_bytes_per_second = parse_rate(typed); });
  add(app, "--nvlink", "RATE",
      text("What a rank exchanges within its node, each way [",
           format_rate(network.nvlink_bytes_per_second), ']'),
      [&](auto typed) { network.nvlink_bytes_per_second = parse_rate(typed); });
  add(app, "--round-cost", "TIME",
      text("What a round takes besides its bytes [", format_seconds(network.round_cost.count()),
           ']'),
      [&](auto typed) { network.round_cost = parse_seconds(typed); });
  app.add_flag_callback(
      "--no-pxn", [&] { network.pxn = false; },
      "Predict for NCCL_PXN_DISABLE=1, under which a rank sends through its own NIC");
}

}  // namespace

Arguments parse_arguments(int argc, const char* const* argv) {
  Arguments arguments;
  Flags& flags = arguments.flags;

  CLI::App app("Moves new weights from trainer ranks into rollout engines.", "weightcast");
  app.set_version_flag("--version", "weightcast " WEIGHTCAST_VERSION);
  app.require_subcommand(0, 1);
  const CLI::App& push = *app.add_subcommand("push", "Load a checkpoint into running servers");
  CLI::App& sync = *app.add_subcommand("sync", "Move a checkpoint as a job would, under mpirun");
  CLI::App& plan = *app.add_subcommand("plan", "Show what an update costs, from config.json alone");
  CLI::App& doctor = *app.add_subcommand(
      "doctor", "Check running servers by their URLs, or under mpirun the ranks and their links");
  doctor.footer(
      "With URLs, doctor checks running vLLM and SGLang servers, and needs no mpirun:\n"
      "  weightcast doctor http://host:8000 [URL...] [--checkpoint NAME]\n"
      "It checks the plug-in, the releases, the model, and that each side can reach\n"
      "the other. For all options of that form, give a URL and --help.");
  add_sync_flags(sync, flags);
  add_plan_flags(plan, flags);
  add_timeout_flag(doctor, flags.options);
  add_common_flags(sync, flags, kRunnableTransports);
  add_common_flags(plan, flags, kTransportNames);
  add_common_flags(doctor, flags, kRunnableTransports);

  try {
    app.parse(argc, argv);
    // `run` has taken a `push` that comes first.
    if (app.get_subcommands().empty() || push.parsed()) {
      throw UsageError("begin with a command, push, sync, plan or doctor; see --help");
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
  flags.command = Command::sync;
  if (plan.parsed() || doctor.parsed()) {
    flags.command = plan.parsed() ? Command::plan : Command::doctor;
  }
  flags.steps = flags.steps > 0 ? flags.steps : std::ssize(flags.models);
  return arguments;
}

void Arguments::check() const {
  if (error) {
    throw UsageError(*error);
  }
}

std::vector<Setting> settings(const Flags& flags) {
  const Options& options = flags.options;
  std::string dump = "absent";
  if (flags.dump) {
    std::error_code ignored;  // a folder that cannot be reached is reported when it is made
    dump = (weakly_canonical(absolute(*flags.dump), ignored) / "").string();
  }
  return {
      {"the command", flags.command == Command::doctor ? "doctor" : "sync"},
      {"the number of --model flags", text(flags.models.size())},
      {"--trainer", format_sizes(flags.trainer)},
      {"--rollout", format_sizes(flags.rollout)},
      {"--layout", flags.layout},
      {"--mode", text(name_of(options.mode))},
      {"--schedule", text(name_of(options.schedule))},
      {"--transport", text(name_of(options.transport))},
      {"--no-share-rings", options.share_rings ? "absent" : "given"},
      {"--delta", options.delta ? "given" : "absent"},
      {"--bucket-size", options.bucket_bytes ? text(*options.bucket_bytes) : "absent"},
      {"--max-open-size", text(options.max_open_bytes)},
      {"--timeout", text(std::setprecision(12), options.timeout.count())},
      {"--min-engines", options.min_engines ? text(*options.min_engines) : "absent"},
      {"--no-checksums", options.checksums ? "absent" : "given"},
      {"--trace", options.trace.empty() ? "absent" : "given"},
      {"--steps", text(flags.steps)},
      {"--random", flags.random ? "given" : "absent"},
      {"--seed", text(flags.seed)},
      {"--check", flags.check ? "given" : "absent"},
      {"--dump", dump},
      {"--json", flags.json ? "given" : "absent"},
  };
}

}  // namespace weightcast::cli
