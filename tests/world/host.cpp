// Hosts a store in a process of its own, and prints the port. Its argument says what it then does:
//   wait     nothing, until its input closes
//   return   trains one engine to version 2, and returns from main
//   exit     the same, but calls exit() with the Broadcaster and the World still there
#include <ATen/ops/full.h>

#include <cstdlib>
#include <iostream>

#include "weightcast/broadcaster.hpp"
#include "weightcast/store.hpp"

namespace wc = weightcast;

int main(int argc, char** argv) try {
  const std::string mode = argc > 1 ? argv[1] : "";
  const wc::HostedStore hosted = wc::host_store();
  std::cout << hosted.port << '\n' << std::flush;
  if (mode == "wait") {
    std::cin.get();
    return EXIT_SUCCESS;
  }

  const at::Tensor weight = at::full({1000}, 1.0);
  wc::Broadcaster trainer(
      wc::join_trainer(hosted.store, wc::TrainerSeat(), {.join_timeout = std::chrono::seconds(20)}),
      wc::Trainer{.shards = {wc::Shard::whole("weight", weight)}}, {.share_rings = false});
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
