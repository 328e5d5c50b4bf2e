// What this process would bring to a job, so that ranks can be compared before one starts.
#pragma once

#include <string>
#include <vector>

namespace weightcast {

struct Setup {
  struct Gpu {
    std::string uuid;  ///< tells it from every other in the cluster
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

/// Puts nothing on any GPU.
[[nodiscard]] Setup describe_setup();

}  // namespace weightcast
