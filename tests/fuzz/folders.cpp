// A checkpoint's folder on disk. It gives a CheckpointError, or tensors that can all be read.
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "checkpoint/folder.hpp"
#include "checkpoint/safetensors.hpp"
#include "fuzz/fuzzer.hpp"

namespace weightcast::fuzz {
namespace {

namespace fs = std::filesystem;

struct File {
  std::string json;
  std::uint8_t data_bytes = 0;
  std::optional<std::uint64_t> claimed_length = std::nullopt;
  std::optional<std::uint8_t> cut_at = std::nullopt;
};
auto fields(Is<File> auto& it) {
  return std::tie(it.json, it.data_bytes, it.claimed_length, it.cut_at);
}

struct Input {
  std::optional<std::string> index;
  std::vector<File> files;  ///< 0.safetensors, and so on
};
auto fields(Is<Input> auto& it) { return std::tie(it.index, it.files); }

class Scratch {
 public:
  Scratch() { require(mkdtemp(path_.data()) != nullptr); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] fs::path path() const { return path_; }
  void write(const std::string& name, const std::string& contents) const {
    std::ofstream file(path() / name, std::ios::binary);
    require((file << contents).flush().good());
  }

 private:
  std::string path_ = fs::temp_directory_path() / "weightcast-fuzz-XXXXXX";
};

std::string contents_of(const File& file) {
  const auto length =
      std::bit_cast<std::array<char, 8>>(file.claimed_length.value_or(file.json.size()));
  const std::string whole =
      std::string(length.begin(), length.end()) + file.json + std::string(file.data_bytes, 'x');
  return file.cut_at ? whole.substr(0, *file.cut_at) : whole;
}

bool run(const Input& input) {
  const Scratch scratch;
  if (input.index) {
    scratch.write("model.safetensors.index.json", *input.index);
  }
  for (int number = 0; const File& file : input.files) {
    scratch.write(std::to_string(number++) + ".safetensors", contents_of(file));
  }
  const std::vector<TensorSpec> expected = {
      {"a.mlp.experts.0.down_proj.weight", DType::uint8, {}},
      {"b.block_sparse_moe.experts.0.w2.weight", DType::uint8, {}}};
  checkpoint::Folder folder;
  try {
    folder = checkpoint::Folder::scan(scratch.path(), expected);
  } catch (const CheckpointError&) {
    return false;
  }
  for (const checkpoint::StoredTensor& tensor : folder.tensors) {
    Bytes bytes(tensor.spec.bytes());
    folder.read(tensor, Box::whole(tensor.spec.shape), bytes.data());
  }
  std::ignore = folder.fingerprint();
  return true;
}

File holding(const std::string& name, const Shape& shape) {
  const std::string header = checkpoint::format_header({{name, DType::uint8, shape}});
  return {header.substr(checkpoint::kLengthBytes), static_cast<std::uint8_t>(shape.elements())};
}

}  // namespace

Target make_target() {
  return target_of<Input, run>({
      {R"({"weight_map":{"a":"0.safetensors","b.mlp.gate":"1.safetensors"}})",
       {holding("a", {2, 3}), holding("b.mlp.gate", {})}},
      {std::nullopt, {holding("a.mlp.experts.gate_up_proj", {2, 4, 3})}},
      {std::nullopt, {holding("b.mlp.experts.down_proj_scale_inv", {3, 1, 2})}},
  });
}

}  // namespace weightcast::fuzz
