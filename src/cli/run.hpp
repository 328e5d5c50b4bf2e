// The whole command, for its own `main` and for `python -m weightcast`.
#pragma once

namespace weightcast::cli {

/// Reports any failure itself, and gives the exit status. After losing a rank, it ends the process.
[[nodiscard]] int run(int argc, const char* const* argv);

}  // namespace weightcast::cli
