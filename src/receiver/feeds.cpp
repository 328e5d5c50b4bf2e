#include "receiver/feeds.hpp"

#include <algorithm>
#include <span>
#include <string_view>
#include <unordered_map>

#include "base/tensor.hpp"
#include "base/text.hpp"
#include "layout/quantiser.hpp"
#include "plan/boxes.hpp"
#include "weightcast/derived.hpp"
#include "weightcast/error.hpp"

namespace weightcast::receiver {
namespace {

plan::Recipe recipe_of(const Derived& derived, const TensorSpec& source) {
  return {{derived.quantisation, source.dtype}, derived.transposed};
}

/// A derived part's box, with as many dimensions as its source.
plan::Crop crop_of(const Part& part) {
  plan::Crop crop{static_cast<plan::Output>(part.derived->output), part.box};
  while (crop.box.extent.size() < part.derived->source.shape.size()) {
    crop.box.offset.push_back(0);
    crop.box.extent.push_back(1);
  }
  return crop;
}

/// Tensors that are quantised together, and the derived parts that come from them.
struct Sources {
  struct Want {
    const Part* part;
    std::size_t canonical;
  };

  const Derived* model;                    ///< that of the first part
  std::vector<const TensorSpec*> tensors;  ///< by name; several if they share a global scale
  std::vector<Want> wants = {};

