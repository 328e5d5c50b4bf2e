#include "update/peer.hpp"

#include "commit/rank_protocol.hpp"

#include "commit/rank_protocol.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::test {
namespace {

template <typename Role>
Role& take_role(std::optional<Role>& role) {
  return role ? *role : role.emplace();
}

at::Tensor or_new(const at::Tensor& memory, const TensorSpec& spec, bool on_gpu) {
  if (!memory.defined()) {
    const at::Tensor host = poisoned(spec.shape, spec.dtype);
    return on_gpu ? to_device(host) : host;
  }
  EXPECT_EQ(memory.is_cuda(), on_gpu && has_gpu())
      << "the memory of " << spec.name << " is misplaced";
  return memory;
}

}  // namespace

Tensors Reversed::restore(const Parameter& parameter, Overwrite /*overwrite*/) const {
  ++restores;
  Tensors canonical;
  for (const LocalTensor& tensor : parameter.canonical) {
    canonical.push_back(poisoned(tensor.spec.shape, tensor.spec.dtype));
  }
  return canonical;
}

void Reversed::post_process(const Parameter& parameter, const Tensors& canonical) const {
  if (before_post_process) {
    before_post_process();
  }
  for (std::size_t i = 0; i < canonical.size(); ++i) {
    parameter.runtime[i].copy_(form(canonical[i]));
  }
  ++post_processes;
}

at::Tensor Reversed::form(const at::Tensor& canonical) {
  const at::Tensor reversed = canonical.clone();
  const std::int64_t rows = canonical.dim() == 0 ? 0 : canonical.size(0);
  for (std::int64_t row = 0; row < rows; ++row) {
    reversed[row].copy_(canonical[rows - 1 - row]);
  }
  return reversed;
}

LocalTensor local(const TensorSpec& tensor, const std::optional<Box>& box) {
  const Box held = box.value_or(Box::whole(tensor.shape));
  return {{tensor.name, tensor.dtype, held.extent},
          {{tensor, held, Shape::zeros(tensor.shape.size())}}};
}

LocalTensor fused(const std::vector<std::pair<TensorSpec, Box>>& parts) {
  LocalTensor result = local(parts.front().first, parts.front().second);
  for (const auto& [tensor, box] : std::span(parts).subspan(1)) {
    Shape at = Shape::zeros(tensor.shape.size());
    at[0] = result.spec.shape[0];
    result.spec.shape[0] += box.extent[0];
    result.parts.push_back({tensor, box, at});
  }
  return result;
}

bool orders(const Bytes& message, commit::Phase phase) {
  const auto content = decode<commit::AnyMessage>(std::span(message).subspan(sizeof(BuildId)));
  const auto* order = std::get_if<commit::Order>(std::get_if<commit::Message>(&content));
  return order != nullptr && order->phase() == phase;
}

std::string name_mode(const testing::TestParamInfo<Mode>& info) {
  return info.param == Mode::staged ? "staged" : "in_place";
}

at::Tensor Peer::offer(const LocalTensor& local, at::Tensor memory, bool on_gpu) {
  memory = or_new(memory, local.spec, on_gpu);
  for (Shard& shard : shards_of(local, memory)) {
    take_role(trainer).shards.push_back(std::move(shard));
  }
  sources_.push_back({local, memory, {}});
  return memory;
}

at::Tensor Peer::want(const LocalTensor& local, at::Tensor memory, bool on_gpu) {
  memory = or_new(memory, local.spec, on_gpu);
  take_role(rollout).parameters.push_back({local.spec.name, {local}, {memory}});
  targets_.push_back({local, memory, std::identity()});
  return memory;
}

void Peer::want(const LocalTensor& local, std::shared_ptr<const Layout> layout, Form form) {
  const TensorSpec runtime = layout->runtime_specs({local}).front();
  const at::Tensor memory = poisoned(runtime.shape, runtime.dtype);
  take_role(rollout).parameters.push_back({local.spec.name, {local}, {memory}, std::move(layout)});
  targets_.push_back({local, memory, std::move(form)});
}

std::shared_ptr<Reversed> Peer::want_reversed(const LocalTensor& local) {
  auto layout = std::make_shared<Reversed>();
  want(local, layout, Reversed::form);
  return layout;
}

void Peer::want_transposed(const LocalTensor& local) {
  want(local, transposed_layout(), [](const at::Tensor& it) { return it.transpose(-2, -1); });
}

void Peer::connect() {
  broadcaster.reset();
  const World world = tapped_world(tap);
  if (trainer && rollout) {
    broadcaster.emplace(world, *trainer, *rollout, options);
  } else if (trainer) {
    broadcaster.emplace(world, *trainer, options);
  } else {
    broadcaster.emplace(world, take_role(rollout), options);
  }
}

Report Peer::update(Version version, const std::optional<std::vector<std::string>>& only) {
  if (!trainer) {
    return broadcaster->receive().value();
  }
  write_sources(version);
  return only ? broadcaster->update(version, *only) : broadcaster->update(version);
}

void Peer::check() {
  if (trainer) {
    broadcaster->check();
  } else {
    EXPECT_TRUE(broadcaster->receive().value().is_check);
  }
}

void Peer::write_sources(Version version) const {
  for (const Held& source : sources_) {
    modify(source.memory,
           [&](const at::Tensor& it) { it.copy_(cold_load(source.local, version)); });
  }
}

testing::AssertionResult Peer::holds(Version version) const {
  return holds([version](const Part&) { return version; });
}

testing::AssertionResult Peer::holds(const VersionOf& version_of) const {
  for (const Held& target : targets_) {
    const at::Tensor found = to_host(target.memory);
    if (auto same = same_bytes(found, target.form(cold_load(target.local, version_of))); !same) {
      return same << " in " << target.local.spec.name;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Peer::serves(Version version) const {
  if (!rollout) {
    return testing::AssertionSuccess();
  }
  const std::optional<Gate::Step> step = broadcaster->gate().try_enter();
  if (!step) {
    return testing::AssertionFailure() << "the gate is closed";
  }
  return step->version() == version
             ? holds(version)
             : testing::AssertionFailure() << "it serves " << step->version();
}

}  // namespace weightcast::test
