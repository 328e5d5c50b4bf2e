// A safetensors header or an index, beside a file of any size. Each gives a CheckpointError, or
// tensors that lie within the file and names that lie within the folder.
#include "checkpoint/safetensors.hpp"

#include "fuzz/fuzzer.hpp"

namespace weightcast::fuzz {
namespace {

struct Header {
  std::string json;
  std::int64_t data_bytes = 0;
};
auto fields(Is<Header> auto& it) { return std::tie(it.json, it.data_bytes); }

struct Index {
  std::string json;
};
auto fields(Is<Index> auto& it) { return std::tie(it.json); }

using Input = std::variant<Header, Index>;

void read(const Header& header) {
  std::int64_t total = 0;
  for (const checkpoint::Entry& entry :
       checkpoint::parse_header(header.json, std::max<std::int64_t>(header.data_bytes, 0))) {
    require(entry.offset >= 0 && entry.spec.bytes() >= 0);
    require(entry.offset + entry.spec.bytes() <= std::max<std::int64_t>(header.data_bytes, 0));
    total += entry.spec.bytes();
  }
  require(total == std::max<std::int64_t>(header.data_bytes, 0));
}

void read(const Index& index) {
  for (const auto& [tensor, file] : checkpoint::parse_index(index.json)) {
    require(!file.starts_with('/') && ("/" + file + "/").find("/../") == std::string::npos);
  }
}

bool run(const Input& input) {
  try {
    std::visit([](const auto& file) { read(file); }, input);
    return true;
  } catch (const CheckpointError&) {
    return false;
  }
}

}  // namespace

Target make_target() {
  return target_of<Input, run>({
      Header{R"({"__metadata__":{"format":"pt"},"a":{"dtype":"BF16","shape":[2,3],)"
             R"("data_offsets":[0,12]},"\u00e9":{"dtype":"U8","shape":[],"data_offsets":[12,13]}})",
             13},
      Header{R"({"a":{"dtype":"F64","shape":[1073741824,1073741823],"data_offsets":)"
             R"([0,9223372028264841216],"x":[null,true,-1,1e9]}})",
             9223372028264841216},
      Index{R"({"metadata":{"total_size":13},"weight_map":{"a":"1.safetensors","b":"x/../2"}})"},
  });
}

}  // namespace weightcast::fuzz
