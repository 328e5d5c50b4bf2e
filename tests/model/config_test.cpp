#include <unistd.h>

#include <fstream>

#include "base/limits.hpp"
#include "model/samples.hpp"

namespace weightcast::samples {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

/// The config, with one field under a name that nobody reads.
std::string without(std::string json, std::string_view field) {
  return json.insert(json.find(text('"', field, '"')) + 1, "no_");
}

Shape shape_of(const std::string& json, const char* name) {
  return named(Model::parse(json).tensors(), text("model.layers.0.", name)).shape;
}

std::vector<int> layers_with_experts(const Model& model) {
  std::vector<int> layers;
  for (int layer = 0; layer < 4; ++layer) {
    const bool routed = !under(model.tensors(), text("model.layers.", layer, ".mlp.gate.")).empty();
    EXPECT_EQ(under(model.tensors(), text("model.layers.", layer, ".mlp.up_proj")).empty(), routed);
    if (routed) {
      layers.push_back(layer);
    }
  }
  return layers;
}

void expect_refused(const std::string& json, Strings words) {
  words.emplace_back("config.json: ");
  EXPECT_THAT([&] { return Model::parse(json); }, refuses<ModelError>(words));
}

TEST(Config, GivesDeepSeekV3ItsPublishedSize) {
  const Model model = Model::parse(R"({"model_type": "deepseek_v3", "vocab_size": 129280,
    "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
    "num_hidden_layers": 61, "num_attention_heads": 128, "n_routed_experts": 256,
    "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128})");
  std::int64_t elements = 0;
  for (const TensorSpec& tensor : model.tensors()) {
    elements += tensor.shape.elements();
  }
  EXPECT_EQ(model.tensors().size(), 45'395);
  EXPECT_EQ(elements / 1'000'000'000, 671);
}

TEST(Config, HeadDimIsGivenOrDerivedOrTheFamilysDefault) {
  const char* q = "self_attn.q_proj.weight";
  EXPECT_EQ(shape_of(config("llama", R"("head_dim": 5)"), q), Shape({20, 8}));
  EXPECT_EQ(shape_of(config("mixtral", R"("head_dim": null)"), q), Shape({8, 8}));
  EXPECT_EQ(shape_of(without(config("qwen3_moe"), "head_dim"), q), Shape({8, 8}));
  EXPECT_EQ(shape_of(without(config("qwen3"), "head_dim"), q), Shape({512, 8}));
}

TEST(Config, KeyHeadsAreTheHeadsOrTheFamilysDefault) {
  const auto rows = [](const char* type) {
    return shape_of(without(config(type, R"("num_attention_heads": 64)"), "num_key_value_heads"),
                    "self_attn.k_proj.weight")[0];
  };
  EXPECT_EQ(rows("llama"), 128);
  EXPECT_EQ(rows("qwen2"), 64);
  EXPECT_EQ(rows("mixtral"), 16);
  EXPECT_EQ(shape_of(config("qwen2", R"("num_key_value_heads": null)"), "self_attn.k_proj.weight"),
            Shape({8, 8}));
}

TEST(Config, EachFamilyHasItsOwnBiases) {
  const auto biases = [](const char* type, const char* fields) {
    Strings found = under(small(type, fields).tensors(), "model.layers.0.");
    std::erase_if(found, [](const auto& name) { return name.find(".bias") == std::string::npos; });
    return found.size();
  };
  const char* both = R"("attention_bias": true, "mlp_bias": true)";
  EXPECT_EQ(biases("llama", ""), 0);
  EXPECT_EQ(biases("llama", both), 7);
  EXPECT_EQ(biases("qwen2", ""), 3);
  EXPECT_EQ(biases("qwen3", both), 4);
  EXPECT_EQ(biases("mixtral", both), 0);
  EXPECT_EQ(biases("deepseek_v3", both), 3);
}

TEST(Config, EveryFamilyIsUntiedUnlessItSaysSo) {
  for (const char* type : {"llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "deepseek_v3"}) {
    EXPECT_THAT(under(small(type).tensors(), "lm_head."), ElementsAre("weight [150, 8]"));
    EXPECT_THAT(under(small(type, R"("tie_word_embeddings": true)").tensors(), "lm_head."),
                IsEmpty());
  }
}

TEST(Config, SaysWhichLayersHaveExperts) {
  EXPECT_THAT(layers_with_experts(small("qwen3_moe", R"("decoder_sparse_step": 2)")),
              ElementsAre(1, 3));
  EXPECT_THAT(layers_with_experts(small("qwen3_moe", R"("mlp_only_layers": [0, 2, 9])")),
              ElementsAre(1, 3));
  EXPECT_THAT(layers_with_experts(small("deepseek_v3")), ElementsAre(1, 2, 3));
  EXPECT_THAT(layers_with_experts(
                  small("deepseek_v3", R"("first_k_dense_replace": 0, "moe_layer_freq": 2)")),
              ElementsAre(0, 2));
}

TEST(Config, SharedExpertsAreOneWideMlp) {
  const auto shared = [](const char* fields) {
    return under(small("deepseek_v3", fields).tensors(),
                 "model.layers.1.mlp.shared_experts.up_proj.");
  };
  EXPECT_THAT(shared(R"("n_shared_experts": 2)"), ElementsAre("weight [24, 8]"));
  EXPECT_THAT(shared(R"("n_shared_experts": null)"), IsEmpty());
}

TEST(Config, ExpertsAreCountedUnderEitherName) {
  EXPECT_EQ(shape_of(without(config("qwen3_moe", R"("num_experts": 3)"), "num_local_experts"),
                     "mlp.gate.weight"),
            Shape({3, 8}));
  expect_refused(config("qwen3_moe", R"("num_experts": 3)"),
                 {"num_experts (3) and num_local_experts (6) disagree"});
}

TEST(Config, TheDTypeHasTwoSpellings) {
  const auto dtype = [](const char* fields) { return small("llama", fields).tensors()[0].dtype; };
  EXPECT_EQ(dtype(R"("torch_dtype": "float16")"), DType::float16);
  EXPECT_EQ(dtype(R"("dtype": "float32", "torch_dtype": "float16")"), DType::float32);
  EXPECT_EQ(dtype(R"("dtype": null)"), DType::bfloat16);
  expect_refused(config("llama", R"("torch_dtype": "int8")"), {"torch_dtype", "int8"});
}

TEST(Config, AnUnknownArchitectureListsTheKnown) {
  const std::string alpaca = config("alpaca", R"("architectures": ["AlpacaForCausalLM"])");
  expect_refused(alpaca, {"\"alpaca\"", "AlpacaForCausalLM",
                          "llama, qwen2, qwen3, qwen3_moe, mixtral, deepseek_v3", "--family",
                          "docs/command.md"});
  EXPECT_THAT([&] { return Model::parse(alpaca, "lama"); },
              refuses<ModelError>({"\"lama\"", "llama"}));
  expect_refused(config("llama", R"("architectures": ["LlamaForSequenceClassification"])"),
                 {"LlamaForSequenceClassification"});
  expect_refused("{}", {"model_type"});
  EXPECT_EQ(
      Model::parse(without(config("", R"("architectures": ["Qwen2ForCausalLM"])"), "model_type"))
          .family(),
      "qwen2");
}

TEST(Config, AWrongValueNamesItsField) {
  for (const char* value : {"0", "-8", "8.5", "\"8\"", "true", "null", "[8]", "16777217",
                            "18446744073709551615", "99999999999999999999999"}) {
    expect_refused(config("llama", text(R"("hidden_size": )", value)), {"hidden_size"});
  }
  expect_refused(without(config("llama"), "vocab_size"), {"vocab_size is missing"});
  expect_refused(config("llama", R"("mlp_bias": "no")"), {"mlp_bias must be true or false"});
  expect_refused(config("llama", R"("model_type": 3)"), {"model_type must be a string"});
  expect_refused(config("qwen3_moe", R"("mlp_only_layers": 1)"),
                 {"mlp_only_layers must be a list"});
  expect_refused(config("qwen3_moe", R"("mlp_only_layers": [-1])"), {"each of mlp_only_layers"});
  expect_refused(config("qwen3_moe", R"("decoder_sparse_step": 0)"), {"decoder_sparse_step"});
  expect_refused(config("deepseek_v3", R"("moe_layer_freq": 0)"), {"moe_layer_freq"});
  expect_refused(config("llama", R"("num_key_value_heads": 3)"),
                 {"num_key_value_heads (3) must divide num_attention_heads (4)"});
  expect_refused(config("llama", R"("head_dim": null, "hidden_size": 2)"), {"hidden_size (2)"});
}

TEST(Config, BadJsonIsRefused) {
  for (const char* json : {"", "{\"a\": 1,}", "{\"a\": 1e999}", "{\"a\": \"\xff\"}"}) {
    expect_refused(json, {"not valid JSON"});
  }
  expect_refused("[]", {"must hold a JSON object"});
  const std::string nested = std::string(400'000, '[') + std::string(400'000, ']');
  expect_refused(config("llama", R"("hidden_size": )" + nested), {"hidden_size", "an array"});
}

TEST(Config, AModelPastTheLimitsIsRefused) {
  expect_refused(config("llama", R"("num_hidden_layers": 16000000)"),
                 {"num_hidden_layers (16000000)", "1000000 tensors"});
  expect_refused(config("mixtral", R"("num_local_experts": 16000000)"),
                 {"num_local_experts (16000000)", "1000000 tensors"});
  expect_refused(config("llama", R"("hidden_size": 16000000, "head_dim": 16000000,
                                    "num_attention_heads": 16000000)"),
                 {"q_proj", "elements", "num_attention_heads"});
}

class Folder : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directory(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  void expect_unreadable(const std::string& reason) const {
    EXPECT_THAT([&] { return Model::open(folder); }, refuses<ModelError>({file.string(), reason}));
  }

  std::filesystem::path folder = text(testing::TempDir(), "weightcast model ", getpid());
  std::filesystem::path file = folder / "config.json";
};

TEST_F(Folder, AByteOrderMarkAndCrlfChangeNothing) {
  std::string json = "\xEF\xBB\xBF";
  for (const char character : config("qwen3")) {
    json += character == '\n' ? "\r\n" : std::string(1, character);
  }
  std::ofstream(file) << json;
  EXPECT_TRUE(Model::open(folder).tensors() == small("qwen3").tensors());
  EXPECT_EQ(Model::open(folder, "qwen3").family(), "qwen3");
}

TEST_F(Folder, AConfigThatIsNoFileIsNamed) {
  expect_unreadable("cannot read");
  std::filesystem::create_directory(file);
  expect_unreadable("cannot read");
}

TEST_F(Folder, AHugeConfigIsRefused) {
  std::ofstream(file) << config("llama");
  std::filesystem::resize_file(file, 64 * kMaxConfigBytes);
  expect_unreadable("limit of 1048576 bytes");
}

}  // namespace
}  // namespace weightcast::samples
