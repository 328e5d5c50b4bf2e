#include "protocol/fault.hpp"

#include "base/failure.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast::protocol {

Fault current_fault(int rank, std::string_view doing) {
  try {
    throw;
  } catch (const PlanError& error) {
    return {Fault::Kind::plan, rank, error.what()};
  } catch (const MismatchError& error) {
    return {Fault::Kind::mismatch, error.rank(), error.what()};
  } catch (const AsleepError& error) {
    return {Fault::Kind::asleep, rank, text("rank ", rank, ": ", error.what())};
  } catch (const EngineError& error) {
    return {Fault::Kind::engine, rank, error.what()};
  } catch (const HookError& error) {
    return {Fault::Kind::hook, rank, error.what()};
  } catch (const LostRankError& error) {
    return {Fault::Kind::lost, error.rank(), error.what()};
  } catch (const UsageError& error) {
    return {Fault::Kind::usage, rank, text("rank ", rank, ": ", error.what())};
  } catch (const std::exception& error) {
    return {Fault::Kind::transport, rank,
            text("rank ", rank, " failed while ", doing, ": ", error.what()),
            dynamic_cast<const RemoteFailure*>(&error) != nullptr};
  }
}

void raise(const Fault& fault) {
  switch (fault.kind) {
    case Fault::Kind::usage:
      throw UsageError(fault.message);
    case Fault::Kind::plan:
      throw PlanError(fault.message);
    case Fault::Kind::asleep:
      throw AsleepError(fault.message);
    case Fault::Kind::mismatch:
      throw MismatchError(fault.rank, fault.message);
    case Fault::Kind::hook:
      throw HookError(fault.rank, fault.message);
    case Fault::Kind::engine:
      throw EngineError(fault.rank, fault.message);
    case Fault::Kind::checksum:
      throw ChecksumError(fault.rank, fault.message);
    case Fault::Kind::transport:
      throw TransportError(fault.rank, fault.message);
    case Fault::Kind::in_doubt:
      throw InDoubtError(fault.rank, fault.message);
    case Fault::Kind::dropped:
      throw DroppedError(fault.rank, fault.message);
    case Fault::Kind::stalled:
    case Fault::Kind::lost:
      break;
  }
  throw LostRankError(fault.rank, fault.message);
}

}  // namespace weightcast::protocol
