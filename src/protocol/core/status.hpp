// What a rank's workers and its host tell each other. It lies in host memory.
#pragma once

#include <array>
#include <cstdint>

#include "fanfold/limits.hpp"

namespace fanfold::protocol {

enum class FaultKind : std::uint32_t {
  kNone,
  /// `peer` has `values[1]` in header field `detail`, where this rank has `values[0]`.
  kMismatch,
  kRejected,
  /// `peer` sends no values, and another rank wants them.
  kMissingValues,
  /// Token `detail` of `peer` has id `values[0]`, and there are `values[1]` experts.
  kBadId,
  /// Token `detail` of `peer` has more than kMaxTopK choices.
  kTooManyChoices,
  /// `peer` has a global scale with the bits `values[0]`.
  kBadScale,
  /// `peer` needs `values[0]` rows and has room for `values[1]`; in one segment, if `detail`.
  kOverflow,
  /// In a group that masks, the call cannot take the direct path.
  kNotDirect,
  /// `peer` stopped. `values` has a bit for each rank that did not answer the liveness probe.
  kTimeout,
  kCancelled,
  /// Two launches of `peer` ran at once.
  kOverlap,
  /// A graph has captured the send of a deferred call, and not its receive.
  kSplitCapture,
  /// The network brings nothing from `peer`, which is kUnknownRank if there is no telling.
  kUnreachable,
  /// `peer` replays another call than this rank.
  kOutOfStep,
  /// Only in an alarm: `peer` has left the whole fault in the window.
  kRelayed,
};

inline constexpr int kUnknownRank = -1;

struct Fault {
  FaultKind kind;
  std::int32_t peer;
  std::int32_t detail = 0;
  std::array<std::uint64_t, 2> values = {};
  /// The rank that found it, which is "this rank" above.
  std::int32_t finder = 0;
};

struct Status {
  /// Set, with release order, once `fault` is whole.
  std::uint32_t faulted;
  /// Set by the host to end all waits.
  std::uint32_t cancelled;
  /// Set when the peer is masked for timing out, until the host has reported it.
  std::array<std::uint32_t, kMaxRanks> timed_out;
  Fault fault;
  /// Of the last plan without a capacity.
  std::int64_t num_rows;
  std::int32_t max_top_k;

  // Across domains.

  /// Set by the host when it gives up on the network, after `lost_peer`.
  std::uint32_t link_lost;
  std::int32_t lost_peer;
  /// Changes with each task, and is odd while a call has begun and not ended.
  std::uint32_t progress;
};

}  // namespace fanfold::protocol
