// Staged updates of layouts that cannot write a shadow copy, and so run after the commit.
#include <gtest/gtest.h>

#include "base/throws.hpp"
#include "update/staged_layers.hpp"

namespace weightcast::test {
namespace {

/// Like an engine's own loader, it writes the engine's tensors whichever parameter it is given.
struct Loader : Layout {
  Loader(Tensors tensors, std::function<void()> hook)
      : live(std::move(tensors)), on_call(std::move(hook)) {}

  bool stageable() const override { return false; }
  bool invertible() const override { return true; }
  std::vector<TensorSpec> runtime_specs(const std::vector<LocalTensor>& it) const override {
    return is_listed ? Layout::runtime_specs(it) : std::vector<TensorSpec>();
  }
  Tensors restore(const Parameter& parameter, Overwrite overwrite) const override {
    on_call();
    const TensorSpec& spec = parameter.canonical[0].spec;
    return {overwrite == Overwrite::part ? live[0].clone() : poisoned(spec.shape, spec.dtype)};
  }
  void post_process(const Parameter& /*parameter*/, const Tensors& canonical) const override {
    on_call();
    live[0].copy_(canonical[0]);
  }

  Tensors live;
  std::function<void()> on_call;
  bool is_listed = true;  ///< as the parameter's runtime tensor
};

class Loading : public Staging {
 protected:
  /// Both ends gain a tensor that a Loader writes. Its calls are noted as `mark`.
  std::shared_ptr<Loader> add_loaded(const LocalTensor& tensor, char mark, bool is_listed = true) {
    const auto loader = std::make_shared<Loader>(
        Tensors{poisoned(tensor.spec.shape, tensor.spec.dtype)}, [this, mark] { calls += mark; });
    loader->is_listed = is_listed;
    add(tensor, is_listed ? loader->live : Tensors(), loader);
    loaded_.emplace_back(tensor, loader->live[0]);
    return loader;
  }

  void expect_loaded(const VersionOf& version_of) const {
    for (const auto& [tensor, live] : loaded_) {
      EXPECT_TRUE(rank() == 0 || same_bytes(live, cold_load(tensor, version_of)));
    }
  }
  void expect_loaded(Version version) {
    expect_loaded([&](const Part&) { return version; });
    expect_unharmed(version);
  }

  static LocalTensor pair() {
    const Box all = Box::whole(layer(0).spec.shape);
    return fused({{layer(4).spec, all}, {layer(5).spec, all}});
  }

  std::string calls;

 private:
  std::vector<std::pair<LocalTensor, at::Tensor>> loaded_;
};

TEST_F(Loading, ALayoutThatWritesElsewhereRunsAfterTheCommitInTheParametersOrder) {
  LocalTensor padded_and_cast = layer(5);
  padded_and_cast.spec = {"layer5", DType::float32, {10, 64}};
  padded_and_cast.padding = {{{8, 0}, {2, 64}}};
  add_loaded(layer(6), 'a');
  add_loaded(rank() == 0 ? layer(5) : padded_and_cast, 'b');
  add_loaded(layer(4), 'c', /*is_listed=*/false);
  if (peer.rollout) {
    peer.rollout->invalidate_caches = [&] { calls += " vote "; };
  }
  start();
  calls.clear();
  peer.update(2);
  expect_loaded(2);
  EXPECT_EQ(calls, rank() == 0 ? "" : " vote aabbcc");
}

TEST_F(Loading, AFailureBeforeTheCommitNeverReachesIt) {
  add_loaded(layer(4), 'a');
  bool fails = false;
  if (is_last()) {
    peer.rollout->invalidate_caches = [&] { fails ? throw std::runtime_error("no luck") : void(); };
  }
  start();
  calls.clear();
  fails = true;
  EXPECT_THROW(peer.update(2), HookError);
  EXPECT_EQ(calls, "");
  expect_loaded(1);
}

TEST_F(Loading, ItsFailureKeepsThatGateClosedUntilAFullUpdate) {
  const std::shared_ptr<Loader> loader = add_loaded(layer(4), 'a');
  start();
  if (is_last()) {
    loader->on_call = [] { throw std::runtime_error("no luck"); };
  }
  EXPECT_THAT([&] { peer.update(2); }, throws<HookError>("layer4", "no luck"));
  EXPECT_TRUE(!is_last() || !gate().try_enter());
  loader->on_call = [] {};
  EXPECT_THAT([&] { peer.update(3, {{"layer0"}}); }, throws<PlanError>("full update"));
  peer.update(3);
  expect_loaded(3);
}

TEST_F(Loading, APartialUpdateKeepsTheRestOfItsParameter) {
  add_loaded(pair(), 'a');
  start();
  peer.update(2, {{"layer0"}});  // which takes the memory where the pair was staged
  peer.update(3, {{"layer5"}});
  expect_loaded([](const Part& it) { return it.tensor.name == "layer5" ? 3 : 1; });
}

TEST_F(Loading, CheckAndUntrainedTensorsKnowWhatTheLayoutMade) {
  const std::shared_ptr<Loader> loader = add_loaded(layer(4), 'a');
  if (peer.trainer) {
    peer.trainer->untrained = {"layer4"};
  }
  start();
  calls.clear();
  peer.update(1);
  EXPECT_EQ(calls, "");
  expect_loaded(1);

  loader->live[0][3].zero_();
  EXPECT_THAT([&] { peer.check(); }, throws<MismatchError>("layer4"));
  peer.update(1);
  expect_loaded(1);
}

TEST_F(Staging, TooLittleMemoryIsRefusedWithTheNumbersBeforeAnyByteMoves) {
  constexpr std::int64_t kRows = std::int64_t{1} << 39U;  // 64 TiB
  LocalTensor vast = layer(4);
  if (is_last()) {
    vast.spec.shape[0] = kRows;
    vast.padding = {{{8, 0}, {kRows - 8, 64}}};
  }
  const auto loader = std::make_shared<Loader>(Tensors(), [] { ADD_FAILURE(); });
  loader->is_listed = false;
  add(vast, {}, loader);
  peer.connect();
  EXPECT_THAT([&] { peer.update(1); },
              throws<OutOfMemoryError>(text("rank ", size() - 1, " needs 67108865 MiB of host"),
                                       " MiB are available ", "update in place"));
  EXPECT_EQ(third->restores, 0);
}

}  // namespace
}  // namespace weightcast::test
