#include "update/inspection.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace weightcast::update {
namespace {

/// Two digests of a parameter's runtime tensors.
struct RuntimeDigests {
  std::uint64_t found = 0;
  std::uint64_t expected = 0;
};

/// Whether its runtime tensors hold nothing but its parts.
bool is_bare(const Parameter& parameter) {
  return parameter.layout == plain_layout() &&
         std::ranges::all_of(parameter.canonical, [](auto& it) { return it.padding.empty(); });
}

class Inspection {
 public:
  Inspection(Job& job, Courier& courier) : job_(job), sums_(*job.sums), courier_(courier) {}

  plan::Statement run(const plan::Audit& audit) && {
    sums_.begin();
    if (job_.source) {
      digest_shards(audit.copies(plan::Side::trainer, job_.rank));
    }
    if (job_.target) {
      digest_parameters(audit.copies(plan::Side::rollout, job_.rank));
    }
    sums_.settle(for_events(courier_.waiter()));
    for (std::size_t index = 0; index < runtimes_.size(); ++index) {
      if (runtimes_[index].found != runtimes_[index].expected) {
        statement_.altered.push_back(job_.target->held()[index].parameter.name);
      }
    }
    return std::move(statement_);
  }

 private:
  void digest_shards(const std::vector<plan::Copy>& copies) {
    job_.source->find(copies);
    statement_.offers.resize(copies.size());
    for (std::size_t i = 0; const BoundCopy& copy : job_.source->bind(copies)) {
      sums_.add(copy, 1, statement_.offers[i++]);
    }
    sums_.launch();
    courier_.note_progress();
  }

  void digest_parameters(const std::vector<plan::Copy>& copies) {
    const Target& target = *job_.target;
    target.check(std::vector(target.held().size(), plan::Write::none));
    std::vector<std::vector<plan::Copy>> by_parameter(target.held().size());
    for (const plan::Copy& copy : copies) {
      by_parameter[target.entries()[copy.entry].parameter].push_back(copy);
    }
    for (const Target::Entry& entry : target.entries()) {
      const bool inverts = target.held()[entry.parameter].parameter.layout->invertible();
      const std::uint64_t so_far = inverts ? 0 : entry.arrived;
      statement_.wants.push_back(entry.narrowed ? std::nullopt : std::optional(so_far));
    }

    runtimes_.resize(target.held().size());
    for (std::size_t index = 0; index < runtimes_.size(); ++index) {
      courier_.check();
      if (!target.held()[index].wholly_frozen()) {
        digest_parameter(target.held()[index], by_parameter[index], runtimes_[index]);
      }
      courier_.note_progress();
    }
  }

  void digest_parameter(const Target::Held& held, const std::vector<plan::Copy>& copies,
                        RuntimeDigests& runtime) {
    const Parameter& parameter = held.parameter;
    if (held.lossy && !held.runtime_digest) {
      throw PlanError(text(parameter.name, " on rank ", job_.rank,
                           " has lost bits to its layout or ",
                           "dtype, so it can be checked only after an update has written it"));
    }
    if (held.lossy || !is_bare(parameter)) {
      sums_.add_tensors(parameter.name, parameter.runtime, job_.gpu(), runtime.found);
      runtime.expected = held.runtime_digest.value_or(0);
    }
    if (!parameter.layout->invertible()) {
      return;
    }

    const Opening present(parameter, Overwrite::part, job_.rank, job_.gpu());
    for (const plan::Copy& copy : copies) {
      const Target::Entry& entry = job_.target->entries()[copy.entry];
      if (std::optional<std::uint64_t>& sum = statement_.wants[copy.entry]) {
        sums_.add(present.binding(entry.canonical).bind(*entry.part, copy), key_of(copy), *sum);
      }
    }
    sums_.launch();
    if (!held.lossy && !is_bare(parameter)) {
      digest_remade(parameter, present, runtime.expected);
    }
  }

  /// Padding and derived tensors are right if the layout would make them again.
  void digest_remade(const Parameter& parameter, const Opening& present, std::uint64_t& sum) {
    Parameter twin = parameter;
    for (at::Tensor& tensor : twin.runtime) {
      tensor = tensor.detach().clone();
    }
    const Opening remade(twin, Overwrite::whole, job_.rank, job_.gpu());
    remade.copy_from(present);
    remade.post_process();
    sums_.add_tensors(twin.name, twin.runtime, job_.gpu(), sum);
  }

  Job& job_;
  DigestSums& sums_;
  Courier& courier_;
  plan::Statement statement_;
  std::vector<RuntimeDigests> runtimes_;  // for each parameter
};

}  // namespace

plan::Statement inspect(Job& job, const plan::Audit& audit, Courier& courier) {
  return Inspection(job, courier).run(audit);
}

}  // namespace weightcast::update
