// How a call is cut into chunks, and where a chunk lies in its owner's ring.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/core/window.hpp"

namespace fanfold::protocol {

/// One choice, as its server sees it. A list keeps the choices of a token together and in order.
struct alignas(16) Entry {
  std::int32_t row;
  /// The choice's weight or value. The server overwrites it when a value travels back.
  float value;
  /// Within the chunk.
  std::uint16_t token;
  std::uint16_t column;
  /// In a fold, the row of the slot that takes the token's partial. Set on the last entry only.
  std::uint16_t partial;
  bool first;
  bool last;
};

/// One addend of the owner's final sum for a token.
struct alignas(16) Addend {
  /// Null if the token has no rows.
  const std::byte* from;
  float weight;
  std::uint16_t token;
  bool last;
};

/// What the tuning table says about cutting. All ranks hold the same values.
struct Cutting {
  /// The most that any rank has.
  std::int32_t workers;
  /// Items to keep ready for every four workers, so that they rarely wait.
  std::int32_t slack;
  std::int32_t least_slots;
  std::int32_t most_slots;
  /// Rows that a worker should move for each signal it sends.
  std::int32_t item_bytes;
  /// The same when all ranks lend their rows, so that little passes through the ring.
  std::int32_t lent_item_bytes;
  /// Fill and drain are cut this much finer than serving, since servers wait for their last part.
  std::int32_t part_split;
};

struct Shape {
  int num_ranks;
  int max_tokens;
  int top_k;
  /// The pitch of rows in the ring.
  int row_bytes;
  /// The rows of a slot that one token may take.
  int slot_rows;
  bool all_lend;
};

struct Geometry {
  std::int64_t ring_at;
  int top_k;
  int chunk_tokens;
  int num_slots;
  /// Rounds between posting a chunk and serving it.
  int lag;
  /// Lists that each server gets of one chunk.
  int shares;
  /// Items that fill or drain one chunk.
  int parts;
  // Chunks have two sets of lists per slot, so the next is written while the last is being drained.
  int addends_at;
  int first_addends_at;
  int lists_bytes;
  int rows_bytes;

  [[nodiscard]] FANFOLD_HD int slot(int chunk) const { return chunk % num_slots; }

  [[nodiscard]] FANFOLD_HD std::byte* lists(Window* owner, int chunk) const {
    return owner->at(ring_at) + static_cast<std::ptrdiff_t>(chunk % (2 * num_slots)) * lists_bytes;
  }
  [[nodiscard]] FANFOLD_HD Entry* entries(Window* owner, int chunk) const {
    return reinterpret_cast<Entry*>(lists(owner, chunk));
  }
  [[nodiscard]] FANFOLD_HD Addend* addends(Window* owner, int chunk) const {
    return reinterpret_cast<Addend*>(lists(owner, chunk) + addends_at);
  }
  /// Each token's first addend, then the number of addends, then the number of entries.
  [[nodiscard]] FANFOLD_HD std::int32_t* first_addends(Window* owner, int chunk) const {
    return reinterpret_cast<std::int32_t*>(lists(owner, chunk) + first_addends_at);
  }
  [[nodiscard]] FANFOLD_HD std::byte* rows(Window* owner, int chunk) const {
    return owner->at(ring_at) + std::ptrdiff_t{2} * num_slots * lists_bytes +
           static_cast<std::ptrdiff_t>(slot(chunk)) * rows_bytes;
  }
};

inline constexpr int kLeastSlots = 2;
inline constexpr int kLeastItemBytes = 24 << 10;
/// Covers the last two words of `first_addends`, and alignment.
inline constexpr int kSlotOverheadBytes = 4 * kLineBytes;

/// Both sets of lists of one token.
FANFOLD_HD constexpr int list_bytes_per_token(int top_k) {
  return 2 * static_cast<int>(top_k * sizeof(Entry) + (top_k + kMaxAddends) * sizeof(Addend) + 4);
}

// A ring always holds kLeastSlots tokens: half of it is kept for their lists and half for their
// rows.

constexpr bool ring_holds_lists(std::int64_t ring_bytes, int top_k) {
  return list_bytes_per_token(top_k) + kSlotOverheadBytes <= ring_bytes / kLeastSlots / 2;
}

/// Wider rows take several launches.
constexpr std::int64_t widest_ring_row(std::int64_t ring_bytes, int slot_rows) {
  return ring_bytes / kLeastSlots / 2 / slot_rows / kLineBytes * kLineBytes;
}

/// Depends only on what ranks share, so all of them cut alike.
FANFOLD_HD Geometry cut(const Shape& shape, const Cutting& cutting, int ring_bytes) {
  const int ranks = shape.num_ranks;
  const int top_k = most(shape.top_k, 1);
  const int slot_rows = most(shape.slot_rows, 1);
  const int token_bytes = list_bytes_per_token(top_k) + slot_rows * shape.row_bytes;

  // Half of the slots are being served at any time, and their items must occupy all workers.
  const int items = ceil_div(cutting.workers * cutting.slack, 4);
  int slots = bounded(2 * ceil_div(items, ranks), cutting.least_slots, cutting.most_slots);
  slots = least(slots, ring_bytes / (token_bytes + kSlotOverheadBytes));
  const int shares = bounded(ceil_div(items, slots / 2 * ranks), 1, kMaxLists / ranks);

  const auto rows_in = [&](int num_bytes) {
    return bounded(num_bytes / most(shape.row_bytes, 1), 1, kMaxTopK);
  };
  const auto chunk_for = [&](int item_bytes) {
    return least(rows_in(item_bytes) * shares * ranks, kMaxTopK) / top_k;
  };
  // A short call spreads over all slots, but not in items so small that signals are all they do.
  int tokens = most(ceil_div(shape.max_tokens, slots), chunk_for(kLeastItemBytes));
  tokens = least(tokens, chunk_for(shape.all_lend ? cutting.lent_item_bytes : cutting.item_bytes));
  tokens = least(tokens, (ring_bytes / slots - kSlotOverheadBytes) / token_bytes);
  tokens = bounded(tokens, 1, shape.max_tokens);

  Geometry geometry{};
  geometry.top_k = top_k;
  geometry.num_slots = slots;
  geometry.lag = slots / 2;
  geometry.shares = least(shares, tokens);
  geometry.chunk_tokens = tokens / geometry.shares * geometry.shares;
  tokens = geometry.chunk_tokens;
  const int parts = least(ceil_div(cutting.part_split * ranks * geometry.shares * slot_rows, top_k),
                          ceil_div(tokens * slot_rows, rows_in(kLeastItemBytes)));
  geometry.parts = ceil_div(tokens, ceil_div(tokens, parts));
  geometry.addends_at = tokens * top_k * static_cast<int>(sizeof(Entry));
  geometry.first_addends_at =
      geometry.addends_at + tokens * (top_k + kMaxAddends) * static_cast<int>(sizeof(Addend));
  geometry.lists_bytes = round_up(geometry.first_addends_at + (tokens + 2) * 4, kLineBytes);
  geometry.rows_bytes = round_up(tokens * slot_rows * shape.row_bytes, kLineBytes);
  return geometry;
}

}  // namespace fanfold::protocol
