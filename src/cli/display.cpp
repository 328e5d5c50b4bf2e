#include "cli/display.hpp"

#include <array>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/option_names.hpp"
#include "base/printable.hpp"
#include "base/text.hpp"
#include "cli/table.hpp"
#include "cli/values.hpp"

namespace weightcast::cli {
namespace {

using Json = nlohmann::ordered_json;

/// Rows are printed as they come, so the widths are fixed.
constexpr auto kWidths = std::to_array({7, 7, 7, 7, 7, 8, 7, 9, 13, 11, 7, 7});

}  // namespace

Display::Display(const Flags& flags, Transport transport) : flags_(flags), transport_(transport) {
  if (!flags.json) {
    bar_.emplace();
    print(text("Trainer ", format_sizes(flags.trainer), " to rollout ", format_sizes(flags.rollout),
               ": ", name_of(flags.options.mode), ", ", name_of(flags.options.schedule), " over ",
               name_of(transport)));
    print(format_row({"version", "time", "pause", "prepare", "drain", "transfer", "resume",
                      "most sent", "most received", "received at", "slowest", "engines"},
                     kWidths));
  }
}

Display::~Display() {
  bar_.reset();
  std::fputs(held_.c_str(), stdout);
  std::fflush(stdout);
}

void Display::progress(std::string_view verb, Version version, double fraction) const {
  if (bar_) {
    const double done = static_cast<double>(version - 1) + fraction;
    bar_->draw(done / static_cast<double>(flags_.steps),
               text(verb, " version ", version, " of ", flags_.steps));
  }
}

void Display::add(const Report& report) { flags_.json ? add_object(report) : add_row(report); }

void Display::add_object(const Report& report) const {
  Json dropped = Json::array();
  for (const DroppedEngine& gone : report.dropped) {
    dropped.push_back(
        {{"engine", gone.engine.value()}, {"ranks", gone.ranks}, {"reason", gone.reason}});
  }
  Json dense = Json::object();
  for (const auto& [cause, bytes] : report.dense_bytes) {
    dense[text(cause)] = bytes;
  }
  Json line{
      {"version", report.version},
      {"seconds", report.seconds},
      {"pause_seconds", report.pause_seconds},
      {"bytes_received_max", report.bytes_received_max},
      {"bytes_sent_max", report.bytes_sent_max},
      {"buckets", report.buckets},
      {"delta_buckets", report.delta_buckets},
      {"dense_bytes", dense},
      {"mode", name_of(flags_.options.mode)},
      {"schedule", name_of(flags_.options.schedule)},
      {"transport", name_of(transport_)},
      {"changed", report.changed},
      {"phases",
       {{"prepare", report.phases.prepare},
        {"drain", report.phases.drain},
        {"transfer", report.phases.transfer},
        {"resume", report.phases.resume}}},
      {"slowest_rank", report.slowest_rank},
      {"slowest_seconds", report.slowest_seconds},
      {"engines", report.engines},
      {"dropped", dropped},
      {"diverged", report.diverged},
  };
  if (flags_.check) {
    line["checked"] = true;
  }
  print_json(line);
}

void Display::add_row(const Report& report) {
  const PhaseTimes& phases = report.phases;
  std::string deltas =
      flags_.options.delta ? text("  ", report.delta_buckets, '/', report.buckets, " deltas") : "";
  for (const auto& [cause, bytes] : report.dense_bytes) {
    deltas += text(", ", format_bytes(bytes), " dense (", cause, ")");
  }
  print(
      text(format_row({text(report.version), format_seconds(report.seconds),
                       format_seconds(report.pause_seconds), format_seconds(phases.prepare),
                       format_seconds(phases.drain), format_seconds(phases.transfer),
                       format_seconds(phases.resume), format_bytes(report.bytes_sent_max),
                       format_bytes(report.bytes_received_max),
                       format_rate(static_cast<double>(report.bytes_received_max) / report.seconds),
                       text("rank ", report.slowest_rank), text(report.engines)},
                      kWidths),
           deltas, flags_.check ? "  checked" : "", report.changed ? "" : "  (changed nothing)"));
  for (const DroppedEngine& dropped : report.dropped) {
    print("  " + describe(dropped));
  }
  if (!report.diverged.empty()) {
    print("  the trainer's replicas differ in " + printable(abridged(report.diverged)));
  }
}

/// While the bar is shown, lines are held back. They reach the terminal through the launcher, and
/// would be mixed up with the bar.
void Display::print(const std::string& line) {
  if (bar_->visible()) {
    held_ += line + '\n';
  } else {
    print_line(line);
  }
}

std::string describe(const DroppedEngine& dropped) {
  return text("dropped engine ", dropped.engine.value(), " (",
              format_numbers("rank", dropped.ranks), "): ", dropped.reason);
}

}  // namespace weightcast::cli
