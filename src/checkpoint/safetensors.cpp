#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <filesystem>
#include <optional>
#include <utility>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "checkpoint/json_walk.hpp"
#include "weightcast/error.hpp"

namespace weightcast::checkpoint {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::string_view kMetadata = "__metadata__";

using Spelling = std::pair<std::string_view, DType>;
constexpr auto kSpellings = std::to_array<Spelling>({
    {"BOOL", DType::boolean},
    {"U8", DType::uint8},
    {"I8", DType::int8},
    {"I16", DType::int16},
    {"I32", DType::int32},
    {"I64", DType::int64},
    {"F8_E4M3", DType::float8_e4m3fn},
    {"F8_E5M2", DType::float8_e5m2},
    {"F16", DType::float16},
    {"BF16", DType::bfloat16},
    {"F32", DType::float32},
    {"F64", DType::float64},
});

void check_count(std::size_t tensors) {
  if (std::cmp_greater(tensors, kMaxCheckpointTensors)) {
    throw CheckpointError(text("it lists more tensors than the limit of ", kMaxCheckpointTensors));
  }
}

void refuse_lfs_pointer(std::string_view start) {
  if (start.starts_with("version ")) {
    throw CheckpointError("it is a Git LFS pointer; fetch the real file with `git lfs pull`");
  }
}

/// One tensor's fields, as they arrive.
class Draft {
 public:
  explicit Draft(std::string name) : name_(std::move(name)) {}

  void set(const std::string& field, const Json& value) {
    if (field == "dtype") {
      set_once(dtype_, field, parse_dtype(value));
    } else if (std::optional<Shape>* list = find_list(field)) {
      if (!value.is_array()) {
        fail("has no list for its ", field);
      }
      set_once(*list, field, Shape());
    }
  }

  void append(const std::string& field, const Json& value) {
    std::optional<Shape>* list = find_list(field);
    if (list == nullptr) {
      return;
    }
    if (!value.is_number_unsigned() || !std::in_range<std::int64_t>(value.get<std::uint64_t>())) {
      fail("has a value in its ", field, " that is not a whole number from 0 to 2^63 - 1");
    }
    if ((*list)->size() == kMaxDims) {
      fail("has more than ", kMaxDims, " values in its ", field);
    }
    (*list)->push_back(value.get<std::int64_t>());
  }

  [[nodiscard]] Entry finish() && {
    if (!dtype_ || !shape_ || !offsets_ || offsets_->size() != 2) {
      fail("needs a dtype, a shape and two data_offsets");
    }
    // Check for overflow even if one size is zero, since strides multiply the others.
    std::int64_t span = size_of(*dtype_);
    for (const std::int64_t size : *shape_) {
      if (__builtin_mul_overflow(span, std::max<std::int64_t>(size, 1), &span)) {
        fail("has the impossibly large shape ", *shape_);
      }
    }
    const std::int64_t bytes = shape_->elements() * size_of(*dtype_);
    if ((*offsets_)[1] - (*offsets_)[0] != bytes) {
      fail("is ", *dtype_, ' ', *shape_, ", which takes ", bytes,
           " bytes, but its data_offsets are ", *offsets_);
    }
    return {{std::move(name_), *dtype_, *shape_}, (*offsets_)[0]};
  }

 private:
  [[noreturn]] void fail(const auto&... parts) const {
    throw CheckpointError(text("its tensor ", quote(name_), ' ', parts...));
  }

  template <typename Value>
  void set_once(std::optional<Value>& slot, const std::string& field, const Value& value) const {
    if (slot) {
      fail("gives its ", field, " twice");
    }
    slot = value;
  }

  [[nodiscard]] DType parse_dtype(const Json& value) const {
    const std::string name = value.is_string() ? value.get<std::string>() : value.dump();
    const auto* found = std::ranges::find(kSpellings, name, &Spelling::first);
    if (found == kSpellings.end()) {
      fail("has the dtype ", quote(name), ", which weightcast does not carry");
    }
    return found->second;
  }

  std::optional<Shape>* find_list(const std::string& field) {
    if (field == "shape") {
      return &shape_;
    }
    return field == "data_offsets" ? &offsets_ : nullptr;
  }

