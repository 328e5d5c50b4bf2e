#include "protocol/messages.hpp"

#include "base/text.hpp"

namespace weightcast::protocol {

Bytes seal(JobId job, const Message& message) {
  Encoder encoder;
  encoder.put(kVersion);
  encoder.put(job);
  encoder.put(message);
  return std::move(encoder).take();
}

Message unseal(JobId job, std::span<const std::byte> bytes) {
  Decoder decoder(bytes);
  if (const auto version = decoder.next<std::uint32_t>(); version != kVersion) {
    throw Failure(text("it speaks protocol ", version, " and this rank ", kVersion,
                       "; install one release of weightcast everywhere"));
  }
  if (decoder.next<JobId>() != job) {
    throw Failure("it belongs to another job");
  }
  auto message = decoder.next<Message>();
  decoder.finish();
  return message;
}

}  // namespace weightcast::protocol
