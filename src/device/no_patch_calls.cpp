// Without CUDA no GPU can be opened, so nothing reaches these.
#include "base/failure.hpp"
#include "device/patch_calls.hpp"

namespace weightcast::device {
namespace {

[[noreturn]] void refuse_patching() {
  throw Failure("cannot patch on a GPU: weightcast was built without CUDA");
}

}  // namespace

void enqueue_copy(int /*gpu*/, std::byte* /*to*/, std::span<const std::byte> /*from*/) {
  refuse_patching();
}

void enqueue_patching(int /*gpu*/, const kernels::EncodeLaunch& /*encode*/,
                      const kernels::JoinLaunch& /*join*/) {
  refuse_patching();
}

void enqueue_patching(int /*gpu*/, const kernels::ApplyLaunch& /*apply*/) { refuse_patching(); }

}  // namespace weightcast::device
