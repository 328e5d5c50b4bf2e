#include <algorithm>
#include <array>
#include <iomanip>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>
#include <system_error>
#include <tuple>

#include "base/option_names.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/models.hpp"
#include "cli/output.hpp"
#include "cli/table.hpp"
#include "cli/values.hpp"
#include "weightcast/error.hpp"
#include "weightcast/forecast.hpp"
#include "weightcast/layouts.hpp"

namespace weightcast::cli {
namespace {

using Json = nlohmann::ordered_json;
using Rank = Forecast::Rank;
using Node = Forecast::Node;
using Nic = Forecast::Nic;

/// Returns whether the model took the dtypes of weights in the folder. Weights that can be read and
/// do not fit are refused, since the plan would be that of another model.
bool adopt_if_readable(Model& model, const std::filesystem::path& folder) {
  std::error_code unlistable;
  const auto is_weights = [](const auto& entry) {
    return entry.path().extension() == ".safetensors";
  };
  if (std::ranges::none_of(std::filesystem::directory_iterator(folder, unlistable), is_weights)) {
    return false;
  }
  try {
    std::ignore = Checkpoint::open(folder);
  } catch (const CheckpointError& error) {
    print_note(
        text("planning from config.json, because the weights cannot be read: ", error.what()));
    return false;
  }
  std::ignore = adopt_checkpoint(model, folder);
  return true;
}

std::int64_t link_bytes(const Node& node) { return std::max(node.bytes_sent, node.bytes_received); }

template <typename Item>
std::int64_t most(const std::vector<Item>& items, const auto& measure) {
  return std::ranges::max(items | std::views::transform(measure));
}

/// A forecast with what it was made from.
struct Costs {
  const Flags& flags;
  const Model& model;
  bool stored_dtypes;
  Forecast forecast;

