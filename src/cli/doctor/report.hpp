// What rank 0 of `doctor` shows, and the JSON in which the ranks report to it.
#pragma once

#include <string>
#include <vector>

#include "cli/doctor/diagnosis.hpp"

namespace weightcast::cli {

[[nodiscard]] std::string write_report(const RankInfo& info);
[[nodiscard]] std::string write_report(const Link& link);
[[nodiscard]] RankInfo read_rank_info(const std::string& report);
[[nodiscard]] Link read_link(const std::string& report);

/// Each prints a table, or one JSON object for each item.
///
/// Each JSON object has a `kind`, which is `rank`, `link`, `error` or `warning`. A link over NCCL
/// is shown twice unless a transport is named, and `staged` marks the measurement in staged mode.
void show(const std::vector<RankInfo>& infos, bool json);
void show(const std::vector<Link>& links, bool json);
void show(const std::vector<Finding>& findings, bool json);

}  // namespace weightcast::cli
