#include "runtime/reports/trace.hpp"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <system_error>
#include <vector>

#include "base/log.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::runtime {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kOpening = R"({"displayTimeUnit":"ms","traceEvents":[)";
constexpr std::string_view kClosing = "\n]}\n";

// Perfetto reserves process 0 for the kernel.
constexpr int kJobProcess = 1;
int process_of(int rank) { return kJobProcess + 1 + rank; }

/// Whole microseconds, so that rounding cannot push a span out of the one around it.
struct Interval {
  std::int64_t begin;
  std::int64_t end;
};

std::int64_t microseconds(double seconds) { return std::llround(seconds * 1e6); }

std::string line_of(const Json& event) {
  return "\n" + event.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string name_event(int process, const std::string& name) {
  return line_of({{"ph", "M"},
                  {"name", "process_name"},
                  {"pid", process},
                  {"tid", process},
                  {"args", {{"name", name}}}});
}

std::string span_event(int process, const std::string& name, Interval time, const Json& arguments) {
  return line_of({{"ph", "X"},
                  {"name", name},
                  {"pid", process},
                  {"tid", process},
                  {"ts", time.begin},
                  {"dur", time.end - time.begin},
                  {"args", arguments}});
}

std::string title_of(int rank, const membership::Member& member) {
  std::string roles = member.is_trainer() ? "trainer" : "";
  if (member.engine) {
    roles += text(roles.empty() ? "" : " and ", "engine",
                  member.engine_number ? text(' ', *member.engine_number) : "");
  }
  return text("rank ", rank, " on ", member.host, ": ", roles);
}

std::string attempt_event(const commit::Request& request, const commit::Outcome& outcome,
                          Interval time) {
  using Kind = commit::CallKind;
  Json arguments{{"attempt", outcome.stamp.attempt}, {"epoch", outcome.stamp.epoch}};
  std::string name = "check";
  if (request.kind == Kind::update) {
    name = text("update ", request.version);
    arguments["version"] = request.version;
  }
  if (outcome.fault) {
    arguments["fault"] = outcome.fault->message;
  }
  for (const membership::Drop& drop : outcome.stats.dropped) {
    arguments["dropped"].push_back(drop.reason);
  }
  return span_event(kJobProcess, name, time, arguments);
}

/// A rank's times are off by however long each answer travelled. Perfetto drops a span that
/// straddles the end of another, so each is cut to fit the one in which it begins. It also
/// nests spans that begin together, so each lasts at least a microsecond if there is room.
std::string rank_events(int rank, std::vector<commit::Span> spans, std::int64_t announcement,
                        Interval attempt) {
  std::erase_if(spans, [](const commit::Span& it) { return !std::isfinite(it.end - it.begin); });
  std::ranges::sort(spans, {}, [](const commit::Span& it) { return std::pair(it.begin, -it.end); });
  const double longest = static_cast<double>(attempt.end - announcement) * 1e-6;
  const auto moment = [&](double seconds, std::int64_t earliest, std::int64_t latest) {
    return std::clamp(announcement + microseconds(std::clamp(seconds, 0.0, longest)), earliest,
                      latest);
  };

  struct Open {
    double true_end;
    Interval rest;  ///< the room left for spans inside it
  };
  std::string events;
  std::vector<Open> open{{.true_end = 0, .rest = attempt}};
  for (const commit::Span& span : spans) {
    while (open.size() > 1 && open.back().true_end <= span.begin) {
      open.pop_back();
    }
    Interval& rest = open.back().rest;
    const std::int64_t begin = moment(span.begin, rest.begin, rest.end);
    const Interval time{begin, moment(span.end, std::min(begin + 1, rest.end), rest.end)};
    rest.begin = time.end;
    open.push_back({span.end, time});
    events += ',' + span_event(process_of(rank), span.name, time,
                               span.bytes > 0 ? Json{{"bytes", span.bytes}} : Json::object());
  }
  return events;
}

std::string last_error() { return std::error_code(errno, std::generic_category()).message(); }

}  // namespace

Trace::Trace(const std::string& path) : path_(path), file_(path, std::ios::binary) {
  if (!file_ || !append(text(kOpening, name_event(kJobProcess, "updates")))) {
    throw UsageError(text("cannot write the trace to ", path, ": ", last_error(),
                          "; name an ordinary file in a folder that exists"));
  }
}

void Trace::add(const commit::Request& request, const commit::Outcome& outcome,
                const membership::View& view) {
  const std::int64_t now = microseconds(Seconds(Clock::now() - start_).count());
  const std::int64_t announcement = now - microseconds(std::max(outcome.stats.seconds, 0.0));
  const Interval attempt{std::max(announcement, last_end_), now};
  last_end_ = now;

  std::string events = ',' + attempt_event(request, outcome, attempt);
  for (const auto& [rank, member] : view.members) {
    if (named_.insert(rank).second) {
      events += ',' + name_event(process_of(rank), title_of(rank, member));
    }
  }
  for (const auto& [rank, spans] : outcome.stats.spans) {
    events += rank_events(rank, spans, announcement, attempt);
  }
  if (!append(events)) {
    log::warn(text("attempt ", outcome.stamp.attempt, " is missing from the trace in ", path_, ": ",
                   last_error()));
    named_.clear();
  }
}

bool Trace::append(const std::string& events) {
  if (file_.seekp(events_end_) << events << kClosing << std::flush) {
    events_end_ += std::ssize(events);
    return true;
  }
  // Closing gets rid of what the stream has buffered.
  const int reason = errno;
  file_.close();
  std::error_code ignored;
  std::filesystem::resize_file(path_, events_end_, ignored);
  file_.open(path_, std::ios::binary | std::ios::in);
  file_.seekp(events_end_) << kClosing << std::flush;
  errno = reason;
  return false;
}

}  // namespace weightcast::runtime
