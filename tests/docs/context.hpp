// What the manual's C++ samples take for granted. They are compiled, and never linked.
#pragma once

#include "weightcast/broadcaster.hpp"
#include "weightcast/mpi.hpp"
#include "weightcast/store.hpp"

namespace weightcast::test {

struct Context {
  int argc;
  char** argv;
  int level;

  World world;
  Store store;
  std::string own_address;
  int rank;
  int replica;

  at::Tensor fc1;
  std::int64_t hidden;
  std::int64_t t;
  std::vector<Parameter> parameters;

  Broadcaster trainer;
  Broadcaster rollout;
  Version step;
  bool running;

  void compute_gradients();
  void step_optimizer();
  void decode_one_token(Version version);
};

}  // namespace weightcast::test
