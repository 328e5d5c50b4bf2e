// LibTorch exports ProcessGroupGloo, but ships none of the Gloo headers that its header includes.
// The build puts empty files in their place, and this declares what that header mentions of them.
// None of it is ever made or called here, and ProcessGroupGloo holds Gloo's types only by pointer,
// so its layout is the real one.
#include <chrono>
#include <string>
#include <vector>

// NOLINTBEGIN(misc-use-internal-linkage, readability-identifier-naming)
namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};
namespace transport {
class Device;
class UnboundBuffer {};
}  // namespace transport
namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& value) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous
}  // namespace gloo
// NOLINTEND(misc-use-internal-linkage, readability-identifier-naming)

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "transport/torch.hpp"

namespace weightcast::transport {

BackendFactory gloo_factory(std::string address) {
  using Gloo = c10d::ProcessGroupGloo;
  return [address = std::move(address)](const Store& store, int rank, int size, Seconds timeout) {
    auto options = Gloo::Options::create(std::chrono::ceil<std::chrono::milliseconds>(timeout));
    options->devices = {Gloo::createDeviceForHostname(address)};
    options->threads = 1;  // they serve only collectives
    return c10::intrusive_ptr<c10d::Backend>(
        c10::make_intrusive<Gloo>(store, rank, size, std::move(options)));
  };
}

}  // namespace weightcast::transport
