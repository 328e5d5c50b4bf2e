// The ranks meet, before any update. Each step ends alike on all of them: it returns or it throws.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/build_id.hpp"
#include "base/interrupt_check.hpp"
#include "commit/messages.hpp"
#include "control/channel.hpp"
#include "plan/manifest.hpp"
#include "runtime/meeting/directory.hpp"

namespace weightcast::runtime {

class Assembly {
 public:
  /// Only tests give another `build`.
  Assembly(std::unique_ptr<control::Channel> channel, int rank, int size, Seconds patience,
           InterruptCheck interrupts = InterruptCheck(), BuildId build = build_id());

  /// Runs `work` on every rank, and returns all their results. If it throws on any, one
  /// error is thrown on all.
  std::vector<Bytes> together(std::string_view doing, const std::function<Bytes()>& work);

  /// Exchanges the manifests that some ranks have, each distinct one once, in the order of their
  /// lowest ranks.
  [[nodiscard]] std::vector<Replicas> share(
      const std::function<std::optional<plan::Manifest>()>& describe);

 private:
  std::unique_ptr<control::Channel> channel_;
  int rank_;
  int size_;
  Seconds patience_;
  InterruptCheck interrupts_;
  BuildId build_;
};

}  // namespace weightcast::runtime
