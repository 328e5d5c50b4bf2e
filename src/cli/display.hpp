#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cli/flags.hpp"
#include "cli/output.hpp"
#include "weightcast/broadcaster.hpp"

namespace weightcast::cli {

/// What rank 0 of `sync` shows: a JSON line for each version, or a row of a table.
class Display {
 public:
  Display(const Flags& flags, Transport transport);
  Display(const Display&) = delete;
  Display& operator=(const Display&) = delete;
  /// Shows the versions that arrived, even if a later one failed.
  ~Display();

  /// `fraction` is how much of that version is done.
  void progress(std::string_view verb, Version version, double fraction) const;
  /// With `--check`, a version is added only once it has passed.
  void add(const Report& report);

 private:
  void add_object(const Report& report) const;
  void add_row(const Report& report);
  void print(const std::string& line);

  const Flags& flags_;
  Transport transport_;
  std::optional<ProgressBar> bar_;
  std::string held_;
};

/// "dropped engine 1 (ranks 4-5): ...".
[[nodiscard]] std::string describe(const DroppedEngine& dropped);

}  // namespace weightcast::cli
