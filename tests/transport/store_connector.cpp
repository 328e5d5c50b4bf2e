#include "transport/store_connector.hpp"

#include <cstdlib>
#include <map>

#include "support/store.hpp"
#include "transport/among.hpp"
#include "transport/stand_in_backend.hpp"
#include "transport/tcp.hpp"

namespace weightcast::test {

std::unique_ptr<transport::Connector> store_connector(const std::vector<int>& members) {
  if (const char* name = std::getenv("WEIGHTCAST_TEST_BACKEND")) {
    const std::map<std::string, BackendKind> kinds = {{"host", BackendKind::host},
                                                      {"coalescing", BackendKind::coalescing},
                                                      {"plain", BackendKind::plain}};
    return transport::connector_among(members, rank(), [&](int number, int count) {
      return transport::torch_connector(
          stand_in_group(kinds.at(name), shared_store(), number, count));
    });
  }
  // As in a World, one listener serves all connections.
  static const auto listener =
      std::make_shared<transport::TcpListener>("127.0.0.1", control::Secret("a secret"));
  static const std::vector<std::uint16_t> ports = [] {
    std::vector<std::uint16_t> all(size(), listener->address().port);
    MPI_Allgather(MPI_IN_PLACE, 1, MPI_UINT16_T, all.data(), 1, MPI_UINT16_T, MPI_COMM_WORLD);
    return all;
  }();
  std::map<int, control::Address> addresses;
  for (const int member : members) {
    addresses[member] = {"127.0.0.1", ports.at(member)};
  }
  return transport::tcp_connector(listener, addresses, rank());
}

}  // namespace weightcast::test
