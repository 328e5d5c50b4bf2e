#include "cli/display.hpp"

#include <array>
#include <cstdio>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "base/printable.hpp"
#include "base/text.hpp"
#include "cli/values.hpp"

namespace weightcast::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr auto kWidths = std::to_array({7, 9, 9, 9, 9, 10, 9, 11, 15, 13, 9, 9});

std::string row_of(const std::array<std::string, kWidths.size()>& cells) {
  std::string row = text(std::left, std::setw(kWidths[0]), cells[0]);
  for (std::size_t i = 1; i < cells.size(); ++i) {
    row += text(' ', std::setw(kWidths[i] - 1), cells[i]);
  }
  return row;
}

}  // namespace

Display::Display(const Request& request, Transport transport)
    : request_(request), transport_(transport) {
  if (!request.json) {
    bar_.emplace();
    print(text("Trainer ", format_sizes(request.trainer), " to rollout ",
               format_sizes(request.rollout), ": ", name_of(request.options.mode), ", ",
               name_of(request.options.schedule), " over ", name_of(transport)));
    print(row_of({"version", "time", "pause", "prepare", "drain", "transfer", "resume", "most sent",
                  "most received", "received at", "slowest", "engines"}));
  }
}

Display::~Display() {
  bar_.reset();
  std::fputs(held_.c_str(), stdout);
  std::fflush(stdout);
}

void Display::progress(std::string_view verb, Version version, double done_of_it) const {
  if (bar_) {
    const double done = static_cast<double>(version - 1) + done_of_it;
    bar_->draw(done / static_cast<double>(request_.steps),
               text(verb, " version ", version, " of ", request_.steps));
  }
}

void Display::add(const Report& report) { request_.json ? add_object(report) : add_row(report); }

void Display::add_object(const Report& report) const {
  Json dropped = Json::array();
  for (const DroppedEngine& gone : report.dropped) {
    dropped.push_back(
        {{"engine", gone.engine.value()}, {"ranks", gone.ranks}, {"reason", gone.reason}});
  }
  Json line{
      {"version", report.version},
      {"seconds", report.seconds},
      {"pause_seconds", report.pause_seconds},
      {"bytes_received_max", report.bytes_received_max},
      {"bytes_sent_max", report.bytes_sent_max},
      {"buckets", report.buckets},
      {"delta_buckets", report.delta_buckets},
      {"mode", name_of(request_.options.mode)},
      {"schedule", name_of(request_.options.schedule)},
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
  if (request_.check) {
    line["checked"] = true;
  }
  print_json(line);
}

void Display::add_row(const Report& report) {
  const PhaseTimes& phases = report.phases;
  const std::string deltas = request_.options.delta
                                 ? text("  ", report.delta_buckets, '/', report.buckets, " deltas")
                                 : "";
  print(text(row_of({text(report.version), format_seconds(report.seconds),
                     format_seconds(report.pause_seconds), format_seconds(phases.prepare),
                     format_seconds(phases.drain), format_seconds(phases.transfer),
                     format_seconds(phases.resume), format_bytes(report.bytes_sent_max),
                     format_bytes(report.bytes_received_max),
                     format_rate(static_cast<double>(report.bytes_received_max) / report.seconds),
                     text("rank ", report.slowest_rank), text(report.engines)}),
             deltas, request_.check ? "  checked" : "",
             report.changed ? "" : "  (changed nothing)"));
  for (const DroppedEngine& dropped : report.dropped) {
    print("  " + describe(dropped));
  }
  if (!report.diverged.empty()) {
    print("  the trainer's replicas differ in " + printable(abridged(report.diverged)));
  }
}

/// Lines reach the terminal through the launcher, and would race with the bar.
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
