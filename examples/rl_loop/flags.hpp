// The command line.
#pragma once

#include <getopt.h>

#include <array>
#include <charconv>
#include <string>

#include "weightcast/error.hpp"
#include "weightcast/layouts.hpp"

namespace rl {

inline constexpr const char* kUsage = R"(Usage: mpirun -np 4 rl_loop [--layout NAME,...] [--steps N]
  --layout  how the engine keeps its weights (fp8-block,transposed,mla); see docs/layouts.md
  --steps   optimizer steps, each followed by an update (30)
)";

struct Flags {
  std::string layout = "fp8-block,transposed,mla";
  int steps = 30;
  bool help = false;
};

inline int parse_steps(const std::string& text) {
  int steps = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, steps).ptr != end || steps < 1 || steps > 1'000'000) {
    throw weightcast::UsageError("--steps is '" + text + "', but must be from 1 to 1000000");
  }
  return steps;
}

/// Throws UsageError, so that every rank refuses a bad flag before any of them waits for another.
inline Flags parse_flags(int argc, char** argv) {
  constexpr std::array kOptions{option{"layout", required_argument, nullptr, 'l'},
                                option{"steps", required_argument, nullptr, 's'},
                                option{"help", no_argument, nullptr, 'h'}, option{}};
  Flags flags;
  while (optind < argc) {
    const std::string word = argv[optind];
    switch (getopt_long(argc, argv, "+:h", kOptions.data(), nullptr)) {
      case 'l':
        flags.layout = optarg;
        static_cast<void>(weightcast::layout_rule(flags.layout));
        break;
      case 's':
        flags.steps = parse_steps(optarg);
        break;
      case 'h':
        flags.help = true;
        break;
      case ':':
        throw weightcast::UsageError(word + " needs a value");
      default:
        throw weightcast::UsageError("there is no flag '" + word + "'");
    }
  }
  return flags;
}

}  // namespace rl
