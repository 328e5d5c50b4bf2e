// The MPI collectives that the model itself needs. None of them carries weights to the engine.
#pragma once

#include <ATen/core/Tensor.h>
#include <mpi.h>

#include <chrono>
#include <thread>
#include <vector>

namespace rl {

/// Some ranks, which call each of these together. The communicator stays the caller's.
class Group {
 public:
  explicit Group(MPI_Comm comm = MPI_COMM_SELF) : comm_(comm) {
    MPI_Comm_rank(comm, &rank_);
    MPI_Comm_size(comm, &size_);
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// This rank's share of the rows, as a view.
  [[nodiscard]] at::Tensor share(const at::Tensor& whole) const {
    return whole.chunk(size_)[rank_];
  }

  /// Every rank's rows, in order. This and `sum` take FP32, and a lone rank keeps its gradients.
  [[nodiscard]] at::Tensor gather(const at::Tensor& rows) const {
    if (size_ == 1) {
      return rows;
    }
    std::vector<std::int64_t> shape = rows.sizes().vec();
    shape[0] *= size_;
    at::Tensor whole = rows.new_empty(shape);
    share(whole).copy_(rows);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, whole.data_ptr(), count(rows), MPI_FLOAT, comm_);
    return whole;
  }

  [[nodiscard]] at::Tensor sum(const at::Tensor& term) const {
    if (size_ == 1) {
      return term;
    }
    at::Tensor total = term.clone(at::MemoryFormat::Contiguous);
    MPI_Allreduce(MPI_IN_PLACE, total.data_ptr(), count(total), MPI_FLOAT, MPI_SUM, comm_);
    return total;
  }

  /// Fills a contiguous tensor with `root`'s. The wait may be long, so it leaves the core free.
  void broadcast(const at::Tensor& tensor, int root) const {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibcast(tensor.data_ptr(), static_cast<int>(tensor.nbytes()), MPI_BYTE, root, comm_,
               &request);
    int done = 0;
    while (MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
  }

 private:
  static int count(const at::Tensor& tensor) { return static_cast<int>(tensor.numel()); }

  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace rl
