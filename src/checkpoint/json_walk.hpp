// Reading untrusted JSON in linear time, without building a tree.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <string_view>

namespace weightcast::checkpoint {

inline constexpr std::size_t kMaxJsonDepth = 16;

/// The keys that lead from the top to a value. An array's elements have an empty key.
using JsonPath = std::span<const std::string>;
using JsonVisitor = std::function<void(JsonPath, const nlohmann::json&)>;

/// Visits every value in order, those of repeated keys too. An object or an array is shown empty,
/// before its members. Throws CheckpointError unless `json` is one object.
void walk_json(std::string_view json, const JsonVisitor& visit);

/// Text from a file as a message may show it: in quotes, escaped, and cut to a line's length.
[[nodiscard]] std::string quote(std::string_view untrusted);

}  // namespace weightcast::checkpoint
