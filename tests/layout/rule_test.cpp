// Which layout each weight gets, the runtime tensors that follow, and what is refused.
#include "base/text.hpp"
#include "base/throws.hpp"
#include "layout/harness.hpp"
#include "weightcast/error.hpp"

namespace weightcast::test {
namespace {

using Canonical = std::vector<LocalTensor>;

/// The runtime tensors under `names`, as `name dtype[shape]; ...`.
std::string runtime_of(std::string_view names, const Canonical& canonical) {
  std::string list;
  for (const TensorSpec& spec : layout_rule(names)(canonical)->runtime_specs(canonical)) {
    list += text(list.empty() ? "" : "; ", spec.name, ' ', spec.dtype, spec.shape);
  }
  return list;
}

auto planning(std::string names, Canonical canonical) {
  return [names = std::move(names), canonical = std::move(canonical)] {
    runtime_of(names, canonical);
  };
}

Canonical bf16(const Shape& shape, Role role = Role::projection, LatentHead head = {}) {
  return {whole({"w", DType::bfloat16, shape}, role, head)};
}

Canonical stored(const Shape& shape, const std::string& suffix, const Shape& scales,
                 Role role = Role::projection, LatentHead head = {}) {
  return {whole({"w", DType::float8_e4m3fn, shape}, role, head),
          whole({"w" + suffix, DType::float32, scales}, Role::scale)};
}

/// `box` of a checkpoint tensor named `source`.
Canonical cut(const Shape& shape, const Box& box, Role role = Role::projection,
              LatentHead head = {}) {
  Canonical canonical = bf16(box.extent, role, head);
  canonical[0].parts[0].tensor = {"source", DType::bfloat16, shape};
  canonical[0].parts[0].box = box;
  return canonical;
}

/// Two whole checkpoint tensors, one above the other.
Canonical fused(std::int64_t first_rows, std::int64_t second_rows) {
  const auto part = [](const char* name, std::int64_t rows, std::int64_t at) {
    return Part{{name, DType::bfloat16, {rows, 128}}, Box::whole({rows, 128}), {at, 0}};
  };
  return {{{"w", DType::bfloat16, {first_rows + second_rows, 128}},
           {part("first", first_rows, 0), part("second", second_rows, first_rows)},
           {},
           Role::projection}};
}

TEST(Rule, QuantisesProjections) {
  const Canonical weight = bf16({130, 288});
  EXPECT_EQ(runtime_of("plain", weight), "w bfloat16[130, 288]");
  EXPECT_EQ(runtime_of("transposed,mla", weight), "w bfloat16[130, 288]");
  EXPECT_EQ(runtime_of("flashinfer", weight), "w bfloat16[130, 288]");
  EXPECT_EQ(runtime_of("fp8-block,transposed", weight),
            "w float8_e4m3fn[130, 288]; w_scale_inv float32[2, 3]");
  EXPECT_EQ(runtime_of("fp8-channel", weight),
            "w float8_e4m3fn[130, 288]; w_scale float32[130, 1]");
  EXPECT_EQ(runtime_of("fp8-tensor", weight), "w float8_e4m3fn[130, 288]; w_scale float32[1]");
  EXPECT_EQ(runtime_of("int4", weight),
            "w_packed int32[130, 36]; w_scale bfloat16[130, 9]; w_shape int32[2]");
}

TEST(Rule, TransposesExpertsAfterQuantisingInWhateverOrderIsTyped) {
  const Canonical experts = bf16({5, 130, 288}, Role::experts_down);
  for (const char* names : {"fp8-block,transposed", " Transposed , UE8M0,fp8-block"}) {
    EXPECT_EQ(runtime_of(names, experts),
              "w float8_e4m3fn[5, 288, 130]; w_scale_inv float32[5, 3, 2]");
  }
  EXPECT_EQ(runtime_of("transposed,fp8-channel", experts),
            "w float8_e4m3fn[5, 288, 130]; w_scale float32[5, 1, 130]");
  EXPECT_EQ(runtime_of("transposed,fp8-tensor", experts),
            "w float8_e4m3fn[5, 288, 130]; w_scale float32[5]");
  EXPECT_EQ(runtime_of("transposed,int4", experts),
            "w_packed int32[5, 36, 130]; w_scale bfloat16[5, 9, 130]; w_shape int32[5, 2]");
}

TEST(Rule, PadsTheIntermediateSizeForFlashInfer) {
  EXPECT_EQ(runtime_of("flashinfer", bf16({3, 260, 192}, Role::experts_gate_up)),
            "w bfloat16[3, 3, 512, 64]");
  EXPECT_EQ(runtime_of("flashinfer,mla", bf16({3, 192, 130}, Role::experts_down)),
            "w bfloat16[3, 4, 192, 64]");
}

TEST(Rule, LeavesOtherRolesPlainWhateverTheirNames) {
  const Canonical router{whole({"mlp.gate_proj.weight", DType::bfloat16, {128, 128}}, Role::other)};
  for (const char* names : {"fp8-block,transposed,mla", "int4", "flashinfer", ""}) {
    EXPECT_EQ(layout_rule(names)(router), plain_layout()) << names;
  }
}

TEST(Rule, NamesTheTensorsAsEachLibraryDoes) {
  const Canonical weight{whole({"w", DType::bfloat16, {4, 64}})};
  EXPECT_EQ(runtime_of("int8", weight), "w int8[4, 64]; w_scale bfloat16[4, 1]");
  EXPECT_EQ(runtime_of("mxfp8", weight), "w float8_e4m3fn[4, 64]; w_scale uint8[4, 2]");
  EXPECT_EQ(runtime_of("mxfp4", weight), "w_packed uint8[4, 32]; w_scale uint8[4, 2]");
  EXPECT_EQ(runtime_of("mxfp4,torchao", weight), "w uint8[4, 32]; w_scale uint8[4, 2]");
  EXPECT_EQ(runtime_of("nvfp4", weight),
            "w_packed uint8[4, 32]; w_scale float8_e4m3fn[4, 4]; w_global_scale float32[1]");
  EXPECT_EQ(runtime_of("nvfp4,modelopt", weight),
            "w uint8[4, 32]; w_scale float8_e4m3fn[4, 4]; w_scale_2 float32[1]");
}

TEST(Rule, QuantisesKvBProjUnlessMlaIsNamed) {
  const Canonical weight{
      whole({"attn.kv_b_proj.weight", DType::float16, {28, 16}}, Role::latent_up, {8, 6})};
  EXPECT_THAT(runtime_of("fp8-block", weight), testing::HasSubstr("float8_e4m3fn"));
  EXPECT_EQ(runtime_of("fp8-block,mla", weight),
            "attn.kv_b_proj.weight float16[28, 16]; attn.W_UK_T float16[2, 8, 16]; "
            "attn.W_UV float16[2, 16, 6]");
  const Parameter parameter = poisoned("mla", weight);
  EXPECT_TRUE(parameter.layout->in_place());
  EXPECT_TRUE(
      parameter.layout->restore(parameter, Overwrite::whole).at(0).is_same(parameter.runtime[0]));
}

TEST(Rule, KeepsStoredFp8UnderItsOwnGranularity) {
  for (const char* names : {"plain", "fp8-block", "flashinfer"}) {
    EXPECT_EQ(layout_rule(names)(stored({130, 128}, "_scale_inv", {2, 1})), stored_fp8_layout());
  }
  EXPECT_EQ(runtime_of("fp8-channel", stored({130, 128}, "_scale", {130, 1})),
            "w float8_e4m3fn[130, 128]; w_scale float32[130, 1]");
  EXPECT_EQ(runtime_of("mla", stored({4, 8}, "_scale", {4, 1}, Role::latent_up, {1, 1})),
            "w float8_e4m3fn[4, 8]; w_scale float32[4, 1]; w.W_UK_T bfloat16[2, 1, 8]; "
            "w.W_UV bfloat16[2, 8, 1]");
}

TEST(Rule, SaysThatOnlyLosslessLayoutsOfOneTensorInvert) {
  const auto inverts = [](const char* names, const Canonical& canonical) {
    return layout_rule(names)(canonical)->invertible();
  };
  const Canonical experts = bf16({2, 128, 128}, Role::experts_down);
  EXPECT_TRUE(inverts("transposed", experts));
  EXPECT_TRUE(inverts("flashinfer", experts));
  EXPECT_TRUE(inverts("mla", bf16({4, 8}, Role::latent_up, {1, 1})));
  for (const char* names : {"fp8-block", "fp8-channel", "fp8-tensor,transposed", "int4"}) {
    EXPECT_FALSE(inverts(names, experts)) << names;
  }
  for (const Role role : {Role::other, Role::projection, Role::latent_up, Role::experts_down}) {
    EXPECT_FALSE(inverts("transposed,mla", stored({4, 8}, "_scale", {4, 1}, role, {1, 1})));
  }
}

TEST(Refusal, OfNamesThatMeanNothing) {
  const auto naming = [](const char* names) { return [=] { (void)layout_rule(names); }; };
  EXPECT_THAT(naming("fp8"), throws<UsageError>("no layout \"fp8\"", "fp8-block", "mla"));
  EXPECT_THAT(naming("int4,fp8-block"), throws<UsageError>("fp8-block and int4", "once"));
  EXPECT_THAT(naming("fp8-tensor,fp8-channel"), throws<UsageError>("quantised once"));
  EXPECT_THAT(naming("int4,flashinfer"), throws<UsageError>("flashinfer and int4", "bfloat16"));
  EXPECT_THAT(naming("transposed,flashinfer"), throws<UsageError>("flashinfer and transposed"));
  EXPECT_THAT(naming("mla,plain"), throws<UsageError>("plain and mla"));
  EXPECT_THAT(naming("modelopt"), throws<UsageError>("nvfp4,modelopt"));
  EXPECT_THAT(naming("int8,torchao"), throws<UsageError>("int8 has no convention torchao"));
  EXPECT_THAT(naming("nvfp4,modelopt,torchao"), throws<UsageError>("one library"));
  EXPECT_THAT(naming("ue8m0"), throws<UsageError>("use fp8-block,ue8m0"));
  EXPECT_THAT(naming("ue8m0,fp8-channel"), throws<UsageError>("use fp8-block,ue8m0"));
}

TEST(Refusal, OfCompositionsThatMeanNothing) {
  for (const auto& first : {flashinfer_layout(), mla_layout(), std::shared_ptr<const Layout>()}) {
    EXPECT_THAT([&] { (void)transposed_layout(first); }, throws<UsageError>("transposed_layout"));
  }
  EXPECT_THAT([] { (void)mla_layout(fp8_layout()); }, throws<UsageError>("mla_layout"));
}

TEST(Refusal, OfAShardThatCutsABlock) {
  EXPECT_THAT(planning("fp8-block", cut({384, 128}, {{0, 0}, {192, 128}})),
              throws<UsageError>("w[192, 128]", "rows 0 to 192 of source[384, 128]", "128 rows"));
  EXPECT_THAT(planning("fp8-block,ue8m0", cut({128, 384}, {{0, 192}, {128, 192}})),
              throws<UsageError>("columns 192 to 384 of source", "128 columns"));
  EXPECT_THAT(planning("int4", cut({8, 96}, {{0, 16}, {8, 64}})),
              throws<UsageError>("columns 16 to 80", "32 columns"));
  EXPECT_THAT(planning("mla", cut({24, 8}, {{2, 0}, {8, 8}}, Role::latent_up, {2, 2})),
              throws<UsageError>("rows 2 to 10", "heads of 4 rows"));
  EXPECT_NO_THROW(runtime_of("fp8-block", cut({200, 300}, {{128, 128}, {72, 172}})));
  EXPECT_NO_THROW(runtime_of("fp8-channel", cut({384, 128}, {{5, 3}, {192, 100}})));
  EXPECT_NO_THROW(runtime_of("int4", cut({9, 96}, {{3, 32}, {3, 32}})));
}

TEST(Refusal, OfARaggedPartThatIsNotTheLast) {
  EXPECT_THAT(planning("fp8-block", fused(64, 128)),
              throws<UsageError>("rows 0 to 64 of first", "shared with the adjacent part"));
  EXPECT_NO_THROW(runtime_of("fp8-block", fused(128, 64)));
  EXPECT_NO_THROW(runtime_of("fp8-tensor", fused(64, 128)));
}

TEST(Refusal, OfSizesThatALayoutCannotTake) {
  EXPECT_THAT(planning("int4", bf16({8, 40})), throws<UsageError>("w[8, 40]", "multiple of 32"));
  EXPECT_THAT(planning("flashinfer", bf16({2, 256, 96}, Role::experts_gate_up)),
              throws<UsageError>("hidden size of 96", "multiple of 64"));
  EXPECT_THAT(planning("flashinfer", bf16({2, 32, 128}, Role::experts_down)),
              throws<UsageError>("hidden size of 32"));
  EXPECT_THAT(planning("flashinfer", bf16({2, 3, 64}, Role::experts_gate_up)),
              throws<UsageError>("3 rows"));
  EXPECT_THAT(planning("flashinfer", bf16({64, 64}, Role::experts_down)),
              throws<UsageError>("not a stack of experts"));
  EXPECT_THAT(planning("mla", bf16({30, 16}, Role::latent_up, {8, 6})),
              throws<UsageError>("w[30, 16]", "8 rows for keys and 6"));
  EXPECT_THAT(planning("mla", bf16({30, 16}, Role::latent_up)), throws<UsageError>("0 rows"));
  EXPECT_THAT(planning("transposed", bf16({8}, Role::experts_down)),
              throws<UsageError>("w[8] has no two dimensions"));
  for (const Shape& shape : {Shape{128}, Shape{0, 128}, Shape{2, 2, 128, 128}}) {
    EXPECT_THAT(planning("fp8-tensor", bf16(shape)), throws<UsageError>(text(shape), "a matrix"));
  }
}

TEST(Refusal, OfDtypesAndRolesThatALayoutCannotTake) {
  const Shape shape{2, 128, 128};
  EXPECT_THAT(planning("flashinfer", {whole({"w", DType::float16, shape}, Role::experts_down)}),
              throws<UsageError>("w is float16", "only bfloat16"));
  EXPECT_THAT(planning("int4", {whole({"w", DType::float64, shape})}),
              throws<UsageError>("w is float64", "int4"));
  EXPECT_THAT(planning("fp8-block", {whole({"w", DType::int8, shape})}),
              throws<UsageError>("w is int8", "fp8-block"));
  EXPECT_THAT([&] { (void)flashinfer_layout()->runtime_specs(bf16(shape, Role::other)); },
              throws<UsageError>("experts_gate_up or experts_down"));
  EXPECT_THAT([&] { (void)int4_layout()->runtime_specs({bf16(shape)[0], bf16(shape)[0]}); },
              throws<UsageError>("one of 2 canonical tensors"));
}

TEST(Refusal, OfQuantisingAStoredWeightAgain) {
  const Canonical blocks = stored({2, 128, 128}, "_scale_inv", {2, 1, 1}, Role::experts_down);
  for (const char* names : {"fp8-channel", "fp8-tensor", "fp8-block,ue8m0", "int4", "flashinfer"}) {
    EXPECT_THAT(planning(names, blocks),
                throws<UsageError>("w is already float8_e4m3fn", "w_scale_inv", names));
  }
  EXPECT_THAT(planning("fp8-block,transposed", stored({4, 8}, "_scale", {4, 1})),
              throws<UsageError>("w is already float8_e4m3fn"));
}

TEST(Refusal, OfAStoredWeightWithoutItsProperScale) {
  for (const Role role : {Role::other, Role::projection, Role::latent_up, Role::experts_down}) {
    for (const char* names : {"plain", "fp8-block", "int4,transposed,mla"}) {
      EXPECT_THAT(planning(names, {whole({"w", DType::float8_e4m3fn, {4, 8}}, role, {1, 1})}),
                  throws<UsageError>("w is float8_e4m3fn", "no scale", "w_scale_inv"));
    }
  }
  EXPECT_THAT(planning("plain", stored({256, 128}, "_scale_inv", {4, 2})),
              throws<UsageError>("w_scale_inv is float32[4, 2]", "[2, 1]"));
  EXPECT_THAT(planning("plain", stored({256, 128}, "_scale", {1})),
              throws<UsageError>("w_scale is float32[1]", "[256, 1]"));

  Canonical pair = stored({64, 128}, "_scale_inv", {1, 1});
  pair[0].parts[0].tensor.shape[0] = 128;
  EXPECT_THAT(planning("plain", pair), throws<UsageError>("rows 0 to 64", "cuts the FP8 blocks"));
  pair[0].spec.dtype = DType::bfloat16;
  EXPECT_THAT(planning("plain", pair), throws<UsageError>("w is bfloat16", "float8_e4m3fn"));
}

TEST(Restore, AParameterWithNoRuntimeTensorsIsRestoredOnTheHost) {
  struct Loader : Layout {
    void post_process(const Parameter& /*unused*/, const Tensors& /*unused*/) const override {}
  };
  const LocalTensor tensor{{"w", DType::float32, {2, 3}}, {}};
  const Tensors restored = Loader().restore({"w", {tensor}, {}}, Overwrite::whole);
  ASSERT_EQ(restored.size(), 1);
  EXPECT_TRUE(restored[0].is_cpu());
  EXPECT_EQ(Shape(restored[0].sizes()), tensor.spec.shape);
}

}  // namespace
}  // namespace weightcast::test
