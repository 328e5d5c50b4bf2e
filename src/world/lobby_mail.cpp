#include "world/lobby_mail.hpp"

#include "base/log.hpp"
#include "base/text.hpp"

namespace weightcast::world {

void send(control::PostOffice& office, control::MemberId to, const LobbyMessage& message) {
  office.send(to, kLobbyChannel, encode(message));
}

std::optional<Letter> next_letter(control::PostOffice& office) {
  while (const std::optional<control::Mail> mail = office.receive(kLobbyChannel)) {
    try {
      return Letter{mail->from, decode<LobbyMessage>(mail->bytes)};
    } catch (const Failure& failure) {
      log::warn(text("a message about joining was refused: ", failure.what()));
    }
  }
  return std::nullopt;
}

void turn_away(control::PostOffice& office, control::MemberId member, std::string reason) {
  log::warn(text("a process was turned away: ", reason));
  send(office, member, Refusal{Refusal::Kind::eviction, std::move(reason)});
  office.dismiss(member);
}

std::variant<Applicant, std::string> vet(const Application& application, control::MemberId from,
                                         BuildId build) {
  if (application.build != build) {
    return different_builds("trainer rank 0", build, "a rank that wants to join",
                            application.build);
  }
  try {
    auto applicant = decode<Applicant>(application.applicant);
    if (std::optional<std::string> flaw = applicant.seat.flaw()) {
      return std::move(*flaw);
    }
    applicant.id = from;
    return applicant;
  } catch (const Failure& failure) {
    return failure.what();
  }
}

}  // namespace weightcast::world
