#include "cli/doctor/report.hpp"

#include <nlohmann/json.hpp>

#include "base/printable.hpp"
#include "base/text.hpp"
#include "cli/output.hpp"
#include "cli/rank_texts.hpp"
#include "cli/table.hpp"
#include "cli/values.hpp"

namespace weightcast::cli {
namespace {

using Json = nlohmann::ordered_json;

Json object_of(const Setup::Ucx& ucx) {
  return {
      {"version", ucx.version},   {"obstacle", ucx.obstacle}, {"devices", ucx.devices},
      {"has_rdma", ucx.has_rdma}, {"has_cuda", ucx.has_cuda}, {"has_cuda_ipc", ucx.has_cuda_ipc},
  };
}

Json object_of(const RankInfo& info) {
  const Setup& setup = info.setup;
  Json gpus = Json::array();
  for (const Setup::Gpu& gpu : setup.gpus) {
    gpus.push_back({{"uuid", gpu.uuid}, {"model", gpu.model}});
  }
  return {
      {"host", info.host},
      {"cores", info.cores},
      {"weightcast", setup.weightcast},
      {"mpi", info.mpi},
      {"torch", setup.torch},
      {"torch_has_cuda", setup.torch_has_cuda},
      {"torch_sees_gpu", info.torch_sees_gpu},
      {"nccl", setup.nccl},
      {"ucx", object_of(setup.ucx)},
      {"driver", setup.driver},
      {"gpus", gpus},
      {"gpu", setup.gpus.empty() ? Json() : Json(info.gpu)},
      {"variables", info.variables},
  };
}

Json object_of(const Link& link) {
  return {
      {"from", link.from},
      {"to", link.to},
      {"between_hosts", link.between_hosts},
      {"staged", link.is_staged},
      {"transport", link.transport},
      {"bytes_per_second", link.bytes_per_second},
      {"failure", link.failure},
  };
}

void print_object(Json heading, const Json& object) {
  heading.update(object);
  print_json(heading);
}

std::string or_none(const std::string& value) { return value.empty() ? "none" : value; }

/// Prints one line for each set of ranks that have the same devices, or the same obstacle.
void show_ucx_devices(const std::vector<RankInfo>& infos) {
  TextsByRank texts;
  for (int rank = 0; const RankInfo& info : infos) {
    std::string& words = texts[rank++] = info.setup.ucx.obstacle;
    for (const std::string& device : info.setup.ucx.devices) {
      words += text(words.empty() ? "" : " ", device);
    }
  }
  for (const auto& [words, ranks] : group_ranks(texts)) {
    print_line(printable(text("UCX on ", format_numbers("rank", ranks), ": ", words)));
  }
  print_line("");
}

}  // namespace

std::string write_report(const RankInfo& info) { return to_line(object_of(info)); }
std::string write_report(const Link& link) { return to_line(object_of(link)); }

RankInfo read_rank_info(const std::string& report) {
  const Json it = Json::parse(report);
  Setup setup{it.at("weightcast"), it.at("torch"), it.at("torch_has_cuda"), it.at("nccl"),
              it.at("driver")};
  for (const Json& gpu : it.at("gpus")) {
    setup.gpus.push_back({gpu.at("uuid"), gpu.at("model")});
  }
  const Json& ucx = it.at("ucx");
  setup.ucx = {ucx.at("version"),  ucx.at("obstacle"), ucx.at("devices"),
               ucx.at("has_rdma"), ucx.at("has_cuda"), ucx.at("has_cuda_ipc")};
  const int gpu = setup.gpus.empty() ? 0 : it.at("gpu").get<int>();
  return {it.at("host"), it.at("cores"),    it.at("mpi"), setup, it.at("torch_sees_gpu"),
          gpu,           it.at("variables")};
}

Link read_link(const std::string& report) {
  const Json it = Json::parse(report);
  return {it.at("from"),
          it.at("to"),
          it.at("between_hosts"),
          it.at("transport"),
          it.at("bytes_per_second"),
          it.at("failure"),
          it.at("staged")};
}

void show(const std::vector<RankInfo>& infos, bool json) {
  Table table = {
      {"rank", "host", "cores", "GPU", "driver", "NCCL", "UCX", "MPI", "torch", "weightcast"}};
  for (int rank = 0; const RankInfo& info : infos) {
    const Setup& setup = info.setup;
    const std::optional<Setup::Gpu> gpu = info.own_gpu();
    if (json) {
      print_object({{"kind", "rank"}, {"rank", rank}}, object_of(info));
    }
    table.push_back({text(rank++), info.host, text(info.cores),
                     gpu ? text(gpu->model, ' ', gpu->uuid.substr(0, 12)) : "none",
                     or_none(setup.driver), or_none(setup.nccl), info.ucx(), info.mpi,
                     text(setup.torch, setup.torch_has_cuda ? " CUDA" : " CPU"), setup.weightcast});
  }
  if (!json) {
    print_line(format_table(table));
    show_ucx_devices(infos);
  }
}

void show(const std::vector<Link>& links, bool json) {
  Table table = {{"link", "hosts", "transport", "rate"}};
  for (const Link& link : links) {
    if (json) {
      print_object({{"kind", "link"}}, object_of(link));
    }
    table.push_back({text("rank ", link.from, " to ", link.to), link.between_hosts ? "two" : "one",
                     or_none(link.transport) + (link.is_staged ? ", staged" : ""),
                     link.failure.empty() ? format_rate(link.bytes_per_second) : "failed"});
  }
  if (!json && !links.empty()) {
    print_line(format_table(table));
  }
}

void show(const std::vector<Finding>& findings, bool json) {
  for (const Finding& finding : findings) {
    const char* severity = finding.severity == Finding::Severity::error ? "error" : "warning";
    if (json) {
      print_json({{"kind", severity}, {"message", finding.message}});
    } else {
      print_line(printable(text(severity, ": ", finding.message)));
    }
  }
  if (!json && !findings.empty()) {
    print_line("");
  }
}

}  // namespace weightcast::cli
