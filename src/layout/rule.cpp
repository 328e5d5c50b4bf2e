// Chooses each weight's layout from a list of built-in layout names.
#include <algorithm>
#include <array>
#include <cctype>
#include <iomanip>
#include <iterator>
#include <optional>
#include <set>
#include <sstream>

#include "base/text.hpp"
#include "layout/fp8.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast {
namespace {

using Names = std::set<std::string, std::less<>>;

constexpr auto kNames =
    std::to_array<std::string_view>({"plain", "transposed", "flashinfer", "fp8-block",
                                     "fp8-channel", "fp8-tensor", "ue8m0", "int4", "mla"});

bool quantises(std::string_view name) { return name == "int4" || name.starts_with("fp8-"); }

/// The names in a comma-separated list, in lower case and without spaces.
Names split_names(std::string_view list) {
  std::string words(list);
  std::ranges::transform(words, words.begin(), [](unsigned char letter) {
    return letter == ',' ? ' ' : static_cast<char>(std::tolower(letter));
  });
  std::istringstream stream(words);
  return {std::istream_iterator<std::string>(stream), std::istream_iterator<std::string>()};
}

/// Why `name` rules out a different name, or nothing if it does not.
std::string_view objection(std::string_view name, std::string_view other) {
  if (name == "plain") {
    return "plain leaves every weight as it is";
  }
  if (quantises(name) && quantises(other)) {
    return "a weight is quantised once";
  }
  if (name == "flashinfer" && quantises(other)) {
    return "flashinfer's blocks hold bfloat16";
  }
  if (name == "flashinfer" && other == "transposed") {
    return "each is a different kernel's order of the experts";
  }
  return {};
}

void check_names(const Names& names) {
  for (const std::string& name : names) {
    if (std::ranges::find(kNames, name) == kNames.end()) {
      throw UsageError(text("there is no layout ", std::quoted(name), "; choose from ",
                            abridged({kNames.begin(), kNames.end()}, kNames.size())));
    }
  }
  for (const std::string& name : names) {
    for (const std::string& other : names) {
      if (const std::string_view why = objection(name, other); name != other && !why.empty()) {
        throw UsageError(text("the layouts ", name, " and ", other, " do not go together, since ",
                              why, "; leave one out"));
      }
    }
  }
  if (names.contains("ue8m0") && !names.contains("fp8-block")) {
    throw UsageError("the layout ue8m0 only rounds the scales of fp8-block; use fp8-block,ue8m0");
  }
}

std::optional<Fp8Scales> fp8_scales(const Names& names) {
  if (names.contains("fp8-block")) {
    return names.contains("ue8m0") ? Fp8Scales::block_ue8m0 : Fp8Scales::block;
  }
  if (names.contains("fp8-channel")) {
    return Fp8Scales::channel;
  }
  return names.contains("fp8-tensor") ? std::optional(Fp8Scales::tensor) : std::nullopt;
}

/// The layout that changes nothing. It refuses FP8 without a scale, and a scale without FP8.
std::shared_ptr<const Layout> as_stored(const std::vector<LocalTensor>& canonical) {
  const DType dtype = canonical.front().spec.dtype;
  const bool quantised = dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2 ||
                         (canonical.size() > 1 && canonical[1].role == Role::scale);
  return quantised ? stored_fp8_layout() : plain_layout();
}

/// The named quantiser, unless the weight is already what that would make it.
std::shared_ptr<const Layout> quantised(const Names& names,
                                        const std::vector<LocalTensor>& canonical) {
  std::shared_ptr<const Layout> stored = as_stored(canonical);
  const std::optional<Fp8Scales> has = layouts::stored_scales(canonical);
  if (stored != plain_layout() && !has) {
    return stored;  // its error says which scale is missing
  }
  if (const std::optional<Fp8Scales> wanted = fp8_scales(names); wanted && wanted != has) {
    return fp8_layout(*wanted);
  }
  return names.contains("int4") ? int4_layout() : stored;
}

std::shared_ptr<const Layout> choose(const Names& names,
                                     const std::vector<LocalTensor>& canonical) {
  if (canonical.empty()) {
    throw UsageError("a parameter needs at least one canonical tensor");
  }
  switch (canonical.front().role) {
    case Role::projection:
      return quantised(names, canonical);
    case Role::latent_up:
      return names.contains("mla") ? mla_layout(as_stored(canonical)) : quantised(names, canonical);
    case Role::experts_gate_up:
    case Role::experts_down:
      if (names.contains("flashinfer")) {
        return flashinfer_layout();
      }
      return names.contains("transposed") ? transposed_layout(quantised(names, canonical))
                                          : quantised(names, canonical);
    case Role::other:
    case Role::scale:
      break;
  }
  return as_stored(canonical);
}

}  // namespace

LayoutRule layout_rule(std::string_view names) {
  Names chosen = split_names(names);
  check_names(chosen);
  return [chosen = std::move(chosen)](const std::vector<LocalTensor>& canonical) {
    return choose(chosen, canonical);
  };
}

}  // namespace weightcast
