// Seats, members and views for the tests of this folder.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/text.hpp"
#include "base/throws.hpp"
#include "membership/manifests.hpp"
#include "weightcast/error.hpp"

namespace weightcast::membership {

inline Member trainer(int rank = 0, int size = 1, int engines = 1) {
  return {.host = "t", .seat = {std::nullopt, rank, size, engines}};
}

inline Member engine(int number, int rank = 0, int size = 1) {
  return {.host = "e", .seat = {number, rank, size}, .engine_number = number};
}

/// The same process, coming over from an earlier trainer.
inline Member returning(Member member) {
  member.seat.is_returning = true;
  return member;
}

/// A packed manifest of one whole vector, for either side.
inline Bytes manifest_of(const std::string& name = "w", std::int64_t length = 4) {
  return pack_manifest({{{{name, DType::int8, {length}}, Box::whole({length})}}, {{name}}});
}

/// A view of one engine, whose ranks begin at `first`.
inline View engine_view(int first, int number, int size = 1, const Bytes& wants = manifest_of()) {
  View view;
  for (int rank = 0; rank < size; ++rank) {
    view.add(first + rank, engine(number, rank, size), std::nullopt, wants);
  }
  return view;
}

/// Rank 0 is the trainer, ranks 1 and 2 are engine 0, and rank 3 is engine 1.
inline View small_job() {
  View view = engine_view(1, 0, 2);
  view.transport = Transport::mpi;
  view.add(0, trainer(), manifest_of(), std::nullopt);
  view.add(3, engine(1), std::nullopt, manifest_of());
  return view;
}

}  // namespace weightcast::membership
