// Errors, grouped by what the caller does next. docs/errors.md gives the state that each leaves.
#pragma once

#include <stdexcept>
#include <string>

namespace weightcast {

/// The base of everything that weightcast throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument or a call is wrong. Fix the program or the command line.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A `config.json` is unknown, or cannot be sharded as asked.
class ModelError : public Error {
 public:
  using Error::Error;
};

/// A checkpoint cannot be read or written, or contradicts itself or its model.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// The members disagree on options or tensors. Thrown on every rank, with no weight touched.
class PlanError : public Error {
 public:
  using Error::Error;
};

/// The broadcaster is closed or its engine was dropped, so no update will ever open this gate.
class ClosedError : public Error {
 public:
  using Error::Error;
};

/// A rank's memory is released, or its weights were dropped. Wake it, or send a full update.
class AsleepError : public Error {
 public:
  using Error::Error;
};

/// A rank failed. Thrown on every rank that can still be reached; the update may be tried again.
class RankError : public Error {
 public:
  RankError(int rank, const std::string& what) : Error(what), rank_(rank) {}

  /// The rank to blame, which need not be the one that throws. It is -1 if joining fails before
  /// there are ranks.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  int rank_;
};

/// A hook or a layout threw an exception, whose text is in the message.
class HookError : public RankError {
 public:
  using RankError::RankError;
};

/// An engine's server could not be reached, or refused a request. The message has its reply.
class EngineError : public HookError {
 public:
  using HookError::HookError;
};

/// `check()` found weights that differ. The message names each tensor and rank.
class MismatchError : public RankError {
 public:
  using RankError::RankError;
};

/// The trainer's weights must not be served: they hold a NaN, a new infinity or a value that a cast
/// would overflow, they differ where an engine ties them, or they changed while they were sent.
class WeightsError : public RankError {
 public:
  using RankError::RankError;
};

/// A rank ran out of host memory, GPU memory or threads.
class OutOfMemoryError : public RankError {
 public:
  using RankError::RankError;
};

/// An invariant of the library does not hold. It is a bug, which another update will not cure.
class InternalError : public RankError {
 public:
  using RankError::RankError;
};

/// MPI, NCCL, UCX, CUDA, a store or a torch backend reported a failure.
class TransportError : public RankError {
 public:
  using RankError::RankError;
};

/// A bucket was damaged between its source and the rank to blame. Nothing was committed.
class ChecksumError : public TransportError {
 public:
  using TransportError::TransportError;
};

/// A rank has left, fell silent, or made no progress within the timeout.
class LostRankError : public RankError {
 public:
  using RankError::RankError;
};

/// This rank voted yes and never heard the decision. Its gate stays closed; others may have
/// resumed.
class InDoubtError : public LostRankError {
 public:
  using LostRankError::LostRankError;
};

/// The job went on without this rank's engine, whose gate is now closed for good.
class DroppedError : public LostRankError {
 public:
  using LostRankError::LostRankError;
};

}  // namespace weightcast
