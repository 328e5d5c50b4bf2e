// The secret that the members of a job share. All cryptography is libsodium's.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "base/bytes.hpp"

namespace weightcast::control {

/// A message authentication code, or a nonce of the same length.
using Tag = std::array<std::byte, 32>;

[[nodiscard]] Tag random_tag();
/// Never zero.
[[nodiscard]] std::uint64_t random_id();

class Secret {
 public:
  /// Takes `given`, or else WEIGHTCAST_SECRET, or else the file in the user's home, which it makes
  /// on first use. Throws UsageError if it finds no secret that is safe to use.
  explicit Secret(const std::string& given);

  /// Where the secret came from, for messages: "WEIGHTCAST_SECRET", say.
  [[nodiscard]] const std::string& origin() const { return origin_; }

  /// `purpose` keeps a tag that was made for one use from being accepted for another.
  [[nodiscard]] Tag sign(const std::string& purpose, std::span<const std::byte> message) const;
  [[nodiscard]] bool verify(const std::string& purpose, std::span<const std::byte> message,
                            std::span<const std::byte> tag) const;

  /// Equal arguments give equal results, so that a store can compare encrypted values.
  [[nodiscard]] Bytes encrypt(const std::string& purpose, std::span<const std::byte> plain) const;
  /// Throws a Failure unless a holder of this secret encrypted the bytes for that purpose.
  [[nodiscard]] Bytes decrypt(const std::string& purpose, std::span<const std::byte> sealed) const;

 private:
  Tag key_{};
  std::string origin_;
};

}  // namespace weightcast::control
