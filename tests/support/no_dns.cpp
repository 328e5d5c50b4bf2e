// Each client of a TCPStore asks for the name of the server's address, only to put it in torch's
// logs. Even for a loopback address that query goes to the name server, and a lost one costs 5 s.
// In a test program, this takes the place of the C library's function, and keeps to numbers.
#include <dlfcn.h>
#include <netdb.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
int getnameinfo(const sockaddr* address, socklen_t length, char* host, socklen_t host_length,
                char* service, socklen_t service_length, int flags) {
  static const auto real =
      reinterpret_cast<decltype(&getnameinfo)>(dlsym(RTLD_NEXT, "getnameinfo"));
  return real(address, length, host, host_length, service, service_length, flags | NI_NUMERICHOST);
}
