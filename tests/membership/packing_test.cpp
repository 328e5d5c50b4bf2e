// Manifests and views as they travel.
#include "base/failure.hpp"
#include "membership/compression.hpp"
#include "membership/members.hpp"
#include "plan/dice.hpp"
#include "support/quantisations.hpp"

namespace weightcast::membership {
namespace {

using plan::Manifest;
using test::throws;

/// It binds every member by position, so a member that is added stops this from compiling.
Manifest draw_manifest(test::Dice& dice) {
  const auto name = [&] {
    return text("layers.", dice.between(0, 120), dice.one_in(2) ? ".w" : ".bias");
  };
  const auto dtype = [&] {
    return dice.pick<DType>({DType::int8, DType::bfloat16, DType::float64});
  };
  Manifest manifest;
  auto& [entries, parameters, streamed, ties, config] = manifest;
  for (int left = dice.between(0, 20); left > 0; --left) {
    auto& [tensor, box, parameter, exempt, held, unrounded, derivation, untrained] =
        entries.emplace_back();
    tensor = {name(), dtype(), dice.shape()};
    box = dice.box_in(tensor.shape);
    parameter = dice.between(0, 300);
    exempt = dice.one_in(2);
    held = dice.one_in(2) ? std::optional(dtype()) : std::nullopt;
    unrounded = dice.one_in(2);
    untrained = dice.one_in(2);
    if (dice.one_in(2)) {
      auto& [recipe, crops, is_partner] = derivation.emplace();
      auto& [encoding, transposed] = recipe;
      encoding = {kSlimeQuantisations.at(dice.between(0, 3)), dtype()};
      transposed = dice.one_in(2);
      crops.assign(dice.between(0, 2), {static_cast<plan::Output>(dice.between(0, 2)), box});
      is_partner = dice.one_in(2);
    }
  }
  for (int left = dice.between(0, 10); left > 0; --left) {
    auto& [own_name, open_bytes, invertible, dense] = parameters.emplace_back();
    own_name = name();
    open_bytes = std::int64_t{dice.between(0, 1000)} << 30;
    invertible = dice.one_in(2);
    dense = dice.one_in(2) ? std::optional(DenseCause::cast) : std::nullopt;
  }
  streamed = dice.one_in(2);
  for (int left = dice.between(0, 2); left > 0; --left) {
    for (auto& [end_name, shape, box] : ties.emplace_back().ends) {
      end_name = name();
      shape = dice.shape();
      box = dice.box_in(shape);
    }
  }
  config = name();
  return manifest;
}

TEST(Packing, EveryFieldOfAManifestSurvives) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    test::Dice dice(seed);
    const Manifest manifest = draw_manifest(dice);
    ASSERT_TRUE(unpack_manifest(pack_manifest(manifest)) == manifest) << "seed " << seed;
  }
}

TEST(Packing, TheRegularEntriesOfAModelTakeAFewBytesEach) {
  Manifest manifest;
  for (int index = 0; index < 4096; ++index) {
    const Shape shape{2048, 7168};
    manifest.entries.push_back(
        {{text("model.layers.", index / 256, ".mlp.experts.", index % 256, ".weight"),
          DType::bfloat16, shape},
         Box::whole(shape),
         static_cast<plan::Index>(index)});
  }
  EXPECT_LT(pack_manifest(manifest).size(), 2 * manifest.entries.size());
}

TEST(Packing, AManifestThatIsCutShortOrTooLongIsRefused) {
  const Bytes packed = manifest_of();
  const Bytes plain = decompress(packed);
  for (std::size_t size = 0; size < packed.size(); ++size) {
    EXPECT_THROW(std::ignore = unpack_manifest({packed.data(), packed.data() + size}), Failure);
  }
  for (std::size_t size = 0; size <= plain.size() + 1; ++size) {
    Bytes other = plain;
    other.resize(size);
    if (size != plain.size()) {
      EXPECT_THAT([&] { return unpack_manifest(compress(other)); }, throws<Failure>("malformed"));
    }
  }
}

