// Limits on input, as the manual states them, and constants that several folders share.
#pragma once

#include <cstdint>

namespace weightcast {

inline constexpr std::int64_t kMaxConfigBytes = std::int64_t{1} << 20;
inline constexpr std::int64_t kMaxConfigNumber = std::int64_t{1} << 24;
inline constexpr std::int64_t kMaxModelTensors = 1'000'000;
inline constexpr std::int64_t kMaxModelElements = std::int64_t{1} << 48;

/// The most JSON in one safetensors file's header, and in an index.
inline constexpr std::int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr std::int64_t kMaxCheckpointTensors = 1'000'000;

inline constexpr int kMaxRanks = 1 << 20;  ///< on either side
inline constexpr int kMaxRingSlots = 256;
inline constexpr std::int64_t kMinBucketBytes = 8;  ///< the widest element
inline constexpr std::int64_t kMaxBucketBytes = std::int64_t{1} << 30;

/// `forecast` plans a whole job in one process, and these limits bound its time and memory.
inline constexpr int kMaxForecastRanks = 1 << 15;  ///< on both sides together
inline constexpr std::int64_t kMaxForecastShards = 6'000'000;
inline constexpr std::int64_t kMaxForecastShardPieces = 16'000'000;
inline constexpr std::int64_t kMaxForecastBucketRanks = 500'000'000;

/// Runs start at multiples of this in a bucket, so that a GPU can use its widest accesses.
inline constexpr std::int64_t kRunAlignment = 16;
/// An NCCL channel is one thread block, and moves about 14 GB/s over a network. So a peer needs
/// four to fill a NIC of 400 Gbit/s, and more to catch up after a wait.
inline constexpr int kNcclChannelsPerNetPeer = 8;
/// What NCCL gives a peer on the same node that no NVLink reaches. Each NVLink is worth as many.
inline constexpr int kNcclChannelsOverPcie = 2;
/// Each channel costs GPU memory for every peer on the same node.
inline constexpr int kMostNcclChannels = 16;
/// The side of a square of weights that share one FP8 scale.
inline constexpr std::int64_t kFp8BlockSide = 128;

}  // namespace weightcast
