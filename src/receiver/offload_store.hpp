// Saves the weights that must survive an engine's sleep.
#pragma once

#include <cstdio>
#include <memory>
#include <optional>

#include "device/device.hpp"
#include "receiver/host_pages.hpp"

namespace weightcast::receiver {

/// The contents of tensors whose memory is about to be released. A device's tensors are saved in
/// host memory, and host tensors in an unlinked file under `TMPDIR`.
class OffloadStore {
 public:
  /// Of host tensors, only what lies in `pages` is kept.
  OffloadStore(const Tensors& tensors, const Ranges& pages, device::Device& device,
               std::optional<int> gpu, const device::Await& await);

  void put_back(const device::Await& await);

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void write_file();
  /// Binds the GPU tensors where they are now, and gives their size when packed.
  std::int64_t bind(device::CopyTable& table) const;

  Ranges host_bytes_;
  std::unique_ptr<std::FILE, Close> file_;
  Tensors foreign_tensors_;
  Tensors foreign_contents_;  // on the host
  Tensors gpu_tensors_;
  std::optional<int> gpu_;
  device::Device& device_;
  std::unique_ptr<device::Slot> slot_;
};

}  // namespace weightcast::receiver
