// Makes UCX claim RDMA and CUDA support on the test double. This definition is in the program, and
// so wins over the library's, as the double's do.
#include "transport/ucx.hpp"

weightcast::Setup::Ucx weightcast::transport::describe_ucx() {
  return {.version = "1.22, a stand-in", .has_rdma = true, .has_cuda = true, .has_cuda_ipc = true};
}
