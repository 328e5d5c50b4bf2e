#include "base/fault.hpp"

#include <functional>
#include <new>
#include <optional>
#include <stdexcept>
#include <system_error>
#include <variant>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "weightcast/error.hpp"

namespace weightcast {

namespace {

Fault lack_of_memory(int rank, std::string_view doing, const std::exception& error) {
  return {Fault::Kind::memory, rank,
          text("rank ", rank, " ran out of memory or threads while ", doing, " (", error.what(),
               "); free some, or lower ring_slots, bucket_bytes or max_open_bytes")};
}

Fault broken_invariant(int rank, std::string_view doing, const std::exception& error) {
  return {Fault::Kind::internal, rank,
          text("rank ", rank, " met a bug in weightcast while ", doing, " (", error.what(),
               "); please report it, and restart the job")};
}

Fault failure_below(int rank, std::string_view doing, const std::exception& error) {
  return {Fault::Kind::transport, rank,
          text("rank ", rank, " failed while ", doing, ": ", error.what()),
          dynamic_cast<const RemoteFailure*>(&error) != nullptr};
}

}  // namespace

Fault current_fault(int rank, std::string_view doing) {
  try {
    throw;
  } catch (const PlanError& error) {
    return {Fault::Kind::plan, rank, error.what()};
  } catch (const MismatchError& error) {
    return {Fault::Kind::mismatch, error.rank(), error.what()};
  } catch (const WeightsError& error) {
    return {Fault::Kind::weights, error.rank(), error.what()};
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
  } catch (const OutOfMemoryError& error) {
    return {Fault::Kind::memory, rank, error.what()};
  } catch (const AllocationFailure& error) {
    return lack_of_memory(rank, doing, error);
  } catch (const std::bad_alloc& error) {
    return lack_of_memory(rank, doing, error);
  } catch (const std::system_error& error) {
    const bool is_exhausted = error.code() == std::errc::resource_unavailable_try_again ||
                              error.code() == std::errc::not_enough_memory;
    return is_exhausted ? lack_of_memory(rank, doing, error) : failure_below(rank, doing, error);
  } catch (const std::logic_error& error) {
    return broken_invariant(rank, doing, error);
  } catch (const std::bad_optional_access& error) {
    return broken_invariant(rank, doing, error);
  } catch (const std::bad_variant_access& error) {
    return broken_invariant(rank, doing, error);
  } catch (const std::bad_function_call& error) {
    return broken_invariant(rank, doing, error);
  } catch (const std::exception& error) {
    return failure_below(rank, doing, error);
  }
}

void throw_fault(const Fault& fault) {
  switch (fault.kind) {
    case Fault::Kind::usage:
      throw UsageError(fault.message);
    case Fault::Kind::plan:
      throw PlanError(fault.message);
    case Fault::Kind::asleep:
      throw AsleepError(fault.message);
    case Fault::Kind::mismatch:
      throw MismatchError(fault.rank, fault.message);
    case Fault::Kind::weights:
      throw WeightsError(fault.rank, fault.message);
    case Fault::Kind::memory:
      throw OutOfMemoryError(fault.rank, fault.message);
    case Fault::Kind::internal:
      throw InternalError(fault.rank, fault.message);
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

}  // namespace weightcast
