#include "receiver/offload_store.hpp"

#include <ATen/ops/view_as_real.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>

#include "base/limits.hpp"
#include "base/text.hpp"
#include "binding/binding.hpp"
#include "layout/views.hpp"
#include "receiver/shadow_buffers.hpp"
#include "weightcast/error.hpp"

namespace weightcast::receiver {
namespace {

std::string temporary_folder() {
  const char* named = std::getenv("TMPDIR");
  return named != nullptr && *named != '\0' ? named : "/tmp";
}

void check_file(bool succeeded, const char* doing) {
  if (!succeeded) {
    const std::error_code reason(errno, std::generic_category());
    throw UsageError(text("cannot ", doing, " the sleeping weights in ", temporary_folder(), ": ",
                          reason.message(), "; set TMPDIR to a folder with room for them"));
  }
}

}  // namespace

OffloadStore::OffloadStore(const Tensors& tensors, const Ranges& pages, device::Device& device,
                           std::optional<int> gpu, const device::Await& await)
    : host_bytes_(bytes_within(pages, tensors)), gpu_(gpu), device_(device) {
  if (!host_bytes_.empty()) {
    write_file();
  }
  for (const at::Tensor& tensor : tensors) {
    if (is_foreign(tensor)) {
      foreign_tensors_.push_back(tensor);
      foreign_contents_.push_back(tensor.detach().cpu());
    } else if (!tensor.is_cpu() && tensor.numel() > 0) {
      // Rotary tables may be complex, which no update carries.
      gpu_tensors_.push_back(tensor.is_complex() ? at::view_as_real(tensor) : tensor);
    }
  }
  if (!gpu_tensors_.empty()) {
    device::CopyTable table;
    slot_ = device_.make_slot(static_cast<std::size_t>(bind(table)), device::Memory::host);
    slot_->pack(table);
    await(*device_.record());
  }
}

void OffloadStore::put_back(const device::Await& await) {
  if (file_) {
    check_file(std::fseek(file_.get(), 0, SEEK_SET) == 0, "read");
    for (const std::span<std::byte> bytes : host_bytes_) {
      check_file(std::fread(bytes.data(), bytes.size(), 1, file_.get()) == 1, "read");
    }
  }
  if (slot_) {
    device::CopyTable table;
    bind(table);
    slot_->unpack(table, await);
  }
  copy_each(foreign_tensors_, foreign_contents_);
  await(*device_.record());
}

void OffloadStore::write_file() {
  std::string name = temporary_folder() + "/weightcast-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  check_file(descriptor >= 0, "keep");
  unlink(name.c_str());
  file_.reset(fdopen(descriptor, "w+b"));
  check_file(file_ != nullptr, "keep");
  for (const std::span<std::byte> bytes : host_bytes_) {
    check_file(std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1, "keep");
  }
  check_file(std::fflush(file_.get()) == 0, "keep");
}

std::int64_t OffloadStore::bind(device::CopyTable& table) const {
  std::int64_t bytes = 0;
  for (const at::Tensor& tensor : gpu_tensors_) {
    table.gpu.push_back(Binding(spec_of("a weight", tensor), tensor, gpu_).whole(bytes).copy);
    const std::int64_t end = end_of(table.gpu.back());
    bytes = (end + kRunAlignment - 1) / kRunAlignment * kRunAlignment;
  }
  return bytes;
}

}  // namespace weightcast::receiver
