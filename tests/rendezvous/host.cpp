// A process for the tests to stop or kill. It hosts a store, and prints the port. Its first
// argument says what it then does:
//   wait      nothing, until its input closes
//   return    trains one engine to version 2, and returns from main
//   exit      the same, but calls exit() with the Broadcaster and the World still there
// With a port as its second argument, it is an elastic trainer at that store instead:
//   idle      sends version 1, and stops itself
//   transfer  stops itself in the middle of version 2
// Once it is continued, it succeeds only if its update fails.
#include <ATen/ops/full.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "weightcast/broadcaster.hpp"
#include "weightcast/error.hpp"
#include "weightcast/store.hpp"

namespace {

namespace wc = weightcast;
using namespace std::chrono_literals;

wc::World join(const wc::Store& store, bool is_elastic) {
  return wc::join_trainer(
      store, wc::TrainerSeat(),
      {.elastic = is_elastic, .join_timeout = 20s, .secret = "the secret of the tests"});
}

int train_and_stop(const wc::Store& store, bool stops_in_transfer) {
  const std::vector<std::string> names = {"first", "second", "third"};
  wc::Version version = 1;
  wc::Stream stream{.open = {}, .manifest = std::vector<wc::TensorSpec>()};
  for (const std::string& name : names) {
    stream.manifest->push_back({name, wc::DType::float32, {1000}});
  }
  stream.open = [&]() -> wc::Stream::Reader {
    return [&, next = 0U]() mutable -> std::optional<wc::Stream::Item> {
      if (next == 2 && version == 2 && stops_in_transfer) {
        std::raise(SIGSTOP);
      }
      if (next == names.size()) {
        return std::nullopt;
      }
      return wc::Stream::Item(names[next++], at::full({1000}, static_cast<double>(version)));
    };
  };
  // With these options, only the stream's first item is read before engines pause.
  wc::Broadcaster trainer(join(store, true), wc::Trainer{.stream = stream},
                          {.share_rings = false, .max_open_bytes = 1});
  trainer.update(version);
  if (!stops_in_transfer) {
    std::raise(SIGSTOP);
  }
  try {
    trainer.update(++version);
  } catch (const wc::RankError&) {
    return EXIT_SUCCESS;
  }
  return EXIT_FAILURE;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string mode = argc > 1 ? argv[1] : "";
  if (argc > 2) {
    return train_and_stop(wc::connect_store("127.0.0.1", std::stoi(argv[2])), mode == "transfer");
  }
  const wc::HostedStore hosted = wc::host_store();
  std::cout << hosted.port << '\n' << std::flush;
  if (mode == "wait") {
    std::cin.get();
    return EXIT_SUCCESS;
  }

  const at::Tensor weight = at::full({1000}, 1.0);
  wc::Broadcaster trainer(join(hosted.store, false),
                          wc::Trainer{.shards = {wc::Shard::whole("weight", weight)}},
                          {.share_rings = false});
  trainer.update(1);
  weight.fill_(2.0);
  trainer.update(2);
  if (mode == "exit") {
    std::exit(EXIT_SUCCESS);
  }
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
