#include <algorithm>
#include <iterator>
#include <tuple>

#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/doctor/chart.hpp"
#include "cli/doctor/probe.hpp"
#include "cli/job.hpp"
#include "cli/output.hpp"
#include "weightcast/error.hpp"

namespace weightcast::cli {
namespace {

bool has_error(const std::vector<Finding>& findings) {
  return std::ranges::count(findings, Finding::Severity::error, &Finding::severity) > 0;
}

/// Empty except on rank 0.
std::vector<Link> measure_links(Job& job, const std::vector<std::string>& hosts, Options options) {
  // A pair must give up on its link, and say so, before rank 0 gives up on the pair.
  options.timeout /= 2;
  options.join_timeout = options.timeout;
  options.share_rings = false;

  std::vector<Link> links;
  for (const std::vector<Link>& round : plan_rounds(hosts)) {
    const std::optional<Link> own = measure(round, job, options);
    const std::vector<std::string> reports = job.gather(own ? write_report(*own) : "");
    for (std::size_t i = 0; job.rank() == 0 && i < round.size(); ++i) {
      const Link sent = read_link(reports[round[i].from]);
      links.push_back(sent.failure.empty() ? read_link(reports[round[i].to]) : sent);
    }
  }
  std::ranges::sort(links, {}, [](const Link& it) { return std::tie(it.between_hosts, it.from); });
  return links;
}

}  // namespace

void doctor(Job& job, const Request& request) {
  const auto on_rank_0 = [&](const std::function<void()>& work) {
    job.together([&] {
      if (job.rank() == 0) {
        work();
      }
    });
  };
  std::string own_view;
  job.together([&] { own_view = write_report(look_around(job)); });
  const std::vector<std::string> reports = job.gather(own_view);

  // The ranks are shown at once, since a bad link may end the job.
  std::vector<Finding> findings;
  on_rank_0([&] {
    std::vector<View> views;
    std::ranges::transform(reports, std::back_inserter(views), read_view);
    show(views, request.json);
    findings = diagnose(views);
    show(findings, request.json);
    if (has_error(findings)) {
      throw Error("a job would fail on these ranks, so their links were not measured");
    }
    if (job.size() == 1) {
      print_note("one rank has no links; start one for each GPU, as in mpirun -np 8");
    }
  });

  std::vector<std::string> hosts(job.size());
  for (int rank = 0; rank < job.size(); ++rank) {
    hosts[rank] = job.host(rank);
  }
  const std::vector<Link> links = measure_links(job, hosts, request.options);
  on_rank_0([&] {
    show(links, request.json);
    const std::vector<Finding> more = diagnose(links, hosts);
    show(more, request.json);
    if (has_error(more)) {
      throw Error("a job would fail on these links");
    }
    if (!request.json) {
      const std::size_t warnings = findings.size() + more.size();
      print_line(text("No errors, and ", warnings, warnings == 1 ? " warning." : " warnings."));
    }
  });
}

}  // namespace weightcast::cli