TEST(Packing, AFrameThatClaimsMoreThanItCanHoldIsRefusedBeforeAnyAllocation) {
  Encoder frame;
  frame.put(std::uint32_t{0xFD2FB528});  // zstd's magic number
  frame.put(std::uint8_t{0xA0});         // one segment, whose size follows in four bytes
  frame.put(std::uint32_t{400} << 20U);
  const Bytes bytes = std::move(frame).take();
  EXPECT_THAT([&] { return decompress(bytes); }, throws<Failure>("malformed"));
  const Bytes zeros(std::size_t{16} << 20U);
  EXPECT_EQ(decompress(compress(zeros)).size(), zeros.size());
}

TEST(Packing, EveryFieldOfAViewSurvives) {
  View view = small_job();
  view.epoch = 9;
  view.pinned = {4, 5};
  view.members.at(3) = {"host",
                        {1, 2, 3, 4, true},
                        {"::1", 80},
                        "domain",
                        "gpu",
                        {"a"},
                        {"b"},
                        18,
                        1,
                        {"1.22", "why", {}, true, false, true},
                        view.members.at(0).offers,
                        view.members.at(3).wants,
                        3};
  const auto [epoch, transport, members, manifests, pinned] = unpack_view(pack_view(view));
  EXPECT_EQ(std::tie(epoch, transport, manifests, pinned),
            std::tie(view.epoch, view.transport, view.manifests, view.pinned));
  EXPECT_EQ(members.size(), 4);
  const auto& [host, seat, address, domain, gpu, nccl, on_host, links, number, ucx, offers, wants,
               first] = members.at(3);
  const auto& [seat_engine, rank, size, engines, is_returning] = seat;
  EXPECT_EQ(text(host, seat_engine.value_or(0), rank, size, engines, static_cast<int>(is_returning),
                 address.host, address.port, domain, gpu, nccl.at(0), on_host.at(0), links),
            "host12341::180domaingpuab18");
  EXPECT_EQ(std::tie(ucx.version, ucx.obstacle, ucx.has_rdma, ucx.has_cuda, ucx.has_cuda_ipc),
            std::tuple("1.22", "why", true, false, true));
  EXPECT_EQ(std::tuple(number, first), std::tuple(1, 3));
  EXPECT_EQ(std::tuple(offers, wants),
            std::tuple(manifests.begin()->first, manifests.begin()->first));
}

TEST(Packing, AViewWhoseNumbersAreUnsafeIsRefused) {
  const std::vector<std::function<void(View&)>> flaws{[](View& it) { it.members.clear(); },
                                                      [](View& it) { it.members[-1] = {}; },
                                                      [](View& it) { it.members[1 << 30] = {}; },
                                                      [](View& it) { it.manifests.clear(); },
                                                      [](View& it) { it.members.at(3).engine = 9; },
                                                      [](View& it) { it.members.at(3).engine.reset(); }};
  for (const auto& flaw : flaws) {
    View view = small_job();
    flaw(view);
    EXPECT_THAT([&] { return unpack_view(pack_view(view)); }, throws<Failure>("malformed"));
  }
}

TEST(View, RanksWithOneNumberAreOneEngineAndUnnumberedRanksStandAlone) {
  View view;
  for (const int rank : {0, 1, 2, 4}) {
    view.add(rank, rank % 3 == 1 ? engine(0) : Member(), std::nullopt, manifest_of());
  }
  EXPECT_THAT(view.ranks_of(0), testing::ElementsAre(0));
  EXPECT_THAT(view.ranks_of(1), testing::ElementsAre(1, 4));
  EXPECT_EQ(view.count_engines(), 3);
  EXPECT_EQ(view.manifests.size(), 1);
}

}  // namespace
}  // namespace weightcast::membership
