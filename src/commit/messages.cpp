#include "commit/messages.hpp"

#include "base/build_id.hpp"

namespace weightcast::commit {

Bytes seal(JobId job, const Message& message) {
  Encoder encoder;
  encoder.put(build_id());
  encoder.put(job);
  encoder.put(message);
  return std::move(encoder).take();
}

Message unseal(JobId job, std::span<const std::byte> bytes) {
  Decoder decoder(bytes);
  if (const auto build = decoder.next<BuildId>(); build != build_id()) {
    throw Failure(different_builds("it", build, "this rank", build_id()));
  }
  if (decoder.next<JobId>() != job) {
    throw Failure("it belongs to another job");
  }
  auto message = decoder.next<Message>();
  decoder.finish();
  return message;
}

}  // namespace weightcast::commit
