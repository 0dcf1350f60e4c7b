// The window: the only memory of a rank that its peers write. A Window comes first, then the areas
// that areas.hpp lays out.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "common/portable.hpp"
#include "fanfold/limits.hpp"
#include "protocol/core/status.hpp"

namespace fanfold::protocol {

inline constexpr int kMaxSlots = 32;
/// Lists that one chunk's choices are sorted into: one or more for each server.
inline constexpr int kMaxLists = 128;
inline constexpr int kLineBytes = 128;
static_assert(kMaxLists >= kMaxRanks);

template <class T>
using PerRank = std::array<T, kMaxRanks>;

/// Names one chunk of one call. Stamps are compared for equality, so nothing is cleared between
/// calls and wrap-around is harmless. The top bit tells a stamp from a signal that was never sent.
FANFOLD_HD std::uint64_t stamp_of(std::uint64_t call, int chunk = 0) {
  constexpr int kChunkBits = 20;
  const auto chunk_bits = static_cast<std::uint64_t>(chunk) & ((1U << kChunkBits) - 1);
  return std::uint64_t{1} << 63 | call << kChunkBits | chunk_bits;
}

/// Lies in the waiter's window and has one writer.
struct alignas(16) Signal {
  std::uint64_t stamp;
  /// In a post, the entries of the chunk that make up the list.
  std::int32_t begin;
  std::int32_t count;
};

/// What all ranks must share in a call, in the order in which differences are reported.
enum Field : int {
  kRejectionsField,
  kOperationField,
  kExpertsField,
  kPadMultipleField,
  kLayoutField,
  kPlacementField,
  kPlanField,
  kLineageField,
  kQuantisationField,
  kInvariantField,
  /// The format of the array whose width follows top-k.
  kRowRoutingField,
  kFirstFormatField,
  kRingPitchField = kFirstFormatField + kMaxPayloads,
  kNumFields,
};

/// The lineage field has `Lineage::forward` above this many bits. Those are zero in a forward call,
/// and else the array's index plus one.
inline constexpr int kLineageArrayBits = 8;

/// How a rank would move a call. Unless all say the same, the call goes through the ring.
enum class Path : std::uint8_t {
  kRing,
  /// Choices or rows went out with the header.
  kDirect,
  /// Choices and rows both did.
  kDirectFused,
  /// Weights did, and the partials follow.
  kDirectWeighted,
};

/// Every call sends every rank one, and uses no payload before it has read all of theirs.
struct alignas(16) Header {
  std::array<std::uint64_t, kNumFields> shared;
  /// Where the receiver can read the sender's first input in place, or null.
  const std::byte* lent;
  std::int32_t num_tokens;
  /// The most choices that a token of the sender has.
  std::int32_t top_k;
  /// What is wrong with the sender's input, the value that makes it so, and the first such token.
  FaultKind bad_input;
  std::int32_t bad_token;
  std::int64_t bad_value;
  /// When planning, the room that the sender has, and whether it drops what does not fit.
  std::int32_t capacity;
  bool drops;
  Path path;
  /// On a direct path, the choices per token in what was sent.
  std::uint8_t stride;
  /// On a direct path, whether tokens lie in the receiver's inbox or in the sender's outbox.
  bool pushed;
  bool wants_values;
  bool lacks_values;
};

/// A server's answer to the counts of a plan.
struct Reply {
  std::int64_t rows_needed;
  bool overflows;
};

/// What the workers of one rank share. It is device memory so that graph replays advance it.
struct State {
  /// Calls finished, and calls refused before they began.
  std::uint64_t calls;
  std::uint64_t rejections;
  /// The launch that is running, or 0.
  std::uint64_t launch;
  /// Planning: the complement of the first bad choice's index, so that 0 means none.
  std::uint64_t bad_choice;
  std::int32_t top_k;
  std::uint32_t failed;
  std::uint32_t teams_done;
  /// Moves while this rank waits in a group that masks, to show that it is alive.
  std::uint64_t heartbeat;
  /// For each hop of a direct call. A team's first ticket also tells which team came first.
  std::array<std::uint32_t, 2> hop_tickets;
  /// Across domains.
  std::uint32_t tasks_begun;
  alignas(kLineBytes) std::uint32_t tickets;
  alignas(kLineBytes) std::array<std::uint32_t, kMaxSlots> parts_done;
};

struct alignas(kLineBytes) Window {
  State state;
  PerRank<Window*> peers;
  /// For each hop of a direct call: the first team has decided how the call goes on.
  std::array<Signal, 2> decided;

  // Peers write all that follows.

  /// Non-zero once a rank has given up; see faults.hpp.
  alignas(kLineBytes) std::uint64_t alarm;
  PerRank<std::uint64_t> rejections;
  /// What each peer has learnt from other domains.
  PerRank<Fault> relayed;

  /// Two copies, chosen by call number, since a rank can be one call ahead of a peer.
  std::array<PerRank<Header>, 2> headers;
  std::array<PerRank<Signal>, 2> headers_sent;
  std::array<PerRank<Signal>, 2> partials_sent;
  /// The peer has stopped reading what this rank lent it.
  PerRank<Signal> returned;

  std::array<std::array<Signal, kMaxLists>, kMaxSlots> posted;
  std::array<std::array<Signal, kMaxLists>, kMaxSlots> done;

  /// Planning: each owner's count for each local segment, by segment and then owner.
  std::array<std::int32_t, kMaxExperts> counts;
  /// Planning: the first row that this owner has in each segment of each server.
  std::array<std::int32_t, kMaxExperts> first_rows;
  PerRank<Signal> counts_sent;
  PerRank<Reply> replies;
  PerRank<Signal> replies_sent;

  [[nodiscard]] FANFOLD_HD std::byte* at(std::int64_t offset) {
    return reinterpret_cast<std::byte*>(this) + offset;
  }
};

}  // namespace fanfold::protocol
