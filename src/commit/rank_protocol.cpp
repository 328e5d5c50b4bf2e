#include "commit/rank_protocol.hpp"

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::commit {
namespace {

/// Only the coordinator's rank is sent the first view. Throws a Failure if the view is malformed.
void lead_if_asked(Participant& participant, const membership::Accepted& accepted, Time now) {
  if (accepted.view.empty()) {
    return;
  }
  View first = membership::unpack_view(accepted.view);
  if (participant.rules().coordinator != participant.rank() || !first.trains(participant.rank())) {
    throw Failure("rank 0 has named another coordinator; check that all ranks run one release");
  }
  participant.lead(std::move(first), now);
}

}  // namespace

Bytes seal(const AnyMessage& message, BuildId build) {
  Encoder encoder;
  encoder.put(build);
  encoder.put(message);
  return std::move(encoder).take();
}

RankProtocol::RankProtocol(Rules rules, int rank, membership::JoinService::Config join)
    : participant_(std::move(rules), rank) {
  if (rank == 0) {
    join_service_.emplace(std::move(join));
  }
}

void RankProtocol::hear(const control::Envelope& envelope, Time now) {
  const int from = envelope.from;
  const int rank = participant_.rank();
  if (envelope.kind == control::Envelope::Kind::peer_down) {
    deliver(from, Leave{Departure::died}, now);
    return;
  }
  if (envelope.kind == control::Envelope::Kind::disconnected) {
    const std::string message = text("rank ", rank, " lost its connection to rank ", from,
                                     ", which goes on without it; it must join afresh");
    deliver(from, membership::Rejected{{Fault::Kind::lost, rank, message}, /*is_alone=*/true}, now);
    return;
  }
  AnyMessage message;
  try {
    Decoder decoder(envelope.bytes);
    if (const auto build = decoder.next<BuildId>(); build != build_id()) {
      throw Failure(
          from < rank
              ? different_builds(text("rank ", from), build, text("rank ", rank), build_id())
              : different_builds(text("rank ", rank), build_id(), text("rank ", from), build));
    }
    decoder.get(message);
    decoder.finish();
  } catch (const Failure& failure) {
    refuse(from, {Fault::Kind::plan, from, failure.what()}, now);
    return;
  }
  std::visit([&](const auto& content) { deliver(from, content, now); }, message);
}

void RankProtocol::break_down(const Fault& fault) {
  if (!is_accepted_) {
    join_messages_.emplace_back(membership::Rejected{fault});
  }
  participant_.break_down(fault);
}

std::vector<membership::Outgoing<AnyMessage>> RankProtocol::take_outbox(Time now) {
  deliver_to_self(now);
  return std::exchange(for_others_, {});
}

void RankProtocol::deliver_to_self(Time now) {
  const int rank = participant_.rank();
  while (true) {
    if (join_service_) {
      for (auto& [to, message] : join_service_->take_outbox()) {
        outbox_.push_back({std::move(to), std::move(message)});
      }
    }
    for (auto& [to, message] : participant_.take_outbox()) {
      outbox_.push_back({std::move(to), std::move(message)});
    }
    if (outbox_.empty()) {
      return;
    }
    for (auto& outgoing : std::exchange(outbox_, {})) {
      if (std::erase(outgoing.to, rank) > 0) {
        std::visit([&](const auto& content) { deliver(rank, content, now); }, outgoing.message);
      }
      if (!outgoing.to.empty()) {
        for_others_.push_back(std::move(outgoing));
      }
    }
  }
}

void RankProtocol::send_to_root(membership::Message message) {
  outbox_.push_back({{0}, std::move(message)});
}

std::optional<membership::Message> RankProtocol::next_join_message() {
  if (join_messages_.empty()) {
    return std::nullopt;
  }
  membership::Message next = std::move(join_messages_.front());
  join_messages_.pop_front();
  return next;
}

void RankProtocol::leave(bool on_purpose) {
  if (is_accepted_) {
    participant_.leave(on_purpose,
                       join_service_ ? join_service_->waiting_ranks() : std::vector<int>());
  }
}

void RankProtocol::deliver(int from, const membership::Message& message, Time now) {
  if (join_service_) {
    join_service_->hear(from, message);
  }
  const auto* config = std::get_if<membership::JobConfig>(&message);
  const auto* accepted = std::get_if<membership::Accepted>(&message);
  const auto* rejected = std::get_if<membership::Rejected>(&message);
  if (from != 0 || (config == nullptr && accepted == nullptr && rejected == nullptr)) {
    return;
  }
  if (is_accepted_) {
    if (rejected != nullptr) {  // the rank's constructor has returned
      participant_.hear(0, Evict{rejected->fault}, now);
    }
    return;
  }
  was_left_out_ |= rejected != nullptr && rejected->is_alone;
  if (config != nullptr) {
    participant_.follow(config->coordinator, config->coordinator_name);
  } else if (accepted != nullptr) {
    try {
      lead_if_asked(participant_, *accepted, now);
    } catch (const Failure& failure) {
      join_messages_.emplace_back(membership::Rejected{{Fault::Kind::plan, 0, failure.what()}});
      return;
    }
    is_accepted_ = true;
  }
  join_messages_.push_back(message);
}

void RankProtocol::deliver(int from, const Message& message, Time now) {
  if (std::holds_alternative<Leave>(message)) {
    if (join_service_) {
      join_service_->note_departure(from);
    } else if (from == 0 && !is_accepted_) {
      join_messages_.emplace_back(membership::Rejected{
          {Fault::Kind::lost, 0,
           text("rank 0 has left or died before rank ", participant_.rank(),
                " had joined; see its log, and make a new World to join the next trainer")}});
    }
  }
  participant_.hear(from, message, now);
}

/// A message that cannot be read fails a join. Later it is ignored, and the timeouts deal with it.
void RankProtocol::refuse(int from, const Fault& fault, Time now) {
  if (is_accepted_) {
    log::warn(text("rank ", participant_.rank(), " refused a message from rank ", from, ": ",
                   fault.message));
  } else if (join_service_) {
    deliver(from, membership::JoinAbort{fault}, now);
  } else {
    deliver(from, membership::Rejected{fault}, now);
  }
}

}  // namespace weightcast::commit
