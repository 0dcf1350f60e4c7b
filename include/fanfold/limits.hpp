// What fanfold accepts. Anything beyond is refused before a row moves.
#pragma once

#include <cstdint>

namespace fanfold {

/// In one domain, whose ranks map each other's memory.
inline constexpr int kMaxRanks = 72;
/// In all domains together.
inline constexpr int kMaxGroupRanks = 2048;
inline constexpr int kMaxExperts = 16384;
/// Choices of one token.
inline constexpr int kMaxTopK = 1024;
/// Arrays in one dispatch.
inline constexpr int kMaxPayloads = 8;
inline constexpr int kMaxAddends = 2;
inline constexpr int kMaxPadMultiple = 65536;
/// Choices of one rank's tokens together, and rows on one rank. One more token still fits 32 bits.
inline constexpr std::int64_t kMaxRows = INT32_MAX - kMaxTopK;
inline constexpr std::int64_t kMaxRowBytes = std::int64_t{1} << 30;

inline constexpr std::int64_t kMinWindowBytes = std::int64_t{400} << 10;
inline constexpr std::int64_t kDefaultWindowBytes = std::int64_t{64} << 20;
inline constexpr std::int64_t kMaxWindowBytes = std::int64_t{32} << 30;

}  // namespace fanfold
