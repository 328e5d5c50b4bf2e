#include <algorithm>
#include <iterator>
#include <ranges>
#include <tuple>

#include "base/option_names.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/doctor/probe.hpp"
#include "cli/doctor/report.hpp"
#include "cli/mpi_job.hpp"
#include "cli/output.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

bool has_error(const std::vector<Finding>& findings) {
  return std::ranges::count(findings, Finding::Severity::error, &Finding::severity) > 0;
}

/// Returns the measured links on rank 0, and an empty list on the other ranks.
std::vector<Link> measure_links(MpiJob& job) {
  std::vector<Link> links;
  for (const std::vector<Link>& round : plan_rounds(job.hosts())) {
    const auto own = std::ranges::find_if(
        round, [&](const Link& link) { return link.from == job.rank() || link.to == job.rank(); });
    const std::optional<World> pair = job.pair_up(
        own == round.end() ? std::nullopt : std::optional(std::pair(own->from, own->to)));
    // Staged updates do not use NCCL by default, so an NCCL link is measured again in staged mode.
    bool is_due = pair.has_value();
    for (const bool is_staged : {false, true}) {
      TextsByRank reports = job.gather([&] {
        if (!is_due) {
          return std::string();
        }
        Link link = *own;
        link.is_staged = is_staged;
        link = measure(link, *pair, job);
        is_due = link.transport == name_of(Transport::nccl) &&
                 job.options().transport == Transport::automatic;
        return write_report(link);
      });
      for (const Link& link : round) {
        if (!reports[link.from].empty() && !reports[link.to].empty()) {
          const Link sent = read_link(reports[link.from]);
          links.push_back(sent.failure.empty() ? read_link(reports[link.to]) : sent);
        }
      }
    }
  }
  std::ranges::stable_sort(links, {},
                           [](const Link& it) { return std::tie(it.between_hosts, it.from); });
  return links;
}

}  // namespace

void doctor(MpiJob& job, const Flags& flags) {
  const TextsByRank reports = job.gather([&] { return write_report(describe_rank(job)); });

  // The ranks are shown at once, since a bad link may end the job.
  std::vector<Finding> findings;
  job.on_rank_0([&] {
    std::vector<RankInfo> infos;
    std::ranges::transform(std::views::values(reports), std::back_inserter(infos), read_rank_info);
    show(infos, flags.json);
    findings = diagnose(infos);
    show(findings, flags.json);
    if (has_error(findings)) {
      throw Error("a job would fail on these ranks, so their links were not measured");
    }
    if (job.size() == 1) {
      print_note(
          "a single rank has no links to measure; start a rank for each GPU, as in mpirun -np 8");
    }
  });

  const std::vector<Link> links = measure_links(job);
  job.on_rank_0([&] {
    show(links, flags.json);
    const std::vector<Finding> more = diagnose(links, job.hosts());
    show(more, flags.json);
    if (has_error(more)) {
      throw Error("a job would fail on these links");
    }
    if (!flags.json) {
      const std::size_t warnings = findings.size() + more.size();
      print_line(text("No errors, and ", warnings, warnings == 1 ? " warning." : " warnings."));
    }
  });
}

}  // namespace weightcast::cli
