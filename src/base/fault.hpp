// An error in the form in which the rank that met it sends it to the others.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

#include "base/codec.hpp"

namespace weightcast {

struct Fault {
  /// There is a kind for each error that `throw_fault` throws, and `stalled` for a rank that
  /// answers but makes no progress. Different builds exchange `plan`, so its number must not
  /// change.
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
  int rank = 0;  ///< the rank to blame
  std::string message;
  bool is_echo = false;  ///< a peer closed its end, so the cause is probably on another rank

  /// Whether the rank has stopped relaying, so that waiting for the others would be in vain.
  [[nodiscard]] bool stalls_others() const { return kind >= Kind::memory; }
};

constexpr Fault::Kind last_enumerator(Fault::Kind /*unused*/) { return Fault::Kind::dropped; }
auto fields(Is<Fault> auto& it) { return std::tie(it.kind, it.rank, it.message, it.is_echo); }

/// Describes the exception that is being handled, which `rank` met while `doing` something.
[[nodiscard]] Fault current_fault(int rank, std::string_view doing);

[[noreturn]] void throw_fault(const Fault& fault);

}  // namespace weightcast