  std::string name_;
  std::optional<DType> dtype_;
  std::optional<Shape> shape_;
  std::optional<Shape> offsets_;
};

std::vector<Entry> parse_entries(std::string_view json) {
  std::vector<Entry> entries;
  std::optional<Draft> draft;
  const auto finish = [&] {
    if (draft) {
      entries.push_back(std::move(*draft).finish());
      check_count(entries.size());
    }
  };
  walk_json(json, [&](JsonPath path, const Json& value) {
    if (path.empty() || path[0] == kMetadata) {
      return;
    }
    if (path.size() == 1) {
      finish();
      draft.emplace(path[0]);
    } else if (path.size() == 2) {
      draft->set(path[1], value);
    } else {
      draft->append(path[1], value);
    }
  });
  finish();
  return entries;
}

void check_coverage(std::vector<Entry>& entries, std::int64_t data_bytes) {
  std::ranges::sort(entries, {},
                    [](const Entry& entry) { return std::pair(entry.offset, entry.spec.bytes()); });
  std::int64_t end = 0;
  std::string_view previous;
  for (const auto& [spec, offset] : entries) {
    if (offset < end) {
      throw CheckpointError(
          text("its tensors ", quote(previous), " and ", quote(spec.name), " overlap"));
    }
    if (offset + spec.bytes() > data_bytes) {
      throw CheckpointError(text("it is truncated: its tensor ", quote(spec.name), " ends at byte ",
                                 offset + spec.bytes(), " of the data, but there are only ",
                                 data_bytes));
    }
    if (offset > end) {
      throw CheckpointError(
          text("it has a gap of ", offset - end, " bytes before its tensor ", quote(spec.name)));
    }
    end = offset + spec.bytes();
    previous = spec.name;
  }
  if (end != data_bytes) {
    throw CheckpointError(text("it has ", data_bytes - end, " bytes after its last tensor"));
  }
}

std::string file_inside_folder(const std::string& tensor, const Json& value) {
  if (!value.is_string()) {
    throw CheckpointError(text("it gives no file name for ", quote(tensor)));
  }
  const auto& name = value.get_ref<const std::string&>();
  constexpr std::size_t kLongestPath = 4096;
  if (name.size() <= kLongestPath && name.find('\0') == std::string::npos) {
    const std::filesystem::path path = std::filesystem::path(name).lexically_normal();
    if (path.has_filename() && path.is_relative() && *path.begin() != "..") {
      return path.string();
    }
  }
  throw CheckpointError(
      text("it puts ", quote(tensor), " in ", quote(name), ", which is no file inside its folder"));
}

}  // namespace

std::int64_t parse_length(std::string_view start, std::int64_t file_bytes) {
  if (start.size() < kLengthBytes) {
    throw CheckpointError(text("it is truncated: it has only ", file_bytes, " bytes"));
  }
  refuse_lfs_pointer(start);
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  if (std::cmp_greater(length, kMaxHeaderBytes)) {
    throw CheckpointError(text("it claims a header of ", length, " bytes, beyond the limit of ",
                               kMaxHeaderBytes, "; is it a safetensors file?"));
  }
  if (std::cmp_greater(length, file_bytes - kLengthBytes)) {
    throw CheckpointError(text("it is truncated: its header takes ", length,
                               " bytes, but the whole file has ", file_bytes));
  }
  return static_cast<std::int64_t>(length);
}

std::vector<Entry> parse_header(std::string_view json, std::int64_t data_bytes) {
  std::vector<Entry> entries = parse_entries(json);
  const auto name = [](const Entry& entry) -> const std::string& { return entry.spec.name; };
  check_coverage(entries, data_bytes);
  std::ranges::sort(entries, {}, name);
  if (const auto duplicate = std::ranges::adjacent_find(entries, {}, name);
      duplicate != entries.end()) {
    throw CheckpointError(text("it lists ", quote(duplicate->spec.name), " twice"));
  }
  return entries;
}

std::string format_header(const std::vector<TensorSpec>& tensors) {
  check_count(tensors.size());
  // transformers looks for this mark.
  Json header = {{kMetadata, {{"format", "pt"}}}};
  std::int64_t end = 0;
  for (const TensorSpec& spec : tensors) {
    if (header.contains(spec.name)) {
      throw CheckpointError(text("it would list ", quote(spec.name), " twice"));
    }
    header[spec.name] = {
        {"dtype", std::ranges::find(kSpellings, spec.dtype, &Spelling::second)->first},
        {"shape", std::vector(spec.shape.begin(), spec.shape.end())},
        {"data_offsets", {end, end + spec.bytes()}},
    };
    end += spec.bytes();
  }

  std::string json;
  try {
    json = header.dump();
  } catch (const Json::type_error&) {
    throw CheckpointError("the name of a tensor is not UTF-8");
  }
  json.append((kLengthBytes - json.size() % kLengthBytes) % kLengthBytes, ' ');
  if (std::cmp_greater(json.size(), kMaxHeaderBytes)) {
    throw CheckpointError(text("its header would pass the limit of ", kMaxHeaderBytes, " bytes"));
  }
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{json.size()});
  return std::string(length.begin(), length.end()) + json;
}

std::map<std::string, std::string> parse_index(std::string_view json) {
  refuse_lfs_pointer(json);
  std::map<std::string, std::string> files;
  walk_json(json, [&](JsonPath path, const Json& value) {
    if (path.empty() || path[0] != "weight_map") {
      return;
    }
    if (path.size() == 1) {
      if (!value.is_object()) {
        throw CheckpointError("its weight_map is not an object");
      }
      return;
    }
    if (!files.emplace(path[1], file_inside_folder(path[1], value)).second) {
      throw CheckpointError(text("it lists ", quote(path[1]), " twice"));
    }
    check_count(files.size());
  });
  if (files.empty()) {
    throw CheckpointError("it has no weight_map, or an empty one");
  }
  return files;
}

}  // namespace weightcast::checkpoint
