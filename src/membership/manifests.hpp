// Manifests as they travel, and the roster that a view's manifests make.
#pragma once

#include "membership/view.hpp"
#include "plan/roster.hpp"

namespace weightcast::membership {

/// The entries of a model differ from one to the next in a regular way: by a digit in the name, or
/// by a step in the offset. So each is stored as its bytewise difference from the last entry of the
/// same length, and those differences, which repeat, are compressed.
[[nodiscard]] Bytes pack_manifest(const plan::Manifest& manifest);
/// Throws a Failure if the bytes are malformed.
[[nodiscard]] plan::Manifest unpack_manifest(const Bytes& packed);

/// Throws PlanError if the manifests contradict one another. It unpacks one manifest at a time.
[[nodiscard]] plan::Roster make_roster(const View& view, const Options& options);

}  // namespace weightcast::membership
