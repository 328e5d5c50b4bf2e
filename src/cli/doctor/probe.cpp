#include "cli/doctor/probe.hpp"

#include <ATen/ops/empty.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "base/option_names.hpp"
#include "base/text.hpp"
#include "cli/weights.hpp"
#include "weightcast/broadcaster.hpp"
#include "weightcast/mpi.hpp"

namespace weightcast::cli {
namespace {

/// A link gets the first size that keeps it busy for long enough, or else the last.
constexpr auto kSizes = std::to_array<std::int64_t>({4 << 20, 32 << 20, 256 << 20});
constexpr double kLongEnough = 0.1;
constexpr int kLeastRepeats = 2;
constexpr int kMostRepeats = 20;

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> description{};
  int length = 0;
  MPI_Get_library_version(description.data(), &length);
  const std::string_view all = description.data();
  return std::string(all.substr(0, all.find_first_of(",\n")));  // the rest is who built it
}

std::map<std::string, std::string> transport_variables() {
  std::map<std::string, std::string> variables;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (const std::size_t sign = variable.find('=');
        variable.starts_with("NCCL_") || variable.starts_with("UCX_")) {
      variables.emplace(variable.substr(0, sign), variable.substr(sign + 1));
    }
  }
  return variables;
}

void time_updates(const World& world, MpiJob& job, Link& link) {
  Options options = job.options();
  options.mode = link.is_staged ? Mode::staged : Mode::in_place;
  // A pair must give up on its link, and say so, before rank 0 gives up on one of its ranks.
  options.join_timeout = options.timeout /= 2;
  options.share_rings = false;

  const at::Device device = choose_device(job.local_rank());
  use_on_this_thread(device, job.cores());
  std::vector<Shard> shards;
  std::vector<Parameter> parameters;
  for (const std::int64_t bytes : kSizes) {
    const at::Tensor data = at::empty({bytes}, at::TensorOptions(device).dtype(at::kByte));
    shards.push_back(Shard::whole(text(bytes), data));
    parameters.push_back(Parameter::from_shards(text(bytes), {shards.back()}));
  }
  const bool sends = job.rank() == link.from;
  Broadcaster end =
      sends ? Broadcaster(world, Trainer{.shards = shards}, options)
            : Broadcaster(world, Rollout{.parameters = parameters, .initial_version = 0}, options);

  // Both ends get the same report, and so make the same choices.
  Version version = 0;
  const auto seconds_for = [&](const Shard& shard) {
    if (!sends) {
      return job.receive(end, link.from).phases.transfer;
    }
    shard.view.fill_(++version);
    return end.update(version, {shard.name}).phases.transfer;
  };
  seconds_for(shards.front());  // NCCL and UCX connect at the first contact
  std::size_t size = 0;
  while (seconds_for(shards[size]) < kLongEnough && size + 1 < kSizes.size()) {
    ++size;
  }
  double spent = 0;
  for (int repeat = 0; repeat < (spent < kLongEnough ? kMostRepeats : kLeastRepeats); ++repeat) {
    const double seconds = seconds_for(shards[size]);
    spent += seconds;
    const double rate = static_cast<double>(kSizes.at(size)) / seconds;
    link.bytes_per_second = std::max(link.bytes_per_second, rate);
  }
  link.transport = name_of(end.transport());
}

}  // namespace

RankInfo describe_rank(const MpiJob& job) {
  Setup setup = describe_setup();
  const int gpu = job.local_rank() % std::max(1, static_cast<int>(setup.gpus.size()));
  return {.host = job.hosts().at(job.rank()),
          .cores = job.cores(),
          .mpi = mpi_version(),
          .setup = std::move(setup),
          .torch_sees_gpu = !choose_device(job.local_rank()).is_cpu(),
          .gpu = gpu,
          .variables = transport_variables()};
}

Link measure(Link link, const World& pair, MpiJob& job) {
  try {
    time_updates(pair, job, link);
  } catch (const Error& error) {
    link.bytes_per_second = 0;
    link.failure = error.what();
  }
  return link;
}

}  // namespace weightcast::cli