  [[nodiscard]] bool is_like(const Sources& other) const {
    const auto is_same = [](const TensorSpec* a, const TensorSpec* b) { return *a == *b; };
    return model->quantisation == other.model->quantisation &&
           model->transposed == other.model->transposed &&
           std::ranges::equal(tensors, other.tensors, is_same);
  }
};

Sources sources_of(const Derived& derived) {
  Sources sources{&derived, {&derived.source}};
  for (const TensorSpec& partner : derived.partners) {
    if (std::ranges::none_of(sources.tensors, [&](const auto* it) { return *it == partner; })) {
      sources.tensors.push_back(&partner);
    }
  }
  std::ranges::sort(sources.tensors, {}, &TensorSpec::name);
  return sources;
}

std::vector<Sources> group_by_sources(const Parameter& parameter) {
  std::vector<Sources> groups;
  std::unordered_multimap<std::string_view, std::size_t> by_first_name;
  for (std::size_t canonical = 0; canonical < parameter.canonical.size(); ++canonical) {
    for (const Part& part : parameter.canonical[canonical].parts) {
      if (!part.derived || part.box.extent.elements() == 0) {
        continue;
      }
      Sources sources = sources_of(*part.derived);
      const std::string_view name = sources.tensors.front()->name;
      const auto [first, end] = by_first_name.equal_range(name);
      auto found = std::find_if(first, end,
                                [&](const auto& it) { return groups[it.second].is_like(sources); });
      if (found == end) {
        found = by_first_name.emplace(name, groups.size());
        groups.push_back(std::move(sources));
      }
      groups[found->second].wants.push_back({&part, canonical});
    }
  }
  return groups;
}

/// Adds the share of a derived part that the feed's floats give.
void add_crop(const Sources::Want& want, Feed& feed) {
  const Part& part = *want.part;
  const auto [output, box] = crop_of(part);
  const Box made = feed.derivation.recipe.output_of(output, feed.floats.box);
  const Box share = plan::intersection(made, box).value();
  feed.derivation.crops.push_back({output, plan::relative_to(made, share)});

  const std::size_t dims = part.box.extent.size();
  Shape at = part.at;
  for (std::size_t dim = 0; dim < dims; ++dim) {
    at[at.size() - dims + dim] += share.offset[dim] - box.offset[dim];
  }
  feed.places.push_back({want.canonical, at, dims});
}

void add_feeds(const Sources& sources, std::vector<Feed>& feeds) {
  // Partners differ in shape, but their spans are whole matrices. The first one's stand for all.
  const bool has_partners = sources.tensors.size() > 1;
  std::vector<Box> boxes;
  for (const Sources::Want& want : sources.wants) {
    const Box floats = floats_of(*want.part);
    boxes.push_back(has_partners ? plan::matrices_at(floats, sources.tensors[0]->shape) : floats);
  }
  plan::overlay(boxes, [&](const Box& cell, std::span<const plan::Index> inside) {
    for (const TensorSpec* tensor : sources.tensors) {
      const Box box = has_partners ? plan::matrices_at(cell, tensor->shape) : cell;
      Feed feed{{*tensor, box, Shape::zeros(box.extent.size())},
                {recipe_of(*sources.model, *tensor), {}, tensor != sources.tensors.front()}};
      for (const plan::Index index : inside) {
        if (sources.wants[index].part->derived->source == *tensor) {
          add_crop(sources.wants[index], feed);
        }
      }
      feeds.push_back(std::move(feed));
    }
  });
}

/// A built-in layout's blocks start at the origin of each part.
Feed feed_of_layout(const Part& part, const plan::Recipe& recipe) {
  const std::size_t dims = part.box.extent.size();
  Feed feed{{part.tensor, part.box, Shape::zeros(dims)}, {recipe, {}}};
  for (const plan::Output output : recipe.encoding.outputs()) {
    feed.derivation.crops.push_back(
        {output, recipe.output_of(output, Box::whole(part.box.extent))});
    feed.places.push_back({static_cast<std::size_t>(output),
                           plan::in_blocks(part.at, recipe.coding(output).step()), dims});
  }
  return feed;
}

/// Throws UsageError if the tensor cannot be quantised in this way.
std::vector<TensorSpec> outputs_of(const Derived& derived, TensorSpec source) {
  if (source.shape.size() >= 2) {
    source.shape = recipe_of(derived, source).oriented(source.shape);
  }
  return derived.quantisation.outputs(source);
}

void check_partners(const Derived& derived) {
  const TensorSpec& source = derived.source;
  for (const TensorSpec& partner : derived.partners) {
    if (!derived.quantisation.needs_largest()) {
      throw UsageError(text(source.name, " has partners, but ", derived.quantisation,
                            " has no scale for a whole matrix that they could share; name none"));
    }
    if (partner == source) {
      continue;
    }
    std::ignore = outputs_of(derived, partner);
    const std::size_t dims = source.shape.size();
    if (partner.shape.size() != dims || (dims == 3 && partner.shape[0] != source.shape[0])) {
      throw UsageError(text(source.name, source.shape, " and ", partner.name, partner.shape,
                            " cannot share a global scale; partners are all matrices, or all "
                            "stacks of as many"));
    }
  }
}

}  // namespace

void check_derived(const Part& part) {
  const Derived& derived = *part.derived;
  const auto& [name, dtype, shape] = part.tensor;
  const std::vector<TensorSpec> outputs = outputs_of(derived, derived.source);
  if (derived.output >= outputs.size()) {
    throw UsageError(text(name, " is derived as output ", derived.output, " of ",
                          derived.source.name, ", but ", derived.quantisation, " has only ",
                          outputs.size(), ", counted from 0"));
  }
  check_partners(derived);
  if (!fits(part.box, shape)) {
    throw UsageError(text(name, " has the shape ", shape, ", so it has no box of shape ",
                          part.box.extent, " at ", part.box.offset));
  }
  // Checkpoints differ in whether a scale keeps its last dimensions of size 1.
  const auto padded = [&](Shape sizes) {
    while (sizes.size() < derived.source.shape.size()) {
      sizes.push_back(1);
    }
    return sizes;
  };
  const TensorSpec& output = outputs[derived.output];
  if (dtype != output.dtype || padded(shape) != padded(output.shape)) {
    throw UsageError(text(name, " is declared as ", dtype, shape, ", but ", derived.quantisation,
                          " makes ", output.dtype, output.shape, " of ", derived.source.name,
                          derived.source.shape, "; declare it so"));
  }
}

Box floats_of(const Part& part) {
  const TensorSpec& source = part.derived->source;
  const auto [output, box] = crop_of(part);
  return recipe_of(*part.derived, source).floats_of(output, box, source.shape);
}

std::vector<Feed> feeds_of(const Parameter& parameter) {
  std::vector<Feed> feeds;
  if (const std::optional<plan::Encoding> encoding = layouts::encoding_of(parameter)) {
    for (const Part& part : parameter.canonical.at(0).parts) {
      if (part.box.extent.elements() > 0) {
        feeds.push_back(feed_of_layout(part, {*encoding}));
      }
    }
  }
  for (const Sources& sources : group_by_sources(parameter)) {
    add_feeds(sources, feeds);
  }
  return feeds;
}

}  // namespace weightcast::receiver
