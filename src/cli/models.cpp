#include "cli/models.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "base/text.hpp"
#include "cli/output.hpp"
#include "cli/values.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

/// A layout that applies to only one kind of tensor, which a model may lack.
struct NarrowLayout {
  std::string_view layout;
  Role role;
  std::string_view tensors;
};
constexpr auto kNarrowLayouts = std::to_array<NarrowLayout>({
    {"flashinfer", Role::experts_down, "routed experts"},
    {"mla", Role::latent_up, "kv_b_proj"},
    {"transposed", Role::experts_down, "routed experts"},
});

std::string describe_spec(const TensorSpec& spec) {
  return text(spec.name, " as ", spec.dtype, ' ', spec.shape);
}

void require_same_tensors(const Model& first, const std::filesystem::path& first_folder,
                          const Model& later, const std::filesystem::path& later_folder) {
  const std::vector<TensorSpec>& a = first.tensors();
  const std::vector<TensorSpec>& b = later.tensors();
  const auto [in_a, in_b] = std::ranges::mismatch(a, b);
  if (in_a != a.end() || in_b != b.end()) {
    throw CheckpointError(
        text("every --model must have the same tensors, but ", first_folder.string(), " has ",
             in_a == a.end() ? "no more" : describe_spec(*in_a), " where ", later_folder.string(),
             " has ", in_b == b.end() ? "no more" : describe_spec(*in_b)));
  }
}

/// Hosts may keep their copies under different paths, and one path may hold different copies.
std::string fingerprint(const Model& model, std::uint64_t hash) {
  for (const TensorSpec& spec : model.tensors()) {
    const std::string described = describe_spec(spec);
    hash = XXH3_64bits_withSeed(described.data(), described.size(), hash);
  }
  return text("contents with the fingerprint ", std::hex, hash);
}

}  // namespace

Checkpoint adopt_checkpoint(Model& model, const std::filesystem::path& folder) {
  Checkpoint checkpoint = Checkpoint::open(folder, model.tensors());
  try {
    model.adopt(checkpoint.tensors());
  } catch (const CheckpointError& error) {
    throw CheckpointError(text(folder.string(), ": ", error.what()));
  }
  return checkpoint;
}

void note_unused_layouts(const Model& model, const std::string& layouts) {
  const std::vector<std::string> names = parse_list(layouts);
  for (const auto& [layout, role, tensors] : kNarrowLayouts) {
    if (std::ranges::count(names, layout) > 0 &&
        std::ranges::count(model.rollout_tensors({}, 0), role, &LocalTensor::role) == 0) {
      print_note(text("--layout ", layout, " applies to no tensor: this ", model.family(),
                      " model has no ", tensors));
    }
  }
}

Models Models::open(const Flags& flags) {
  std::optional<Models> all;
  for (std::size_t i = 0; i < flags.models.size(); ++i) {
    const std::filesystem::path& folder = flags.models[i];
    Model model = Model::open(folder, flags.family);
    std::optional<Checkpoint> checkpoint;
    if (!flags.random) {
      checkpoint = adopt_checkpoint(model, folder);
    }
    if (!all) {
      all = {model, {}, {{"--family", model.family()}}};
    }
    require_same_tensors(all->model, flags.models[0], model, folder);
    all->settings.push_back({text("--model ", folder.string()),
                             fingerprint(model, checkpoint ? checkpoint->fingerprint() : 0)});
    if (checkpoint) {
      all->checkpoints.push_back(*checkpoint);
    }
  }
  return std::move(all).value();
}

}  // namespace weightcast::cli
