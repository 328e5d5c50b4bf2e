// Packed views and manifests. They give a Failure, a PlanError, or a roster that is consistent.
#include "fuzz/fuzzer.hpp"
#include "membership/admission.hpp"
#include "membership/compression.hpp"
#include "membership/manifests.hpp"

namespace weightcast::fuzz {
namespace {

using membership::ManifestId;
using membership::View;
using plan::Manifest;

/// A packed manifest before its compression, so that a change reaches the rows.
struct Rows {
  Bytes plain;
};
auto fields(Is<Rows> auto& it) { return std::tie(it.plain); }

struct Input {
  std::variant<View, Bytes> view;                                     ///< to pack, or as it travels
  std::map<ManifestId, std::variant<Manifest, Rows>> manifests = {};  ///< to put into the view
  bool shares_rings = true;
};
auto fields(Is<Input> auto& it) { return std::tie(it.view, it.manifests, it.shares_rings); }

Bytes pack(const Rows& rows) { return membership::compress(rows.plain); }

Bytes pack(const Manifest& manifest) {
  Bytes packed = membership::pack_manifest(manifest);
  require(membership::unpack_manifest(packed) == manifest);
  return packed;
}

Bytes pack(const Input& input) {
  if (const auto* packed = std::get_if<Bytes>(&input.view)) {
    return *packed;
  }
  View view = std::get<View>(input.view);
  for (const auto& [id, manifest] : input.manifests) {
    view.manifests[id] = std::visit([](const auto& it) { return pack(it); }, manifest);
  }
  return pack_view(view);
}

void check_roster(const plan::Roster& roster, const View& view) {
  for (const plan::Roster::Group& group : roster.groups()) {
    for (const int rank : group.ranks) {
      require(view.has(rank) && rank < roster.size());
      require(roster.nodes()[rank] < roster.size());
      require(view.has(roster.engines()[rank]) && view.has(roster.sharing().first(rank)));
      require(roster.group_of(group.side, rank) == &group - roster.groups().data());
    }
  }
}

bool run(const Input& input) {
  try {
    View view = membership::unpack_view(pack(input));
    if (view.members.rbegin()->first > 1000) {
      return false;  // long lists by rank would be slow, and show nothing new
    }
    const Options options{.share_rings = input.shares_rings};
    check_roster(make_roster(view, options), view);
    membership::Admission(options, Transport::torch).settle(view);
    return true;
  } catch (const Failure&) {
    return false;
  } catch (const PlanError&) {
    return false;
  } catch (const UsageError&) {
    return false;
  }
}

}  // namespace

Target make_target() {
  const Manifest manifest{
      {{{"v", DType::int8, {2}}, Box::whole({2})}, {{"w", DType::int8, {2}}, Box::whole({2}), 1}},
      {{"v"}, {"w"}}};
  const Bytes packed = membership::pack_manifest(manifest);
  View view{.transport = Transport::nccl};
  view.add(0, {.host = "a", .gpu = "0", .nccl = {"2"}}, packed, std::nullopt);
  for (const int rank : {1, 3}) {
    view.add(rank, {.host = "a", .gpu = "1", .nccl = {"2"}, .engine_number = 3}, std::nullopt,
             packed);
  }
  const ManifestId id = view.manifests.begin()->first;
  return target_of<Input, run>({{view},
                                {pack_view(view)},
                                {view, {{id, manifest}}},
                                {view, {{id, Rows{membership::decompress(packed)}}}}});
}

}  // namespace weightcast::fuzz
