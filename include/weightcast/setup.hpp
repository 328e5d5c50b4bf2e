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

  struct Ucx {
    std::string version = {};               ///< empty unless UCX has loaded and started
    std::string obstacle = {};              ///< why it could not
    std::vector<std::string> devices = {};  ///< those that it may use, such as `rc_mlx5/mlx5_0:1`
    bool has_rdma = false;
    bool has_cuda = false;  ///< it takes buffers in GPU memory
    bool has_cuda_ipc = false;
  };

  std::string weightcast;  ///< the version of the library that is loaded
  std::string torch;       ///< the version that it was built against
  bool torch_has_cuda = false;

  // These three are empty in a build without CUDA, and the last two without a driver.
  std::string nccl = {};    ///< the version that is loaded
  std::string driver = {};  ///< the newest CUDA that it supports
  std::vector<Gpu> gpus = {};

  Ucx ucx = {};
};

/// Keeps no memory on any GPU. It loads UCX, if that is installed.
[[nodiscard]] Setup describe_setup();

}  // namespace weightcast
