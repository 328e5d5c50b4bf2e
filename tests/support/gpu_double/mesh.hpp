// How the double's ranks reach each other: Unix sockets, named after the unique id.
#pragma once

#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace weightcast::test::gpu_double {

struct Operation {
  enum class Kind : std::uint8_t { send, receive, broadcast };

  Kind kind;
  int peer;  ///< or the root
  std::span<std::byte> bytes;
  std::shared_ptr<void> loan;
};

/// A send of up to this many bytes fits into the buffers of a link that is connected.
inline constexpr std::size_t kBufferedBytes = 4096;

/// The three calls that return a result block until they are done, or `stop` is called.
class Mesh {
 public:
  Mesh(std::string name, int rank, int size);
  ~Mesh();

  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;

  /// Needs every rank.
  ncclResult_t connect();
  [[nodiscard]] bool is_first_contact(const std::vector<Operation>& group) const;
  /// Needs the other end of each link that the group is the first to use.
  ncclResult_t make_contact(const std::vector<Operation>& group);
  /// Advances all of the group at once. Only a small send completes before its receive is running.
  ncclResult_t run(const std::vector<Operation>& group);

  void stop() { stopped_ = true; }
  /// Ends every link, as the death of this process would. Only after `connect`.
  void drop();

 private:
  /// One way between two ranks. Broadcasts have links of their own.
  struct Link {
    int from;
    int to;
    bool collective;
    auto operator<=>(const Link&) const = default;
  };
  struct Request;
  struct Step;
  struct Lane;

  [[nodiscard]] std::vector<Link> links_of(const Operation& operation) const;
  void add_steps_of_pair(const Operation& operation, Request& own, Request& other,
                         Lane& lane) const;
  void add_steps_of_ring(const Operation& operation, Request& own, Request& other,
                         Lane& lane) const;
  bool dial(const Link& link);
  ncclResult_t answer(int listener);
  ncclResult_t advance(std::vector<Lane> lanes);

  std::string name_;
  int rank_;
  int size_;
  std::map<Link, int> sockets_;
  std::set<Link> contacted_;
  std::atomic<bool> stopped_ = false;
};

}  // namespace weightcast::test::gpu_double