  /// What all the NICs of a node carry together.
  [[nodiscard]] double link_rate() const {
    return flags.network.nics * flags.network.nic_bytes_per_second;
  }
  [[nodiscard]] double least_seconds() const {
    return static_cast<double>(most(forecast.nodes, link_bytes)) / link_rate();
  }
  /// The fewest NICs through which bytes enter a node that receives any, or 0 if none does.
  [[nodiscard]] std::int64_t nics_in_use() const {
    std::int64_t fewest = 0;
    for (const Node& node : forecast.nodes) {
      const std::int64_t used =
          std::ranges::count_if(node.nics, [](const Nic& nic) { return nic.bytes_received > 0; });
      if (used > 0 && (fewest == 0 || used < fewest)) {
        fewest = used;
      }
    }
    return fewest;
  }
  [[nodiscard]] std::int64_t nic_bytes_max() const {
    return most(forecast.nodes, [](const Node& node) {
      return most(node.nics,
                  [](const Nic& nic) { return std::max(nic.bytes_sent, nic.bytes_received); });
    });
  }
  [[nodiscard]] bool uses_pxn() const {
    return flags.network.pxn && flags.options.transport == Transport::nccl;
  }
  /// The worst ratio of what a node's link carries to what it must.
  [[nodiscard]] double link_ratio_max() const {
    double worst = 1;
    for (const Node& node : forecast.nodes) {
      if (node.unavoidable_bytes > 0) {
        worst = std::max(worst, static_cast<double>(link_bytes(node)) /
                                    static_cast<double>(node.unavoidable_bytes));
      }
    }
    return worst;
  }
  [[nodiscard]] std::int64_t model_bytes() const {
    std::int64_t bytes = 0;
    for (const TensorSpec& spec : model.tensors()) {
      bytes += spec.bytes();
    }
    return bytes;
  }
  [[nodiscard]] std::vector<std::int64_t> extra_bytes_by_node() const {
    std::vector<std::int64_t> sums(forecast.nodes.size());
    for (std::size_t rank = 0; rank < forecast.ranks.size(); ++rank) {
      sums[rank / flags.ranks_per_node] += forecast.ranks[rank].extra_bytes();
    }
    return sums;
  }
};

void print_object(const Costs& costs) {
  const Flags& flags = costs.flags;
  const Forecast& forecast = costs.forecast;
  Json ranks = Json::array();
  for (int rank = 0; const Rank& cost : forecast.ranks) {
    const Placement placement(flags, rank);
    ranks.push_back({
        {"rank", rank},
        {"engine", placement.engine ? Json(*placement.engine) : Json()},
        {"node", rank / flags.ranks_per_node},
        {"bytes_sent", cost.bytes_sent},
        {"bytes_received", cost.bytes_received},
        {"ring_bytes", cost.ring_bytes},
        {"open_bytes", cost.open_bytes},
        {"staged_bytes", cost.staged_bytes},
        {"delta_bytes", cost.delta_bytes},
        {"nccl_bytes", cost.nccl_bytes},
    });
    ++rank;
  }
  Json nodes = Json::array();
  for (const std::int64_t extra : costs.extra_bytes_by_node()) {
    const Node& cost = forecast.nodes[nodes.size()];
    Json nics = Json::array();
    for (const Nic& nic : cost.nics) {
      nics.push_back({{"bytes_sent", nic.bytes_sent}, {"bytes_received", nic.bytes_received}});
    }
    nodes.push_back({
        {"node", nodes.size()},
        {"bytes_sent", cost.bytes_sent},
        {"bytes_received", cost.bytes_received},
        {"unavoidable_bytes", cost.unavoidable_bytes},
        {"extra_bytes", extra},
        {"nics", nics},
    });
  }
  print_json({
      {"bytes_received_max", most(forecast.ranks, &Rank::bytes_received)},
      {"bytes_sent_max", most(forecast.ranks, &Rank::bytes_sent)},
      {"extra_bytes_max", most(forecast.ranks, &Rank::extra_bytes)},
      {"least_seconds", costs.least_seconds()},
      {"predicted_seconds", forecast.predicted_seconds},
      {"nics", flags.network.nics},
      {"nics_in_use", costs.nics_in_use()},
      {"nic_bytes_max", costs.nic_bytes_max()},
      {"link_bytes_per_second", costs.link_rate()},
      {"nvlink_bytes_per_second", flags.network.nvlink_bytes_per_second},
      {"round_cost_seconds", flags.network.round_cost.count()},
      {"pxn", costs.uses_pxn()},
      {"link_ratio_max", costs.link_ratio_max()},
      {"family", costs.model.family()},
      {"model_bytes", costs.model_bytes()},
      {"dtypes_from", costs.stored_dtypes ? "checkpoint" : "config"},
      {"mode", name_of(flags.options.mode)},
      {"schedule", name_of(flags.options.schedule)},
      {"bucket_bytes", forecast.bucket_bytes},
      {"buckets", forecast.buckets},
      {"rounds", forecast.rounds},
      {"waves", forecast.waves},
      {"ranks", ranks},
      {"nodes", nodes},
  });
}

/// A rank or a node, with its bytes sent, bytes received and extra memory.
struct Usage {
  int number;
  std::array<std::int64_t, 3> bytes;
};

/// Rows that read the same become one. If that leaves too many, only the spread is shown.
void add_condensed(Table& table, const std::string& noun, std::vector<Usage> rows) {
  constexpr std::size_t kMostRows = 12;
  const auto cells = [](std::string label, const Usage& row) -> Row {
    return {std::move(label), format_bytes(row.bytes[0]), format_bytes(row.bytes[1]),
            format_bytes(row.bytes[2])};
  };
  std::map<Row, std::vector<int>> alike;
  for (const Usage& row : rows) {
    alike[cells("", row)].push_back(row.number);
  }
  if (alike.size() <= kMostRows) {
    for (const Usage& row : rows) {
      if (const std::vector<int>& group = alike[cells("", row)]; group.front() == row.number) {
        table.push_back(cells(format_numbers(noun, group), row));
      }
    }
    return;
  }

  const std::string all = text(noun, "s ", rows.front().number, '-', rows.back().number);
  for (const auto& [name, place] :
       {std::pair("least", std::size_t{0}), std::pair("median", rows.size() / 2),
        std::pair("most", rows.size() - 1)}) {
    Usage spread{};
    for (std::size_t column = 0; column < spread.bytes.size(); ++column) {
      std::ranges::sort(rows, {}, [&](const Usage& row) { return row.bytes[column]; });
      spread.bytes[column] = rows[place].bytes[column];
    }
    table.push_back(cells(text(all, ", ", name), spread));
  }
}

Table tabulate(const Costs& costs) {
  std::vector<Usage> trainers;
  std::vector<Usage> rollouts;
  for (int rank = 0; const Rank& cost : costs.forecast.ranks) {
    (Placement(costs.flags, rank).engine ? rollouts : trainers)
        .push_back({rank, {cost.bytes_sent, cost.bytes_received, cost.extra_bytes()}});
    ++rank;
  }
  std::vector<Usage> nodes;
  for (int node = 0; const std::int64_t extra : costs.extra_bytes_by_node()) {
    const Node& cost = costs.forecast.nodes[node];
    nodes.push_back({node++, {cost.bytes_sent, cost.bytes_received, extra}});
  }

  Table table = {{"", "sent", "received", "extra memory"}};
  add_condensed(table, "trainer rank", trainers);
  add_condensed(table, "rollout rank", rollouts);
  add_condensed(table, "node", nodes);
  return table;
}

const char* origin_of_bucket_size(const Options& options) {
  if (options.bucket_bytes) {
    return "as given";
  }
  if (options.transport == Transport::nccl) {
    return "chosen for NCCL";
  }
  return options.transport == Transport::ucx ? "chosen for UCX"
                                             : "chosen for a host transport; see --transport";
}

void print_links(const Costs& costs) {
  const std::vector<Node>& nodes = costs.forecast.nodes;
  const auto busiest = std::ranges::max_element(nodes, {}, link_bytes);
  if (link_bytes(*busiest) == 0) {
    print_line("No byte crosses a link: the ranks share one node. See --ranks-per-node.");
    return;
  }
  print_line(text("At least ", format_seconds(costs.least_seconds()), ": node ",
                  busiest - nodes.begin(),
                  busiest->bytes_sent > busiest->bytes_received ? " sends " : " receives ",
                  format_bytes(link_bytes(*busiest)), " at ", format_rate(costs.link_rate()), '.'));
  print_line(text("No link carries more than ", std::fixed, std::setprecision(2),
                  costs.link_ratio_max(), " times its unavoidable bytes."));
  print_line(text("NICs in use: ", costs.nics_in_use(), " of ", costs.flags.network.nics,
                  ", on the receiving node with the fewest. The busiest carries ",
                  format_bytes(costs.nic_bytes_max()), '.'));
}

void print_prediction(const Costs& costs) {
  const Network& network = costs.flags.network;
  const double seconds = costs.forecast.predicted_seconds;
  const double least = costs.least_seconds();
  print_line(text("Predicted ", format_seconds(seconds),
                  least > 0 ? text(", or ", std::fixed, std::setprecision(2), seconds / least,
                                   " times the least")
                            : "",
                  ", with nothing for packing, layouts or control."));
  print_line(text("This assumes ", format_rate(network.nic_bytes_per_second), " for a NIC, ",
                  format_rate(network.nvlink_bytes_per_second), " within a node, ",
                  format_seconds(network.round_cost.count()), " for a round, and ",
                  costs.uses_pxn() ? "PXN." : "no PXN."));
}

void print_text(const Costs& costs) {
  const Flags& flags = costs.flags;
  const Forecast& forecast = costs.forecast;
  print_line(text("Model     ", costs.model.family(), ", ", format_bytes(costs.model_bytes()),
                  " in the dtypes of ", costs.stored_dtypes ? "the checkpoint" : "config.json"));
  print_line(text("Trainer   ", format_sizes(flags.trainer)));
  print_line(text("Rollout   ", format_sizes(flags.rollout), ", layout ", flags.layout, ", ",
                  name_of(flags.options.mode)));
  print_line(text("Schedule  ", name_of(flags.options.schedule), ": buckets ", forecast.buckets,
                  ", rounds ", forecast.rounds, ", waves ", forecast.waves));
  print_line(text("Buckets   ", format_bytes(forecast.bucket_bytes), ", ",
                  origin_of_bucket_size(flags.options), '\n'));

  print_line(format_table(tabulate(costs)));
  print_links(costs);
  print_prediction(costs);
}

}  // namespace

void plan(const Flags& flags) {
  const LayoutRule layouts = layout_rule(flags.layout);
  Model model = Model::open(flags.models.front(), flags.family);
  const bool stored_dtypes = adopt_if_readable(model, flags.models.front());
  const Costs costs{flags, model, stored_dtypes,
                    forecast(model, flags.trainer, flags.rollout, layouts, flags.ranks_per_node,
                             flags.options, flags.network)};
  note_unused_layouts(model, flags.layout);
  if (flags.json) {
    print_object(costs);
  } else {
    print_text(costs);
  }
}

}  // namespace weightcast::cli
