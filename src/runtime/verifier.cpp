#include "runtime/verifier.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "base/text.hpp"
#include "sender/quantising_source.hpp"

namespace weightcast::runtime {
namespace {

/// Two digests of a parameter's runtime tensors.
struct RuntimeDigests {
  std::uint64_t found = 0;
  std::uint64_t expected = 0;
};

class Verifier {
 public:
  Verifier(Job& job, ProgressThread& progress)
      : job_(job), sums_(job.sums()), progress_(progress) {}

  plan::RankDigests run(const plan::VerifyPlan& verify_plan) && {
    sums_.begin();
    if (job_.sender()) {
      digest_shards(verify_plan.copies(plan::Side::trainer, job_.rank()));
    }
    if (job_.receiver()) {
      digest_parameters(verify_plan.copies(plan::Side::rollout, job_.rank()));
    }
    sums_.settle(for_events(progress_.waiter()));
    for (std::size_t index = 0; index < runtimes_.size(); ++index) {
      if (runtimes_[index].found != runtimes_[index].expected) {
        digests_.altered.push_back(job_.receiver()->target.held()[index].parameter.name);
      }
    }
    return std::move(digests_);
  }

 private:
  void digest_shards(const std::vector<plan::Copy>& copies) {
    digests_.offers.resize(copies.size());
    sender::Source& source = job_.sender()->source;
    const std::function<void()> progress = progress_of(progress_);
    const auto look = [&](plan::Index /*item*/) { progress(); };
    std::vector<std::size_t> order(copies.size());
    std::iota(order.begin(), order.end(), std::size_t{0});
    std::ranges::sort(order, {}, [&](std::size_t index) { return copies[index].entry; });

    std::optional<plan::Index> in_hand;
    for (const std::size_t index : order) {
      const plan::Copy& copy = copies[index];
      if (source.streams() && std::exchange(in_hand, copy.entry) != copy.entry) {
        sums_.launch();  // before the last item goes
        source.read(copy.entry + std::size_t{1}, {&copy, 1}, look);
      }
      source.find({&copy, 1});
      if (copy.quantised) {
        digest_quantised(copy, digests_.offers[index]);
        progress();
      } else {
        sums_.add(source.bind(copy), 1, digests_.offers[index]);
      }
    }
    sums_.launch();
    if (source.streams()) {
      source.read(sender::Source::kAll, {}, look);
    }
    progress();
  }

  /// The engine digested what arrived. A run at a time needs little scratch memory.
  void digest_quantised(const plan::Copy& whole, std::uint64_t& sum) {
    constexpr std::int64_t kRun = std::int64_t{1} << 20U;
    for (plan::Copy run = whole; run.first < whole.count; run.first += kRun) {
      run.count = std::min(kRun, whole.count - run.first);
      sums_.add(quantiser_.bind(job_.sender()->source, {&run, 1}).front(), 1, sum);
      sums_.launch();
    }
  }

  void digest_parameters(const std::vector<plan::Copy>& copies) {
    const receiver::Target& target = job_.receiver()->target;
    target.check(std::vector(target.held().size(), plan::Write::none));
    std::vector<std::vector<plan::Copy>> by_parameter(target.held().size());
    for (const plan::Copy& copy : copies) {
      by_parameter[target.entries()[copy.entry].parameter].push_back(copy);
    }
    for (const receiver::Target::Entry& entry : target.entries()) {
      digests_.wants.push_back(entry.arrived ? entry.arrived->digest : 0);
    }

    runtimes_.resize(target.held().size());
    for (std::size_t index = 0; index < runtimes_.size(); ++index) {
      progress_.check();
      if (!target.held()[index].wholly_frozen()) {
        digest_parameter(target.held()[index], by_parameter[index], runtimes_[index]);
      }
      progress_.note_progress();
    }
  }

  void digest_parameter(const receiver::Target::Held& held, const std::vector<plan::Copy>& copies,
                        RuntimeDigests& runtime) {
    const Parameter& parameter = held.parameter;
    if (!held.is_bare() || held.lossy) {
      sums_.add_tensors(parameter.name, parameter.runtime, job_.gpu(), runtime.found);
    }
    if (held.lossy) {
      check_recorded(held, copies);
      runtime.expected = held.runtime_digest.value();
      return;
    }

    const receiver::RestoredParameter present(parameter, Overwrite::part, job_.rank(), job_.gpu());
    for (const plan::Copy& copy : copies) {
      const receiver::Target::Entry& entry = job_.receiver()->target.entries()[copy.entry];
      sums_.add(present.binding(entry.canonical).bind(*entry.part, copy), key_of(copy),
                digests_.wants[copy.entry]);
    }
    sums_.launch();
    if (!held.is_bare()) {
      digest_remade(parameter, present, runtime.expected);
    }
  }

  void check_recorded(const receiver::Target::Held& held,
                      const std::vector<plan::Copy>& copies) const {
    std::map<plan::Index, std::uint64_t> cuts;
    for (const plan::Copy& copy : copies) {
      cuts[copy.entry] += key_of(copy);
    }
    const auto has_arrived_so = [&](const auto& cut) {
      const std::optional<receiver::Target::Arrival>& arrived =
          job_.receiver()->target.entries()[cut.first].arrived;
      return arrived && arrived->cut == cut.second;
    };
    if (!held.runtime_digest || !std::ranges::all_of(cuts, has_arrived_so)) {
      throw PlanError(
          text("check() cannot verify ", held.parameter.name, " on rank ", job_.rank(),
               ". It is cast or has a lossy layout, so it is compared with the digest that was "
               "recorded when it was last sent. That digest is missing, or an engine with another "
               "sharding has since joined or left. Run a full update, then check again."));
    }
  }

  /// Padding and derived tensors are right if the layout would make them again.
  void digest_remade(const Parameter& parameter, const receiver::RestoredParameter& present,
                     std::uint64_t& sum) {
    Parameter shadow = parameter;
    for (at::Tensor& tensor : shadow.runtime) {
      tensor = tensor.detach().clone();
    }
    const receiver::RestoredParameter remade(shadow, Overwrite::whole, job_.rank(), job_.gpu());
    remade.copy_from(present);
    remade.post_process();
    sums_.add_tensors(shadow.name, shadow.runtime, job_.gpu(), sum);
  }

  Job& job_;
  DigestSums& sums_;
  ProgressThread& progress_;
  sender::QuantisingSource quantiser_{job_.rank()};
  plan::RankDigests digests_;
  std::vector<RuntimeDigests> runtimes_;  // for each parameter
};

}  // namespace

plan::RankDigests digest_rank(Job& job, const plan::VerifyPlan& verify_plan,
                              ProgressThread& progress) {
  return Verifier(job, progress).run(verify_plan);
}

}  // namespace weightcast::runtime
