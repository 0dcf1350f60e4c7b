// How a direct call spreads a small batch over all workers: rows are cut into columns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/core/worker.hpp"

namespace fanfold::protocol {

/// Gives workers the items of one list after another, in round-robin order.
class TileIterator {
 public:
  /// Neighbours in the circle are in different teams, so that a few items reach many SMs.
  template <Signaller W>
  FANFOLD_WORK TileIterator(W& worker, const Context& context, int team, int num_teams)
      : next_(worker.index_in_team() * num_teams + team),
        num_workers_(context.call.team_size * num_teams) {}

  [[nodiscard]] FANFOLD_WORK int num_workers() const { return num_workers_; }

  template <class Take>
  FANFOLD_WORK void for_each(int count, Take take) {
    for (; next_ < count; next_ += num_workers_) take(next_);
    next_ -= count;
  }

 private:
  int next_;
  int num_workers_;
};

/// Some columns of some consecutive tokens of one batch.
struct Tile {
  int batch;
  int first_token;
  int num_tokens;
  int first_byte;
  int num_bytes;
};

struct Batches {
  int count;
  /// The most that any has.
  int num_tokens;
  int terms_per_token;
  int row_bytes;
};

/// Calls `take(tile)` for the worker's tiles, which are about one per worker if rows allow.
template <class Take>
FANFOLD_WORK void for_each_tile(TileIterator& tiles, const Batches& batches, Take take) {
  // A multiple of every block that is quantised, and worth a copy of its own.
  constexpr int kGrainBytes = 1024;
  const int rows = batches.count * batches.num_tokens;
  if (rows == 0 || batches.row_bytes == 0) return;
  const int wanted = tiles.num_workers();
  const int grains = ceil_div(batches.row_bytes, kGrainBytes);
  const int piece_grains = small_ceil_div(grains, most(small_div(wanted, rows), 1));
  const int pieces = small_ceil_div(grains, piece_grains);
  const int together = small_div(kMaxSparseRun, batches.terms_per_token);
  const int tokens =
      grains == 1 ? together : most(small_div(least(rows, together * wanted), wanted), 1);
  const int groups = small_ceil_div(batches.num_tokens, tokens);

  tiles.for_each(batches.count * groups * pieces, [&](int index) {
    const int group = small_div(index, pieces);
    const int first_token = small_div(group, batches.count) * tokens;
    const int first_byte = small_mod(index, pieces) * piece_grains * kGrainBytes;
    take(Tile{small_mod(group, batches.count), first_token,
              least(tokens, batches.num_tokens - first_token), first_byte,
              least(piece_grains * kGrainBytes, batches.row_bytes - first_byte)});
  });
}

/// Calls `take(i)` in one lane for each index below `count`.
template <Signaller W, class Take>
FANFOLD_WORK void for_each_word(W& worker, TileIterator& tiles, int count, Take take) {
  tiles.for_each(ceil_div(count, W::kLanes), [&](int step) {
    if (const int i = step * W::kLanes + worker.lane(); i < count) take(i);
  });
}

}  // namespace fanfold::protocol
