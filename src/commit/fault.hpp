// An error on its way from the rank that met it to all the others.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/codec.hpp"

namespace weightcast::commit {

struct Fault {
  /// One for each error that `raise` can throw, and `stalled` for a lost rank that still answers.
  enum class Kind : std::uint8_t {
    usage,
    plan,
    asleep,
    hook,
    engine,
    mismatch,
    weights,
    checksum,
    memory,
    internal,
    transport,
    stalled,
    lost,
    in_doubt,
    dropped
  };

  Kind kind = Kind::usage;
  int rank = 0;  ///< to blame
  std::string message;
  bool is_echo = false;  ///< a peer closed its end, so the cause is probably on another rank

  /// Whether the rank has stopped relaying, so that waiting for the others would be in vain.
  [[nodiscard]] bool stalls_others() const { return kind >= Kind::memory; }
};

/// A fault, and the ranks without which it would not have happened, if any are known.
struct Diagnosis {
  Fault fault;
  std::vector<int> culprits = {};
};

constexpr Fault::Kind last_enumerator(Fault::Kind /*unused*/) { return Fault::Kind::dropped; }
auto fields(Is<Fault> auto& it) { return std::tie(it.kind, it.rank, it.message, it.is_echo); }

/// The exception being handled, which `rank` met while `doing` something.
[[nodiscard]] Fault current_fault(int rank, std::string_view doing);

[[noreturn]] void raise(const Fault& fault);

}  // namespace weightcast::commit
