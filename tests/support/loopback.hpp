// NCCL's settings for a job whose ranks are all on this machine. Call these before NCCL's first
// use.
#pragma once

#include <cstdlib>

#include "base/text.hpp"

namespace weightcast::test {

inline void keep_nccl_on_loopback() {
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
}

/// NCCL refuses two ranks on one GPU unless it takes them for two hosts. It then joins them by TCP,
/// and must not look for an NVLink between those hosts.
inline void let_nccl_share_a_gpu(int rank) {
  setenv("NCCL_HOSTID", text("rank", rank).c_str(), 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_MNNVL_ENABLE", "0", 1);
}

}  // namespace weightcast::test
