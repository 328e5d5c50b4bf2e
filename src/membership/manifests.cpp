#include "membership/manifests.hpp"

#include <algorithm>
#include <unordered_map>

#include "membership/compression.hpp"
#include "membership/topology.hpp"

namespace weightcast::membership {
namespace {

/// The last row of each length.
using LastRows = std::unordered_map<std::size_t, Bytes>;

template <typename Row>
void put_rows(Encoder& encoder, const std::vector<Row>& rows) {
  LastRows last_rows;
  encoder.put(static_cast<std::uint32_t>(rows.size()));
  for (const Row& row : rows) {
    Bytes bytes = encode(row);
    Bytes& last = last_rows.try_emplace(bytes.size(), bytes.size()).first->second;
    std::ranges::transform(bytes, last, last.begin(), [](std::byte now, std::byte before) {
      return std::byte(std::to_integer<int>(now) - std::to_integer<int>(before));
    });
    encoder.put(last);
    last = std::move(bytes);
  }
}

template <typename Row>
std::vector<Row> get_rows(Decoder& decoder) {
  LastRows last_rows;
  std::vector<Row> rows;
  for (auto left = decoder.next<std::uint32_t>(); left > 0; --left) {
    const auto difference = decoder.next<Bytes>();
    Bytes& last = last_rows.try_emplace(difference.size(), difference.size()).first->second;
    std::ranges::transform(difference, last, last.begin(), [](std::byte step, std::byte before) {
      return std::byte(std::to_integer<int>(step) + std::to_integer<int>(before));
    });
    rows.push_back(decode<Row>(last));
  }
  return rows;
}

/// Adds each manifest of one side once, in the order of the lowest rank that has it.
void add_side(const View& view, plan::Side side, plan::Roster& roster) {
  std::map<ManifestId, std::vector<int>> replicas;
  std::vector<ManifestId> order;
  for (const auto& [rank, member] : view.members) {
    if (const auto id = side == plan::Side::trainer ? member.offers : member.wants) {
      if (!replicas.contains(*id)) {
        order.push_back(*id);
      }
      replicas[*id].push_back(rank);
    }
  }
  for (const ManifestId id : order) {
    roster.add(side, unpack_manifest(view.manifests.at(id)), std::move(replicas[id]));
  }
}

}  // namespace

Bytes pack_manifest(const plan::Manifest& manifest) {
  Encoder encoder;
  put_rows(encoder, manifest.entries);
  put_rows(encoder, manifest.parameters);
  encoder.put(manifest.streamed);
  encoder.put(manifest.ties);
  encoder.put(manifest.config);
  return compress(std::move(encoder).take());
}

plan::Manifest unpack_manifest(const Bytes& packed) {
  const Bytes plain = decompress(packed);
  Decoder decoder(plain);
  plan::Manifest manifest{get_rows<plan::Manifest::Entry>(decoder),
                          get_rows<plan::Manifest::Parameter>(decoder)};
  decoder.get(manifest.streamed);
  decoder.get(manifest.ties);
  decoder.get(manifest.config);
  decoder.finish();
  return manifest;
}

plan::Roster make_roster(const View& view, const Options& options) {
  std::vector<int> nodes = number_nodes(view.members);
  std::vector<int> engines(nodes.size());
  for (const auto& [rank, member] : view.members) {
    engines[rank] = member.engine.value_or(rank);
  }
  plan::Roster roster(std::move(nodes), std::move(engines),
                      {find_ring_groups(view.members, options, view.transport),
                       has_rings_on_gpus(view.members, view.transport)});
  // Tensors travel in the order first named, so the engines' parameters fill one after another.
  add_side(view, plan::Side::rollout, roster);
  add_side(view, plan::Side::trainer, roster);
  roster.pin(view.pinned);
  return roster;
}

}  // namespace weightcast::membership
