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
#include "layout/formats.hpp"
#include "layout/fp8.hpp"
#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast {
namespace {

using Names = std::set<std::string, std::less<>>;

constexpr auto kNames = std::to_array<std::string_view>(
    {"plain", "transposed", "flashinfer", "fp8-block", "fp8-channel", "fp8-tensor", "ue8m0", "int8",
     "int4", "mxfp8", "mxfp4", "nvfp4", "modelopt", "torchao", "mla"});

/// Returns the quantisation that `name` means by itself, or nothing if it does not name a
/// quantiser.
std::optional<Quantisation> quantisation_named(std::string_view name) {
  const auto all = std::to_array<Quantisation>({
      layouts::quantisation_of(Fp8Scales::block),
      layouts::quantisation_of(Fp8Scales::channel),
      layouts::quantisation_of(Fp8Scales::tensor),
      {Quantisation::Format::int8, plan::kChannel},
      layouts::kSlimeInt4,
      {Quantisation::Format::mxfp8, plan::kMxGroup},
      {Quantisation::Format::mxfp4, plan::kMxGroup},
      {Quantisation::Format::nvfp4, plan::kNvfp4Group},
  });
  for (const Quantisation& quantisation : all) {
    if (text(quantisation) == name) {
      return quantisation;
    }
  }
  return std::nullopt;
}

bool quantises(std::string_view name) { return quantisation_named(name).has_value(); }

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
  if (name == "modelopt" && other == "torchao") {
    return "a quantiser follows one library";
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

/// The quantisation that checked names ask for, if any.
std::optional<Quantisation> quantisation_in(const Names& names) {
  const auto found = std::ranges::find_if(names, quantises);
  std::optional<Quantisation> wanted =
      found == names.end() ? std::nullopt : quantisation_named(*found);
  if (names.contains("ue8m0")) {
    wanted = layouts::quantisation_of(Fp8Scales::block_ue8m0);
  }
  const bool is_modelopt = names.contains("modelopt");
  if (is_modelopt || names.contains("torchao")) {
    if (!wanted) {
      throw UsageError(
          "the layouts modelopt and torchao only say how a quantiser rounds; name one too, as in "
          "nvfp4,modelopt");
    }
    wanted->convention =
        is_modelopt ? Quantisation::Convention::modelopt : Quantisation::Convention::torchao;
    wanted->check();
  }
  return wanted;
}

/// The layout that changes nothing. It refuses FP8 without a scale, and a scale without FP8.
std::shared_ptr<const Layout> as_stored(const std::vector<LocalTensor>& canonical) {
  const DType dtype = canonical.front().spec.dtype;
  const bool quantised = dtype == DType::float8_e4m3fn || dtype == DType::float8_e5m2 ||
                         (canonical.size() > 1 && canonical[1].role == Role::scale);
  return quantised ? stored_fp8_layout() : plain_layout();
}

/// The named quantiser, unless the weight is already what that would make it.
std::shared_ptr<const Layout> quantised(const std::optional<Quantisation>& wanted,
                                        const std::vector<LocalTensor>& canonical) {
  std::shared_ptr<const Layout> stored = as_stored(canonical);
  const std::optional<Fp8Scales> has = layouts::stored_scales(canonical);
  if (stored != plain_layout() && !has) {
    return stored;  // its error says which scale is missing
  }
  const bool is_already = has && wanted == layouts::quantisation_of(*has);
  return wanted && !is_already ? quantised_layout(*wanted) : stored;
}

std::shared_ptr<const Layout> choose(const Names& names, const std::optional<Quantisation>& wanted,
                                     const std::vector<LocalTensor>& canonical) {
  if (canonical.empty()) {
    throw UsageError("a parameter needs at least one canonical tensor");
  }
  switch (canonical.front().role) {
    case Role::projection:
      return quantised(wanted, canonical);
    case Role::latent_up:
      return names.contains("mla") ? mla_layout(as_stored(canonical))
                                   : quantised(wanted, canonical);
    case Role::experts_gate_up:
    case Role::experts_down:
      if (names.contains("flashinfer")) {
        return flashinfer_layout();
      }
      return names.contains("transposed") ? transposed_layout(quantised(wanted, canonical))
                                          : quantised(wanted, canonical);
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
  const std::optional<Quantisation> wanted = quantisation_in(chosen);
  return [chosen = std::move(chosen), wanted](const std::vector<LocalTensor>& canonical) {
    return choose(chosen, wanted, canonical);
  };
}

}  // namespace weightcast
