// Describes this process's software and GPUs, so that ranks can be compared before a job starts.
#pragma once

#include <string>
#include <vector>

namespace weightcast {

struct Setup {
  struct Gpu {
    std::string uuid;  ///< unique in the cluster
    std::string model;
  };

  std::string weightcast;  ///< the version of the library that is loaded
  std::string torch;       ///< the version that it was built against
  bool torch_has_cuda = false;

  // These three are empty in a build without CUDA, and the last two without a driver.
  std::string nccl = {};    ///< the version that is loaded
  std::string driver = {};  ///< the newest CUDA that it supports
  std::vector<Gpu> gpus = {};
};

/// Allocates nothing on any GPU.
[[nodiscard]] Setup describe_setup();

}  // namespace weightcast
