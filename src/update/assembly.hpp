// The ranks meet, before any update. Each step ends alike on all of them: it returns or it throws.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "control/channel.hpp"
#include "plan/roster.hpp"
#include "protocol/hello.hpp"
#include "protocol/messages.hpp"

namespace weightcast::update {

/// What a rank brings.
struct Introduction {
  protocol::Hello hello;  ///< without the digests
  std::optional<plan::Manifest> trainer;
  std::optional<plan::Manifest> rollout;
};

class Assembly {
 public:
  Assembly(std::unique_ptr<control::Channel> channel, int rank, int size, Seconds patience,
           std::uint32_t protocol_version = protocol::kVersion);

  /// Runs `work` on every rank, and returns all their results. If it throws on any, one
  /// error is thrown on all.
  std::vector<Bytes> together(std::string_view doing, const std::function<Bytes()>& work);

  /// Exchanges hellos.
  std::vector<protocol::Hello> meet(const std::function<Introduction()>& introduce);
  /// After `meet`, exchanges manifests: each distinct one once.
  [[nodiscard]] plan::Roster share_manifests(const protocol::Team& team);

 private:
  std::unique_ptr<control::Channel> channel_;
  int rank_;
  int size_;
  Seconds patience_;
  std::uint32_t protocol_version_;
  std::vector<protocol::Hello> hellos_;
  Bytes trainer_manifest_;
  Bytes rollout_manifest_;
};

}  // namespace weightcast::update
