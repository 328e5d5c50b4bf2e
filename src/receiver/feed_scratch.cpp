#include "receiver/feed_scratch.hpp"

#include <c10/core/InferenceMode.h>

#include "layout/box_quantiser.hpp"
#include "layout/views.hpp"
#include "plan/boxes.hpp"

namespace weightcast::receiver {
namespace {

/// A box of a crop, without the dimensions that its place lacks.
Box trimmed(const Box& box, const Feed::Place& place) {
  return {std::span(box.offset).first(place.dims), std::span(box.extent).first(place.dims)};
}

}  // namespace

FeedScratch::FeedScratch(std::span<const Feed> feeds, std::span<const plan::Quantiser> quantisers,
                         const RestoredParameter& restored, std::optional<int> gpu)
    : feeds_(feeds), restored_(&restored), floats_(feeds.size()) {
  for (std::size_t index = 0; index < feeds.size(); ++index) {
    if (quantisers[index] == plan::Quantiser::engine) {
      const Feed& feed = feeds[index];
      const std::size_t beside = feed.places.empty() ? 0 : feed.places.front().canonical;
      const TensorSpec spec = feed.scratch();
      floats_[index].emplace(spec, allocate_tensor(spec, restored.binding(beside).device()), gpu);
    }
  }
}

BoundCopy FeedScratch::bind(std::size_t feed, const plan::Copy& copy) const {
  if (!copy.quantised) {
    return floats_[feed].value().bind(feeds_[feed].floats, copy);
  }
  const plan::QuantisedBox& quantised = *copy.quantised;
  const Feed::Place& place = feeds_[feed].places[quantised.place];
  const Box made = quantised.recipe.output_of(quantised.crop.output, copy.box);
  const Box box = plan::relative_to(feeds_[feed].derivation.crops[quantised.place].box,
                                    plan::placed_in(made, quantised.crop.box));
  return restored_->binding(place.canonical)
      .bind({{"", quantised.coding().dtype(), {}}, {}, place.at},
            {copy.entry, trimmed(box, place), copy.first, copy.count, copy.offset});
}

void FeedScratch::quantise() {
  const c10::InferenceMode inference;
  layouts::GpuQuantiser::use([&](layouts::GpuQuantiser& gpu) {
    for (std::size_t first = 0, end = 1; first < feeds_.size(); first = end++) {
      while (end < feeds_.size() && feeds_[end].derivation.is_partner) {
        ++end;
      }
      if (floats_[first]) {
        quantise_partners(first, end, gpu);
      }
    }
  });
  floats_.clear();
}

void FeedScratch::quantise_partners(std::size_t first, std::size_t end,
                                    layouts::GpuQuantiser& gpu) const {
  std::vector<layouts::Floats> partners;
  for (std::size_t index = first; index < end; ++index) {
    const Feed& feed = feeds_[index];
    const Box all = Box::whole(feed.floats.box.extent);
    partners.push_back(layouts::Floats::of(
        layouts::local_tensor_of(feed.floats, all, feed.derivation.recipe.encoding.dtype),
        floats_[index].value().view(all)));
  }
  const at::Tensor largest = layouts::find_largest(feeds_[first].derivation.recipe, partners, gpu);
  for (std::size_t index = first; index < end; ++index) {
    const Feed& feed = feeds_[index];
    Tensors places;
    for (std::size_t crop = 0; const Feed::Place& place : feed.places) {
      const Box& box = feed.derivation.crops[crop++].box;
      const Box local = plan::local_box({{}, trimmed(box, place), place.at});
      places.push_back(restored_->binding(place.canonical).view(local).view(box.extent));
    }
    layouts::quantise_crops(feed.derivation.recipe, partners[index - first], largest,
                            feed.derivation.crops, places, gpu);
  }
}

}  // namespace weightcast::receiver
