#include "transport/nccl.hpp"

#include <nccl.h>
#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <optional>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/cuda_call.hpp"
#include "transport/nccl_communicator.hpp"
#include "transport/nccl_connection.hpp"

namespace weightcast::transport {
namespace {

/// The process that makes the unique id must live until all ranks have connected.
class NcclConnector final : public Connector {
 public:
  explicit NcclConnector(const NcclRank& self) : self_(self) {}

  [[nodiscard]] device::Memory memory() const override { return device::Memory::gpu; }
  std::unique_ptr<Fence> make_fence() override { return nccl_fence(self_.gpu); }

  Bytes make_unique_id() override {
    const device::OnGpu on(self_.gpu);
    ncclUniqueId id{};
    check_nccl(ncclGetUniqueId(&id), "making an id");
    const auto bytes = std::as_bytes(std::span(&id, 1));
    return {bytes.begin(), bytes.end()};
  }

  std::unique_ptr<Connection> connect(const Bytes& unique_id) override {
    ncclUniqueId id{};
    if (unique_id.size() != sizeof id) {
      throw Failure("the unique id is not from the NCCL transport");
    }
    std::memcpy(&id, unique_id.data(), sizeof id);
    return nccl_connection(self_, id);
  }

 private:
  NcclRank self_;
};

/// NCCL takes the home folder from the user's account, and not from HOME.
std::string users_nccl_conf() {
  if (const char* named = std::getenv("NCCL_CONF_FILE"); named != nullptr && *named != '\0') {
    return named;
  }
  passwd account{};
  passwd* found = nullptr;
  std::array<char, 16384> strings{};
  getpwuid_r(getuid(), &account, strings.data(), strings.size(), &found);
  return found == nullptr ? "" : text(account.pw_dir, "/.nccl.conf");
}

/// The number that NCCL will read for a variable: the environment's, or else the first in its two
/// configuration files. NCCL has no API to query it.
std::optional<std::int64_t> nccl_setting(const std::string& name) {
  const auto parse = [](const char* value) -> std::optional<std::int64_t> {
    return *value == '\0' ? std::nullopt : std::optional(std::strtoll(value, nullptr, 0));
  };
  if (const char* value = std::getenv(name.c_str())) {
    return parse(value);
  }
  for (const std::string& path : {users_nccl_conf(), std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(name + '=')) {
        return parse(&line[name.size() + 1]);
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::string nccl_version() {
  int version = 0;
  check_nccl(ncclGetVersion(&version), "querying its version");
  return text(version / 10000, '.', version / 100 % 100, '.', version % 100);
}

NcclSetup describe_nccl() {
  // If the variable is unset, cuMem is on wherever the driver allows.
  const bool cumem_is_off = nccl_setting("NCCL_CUMEM_ENABLE") == 0;
  return {.everywhere = {"NCCL " + nccl_version()},
          .on_one_host = {cumem_is_off ? "NCCL_CUMEM_ENABLE=0" : "NCCL_CUMEM_ENABLE on or unset"},
          // A level of LOC or 0 turns NVLink off, so assume that any level does.
          .may_use_nvlink =
              nccl_setting("NCCL_P2P_DISABLE").value_or(0) == 0 && !nccl_setting("NCCL_P2P_LEVEL")};
}

std::unique_ptr<Connector> nccl_connector(int gpu, int rank, int size, int channels) {
  // The variable overrides a communicator's own setting.
  if (const std::int64_t blocking = nccl_setting("NCCL_COMM_BLOCKING").value_or(0); blocking != 0) {
    throw UsageError(text("NCCL_COMM_BLOCKING=", blocking,
                          " would let a lost rank hang the others; unset it, in nccl.conf too, or "
                          "use the MPI transport"));
  }
  return std::make_unique<NcclConnector>(NcclRank{gpu, rank, size, channels});
}

}  // namespace weightcast::transport
