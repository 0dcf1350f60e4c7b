// The storage of a plan, and the arithmetic that turns a choice into a row.
//
//   row = first_rows[segment] + tile_starts[tile of the token][segment] + the choice's ordinal
//
// A segment is an expert, or a whole rank in the layout by token. A tile is the run of tokens that
// one team numbers, so no team has to wait for another.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fanfold/plan.hpp"
#include "protocol/window.hpp"

namespace fanfold::protocol {

inline constexpr int kOrdinalBits = 18;
inline constexpr std::uint32_t kNoChoice = UINT32_MAX;
static_assert(kMaxExperts <= 1 << (32 - kOrdinalBits));

struct PlanSummary {
  /// The number of the call that made the plan.
  std::uint64_t call;
  std::int64_t num_dropped;
  /// The largest on any rank.
  std::int32_t top_k;
  std::int32_t max_tokens;
  PerRank<std::int32_t> capacities;
};

struct Route {
  /// -1 if the choice names no expert or its row was dropped.
  int rank;
  std::int32_t row;
};

struct RowRange {
  std::int32_t begin;
  std::int32_t end;
};

struct PlanView {
  PlanSummary* summary;
  // For the user, who may change them in place; workers read `padding` instead.
  std::int64_t* kept_rows;    // [local_segments]
  std::int32_t* offsets;      // [local_segments]
  RowRange* padding;          // [local_segments]
  std::int32_t* first_rows;   // [num_segments]
  std::int32_t* tile_starts;  // [num_tiles][num_segments]
  std::uint32_t* choices;     // [num_tokens][stride], as segment << kOrdinalBits | ordinal
  std::int32_t num_tokens;
  std::int32_t stride;
  /// The width of arrays that are shaped like the routing.
  std::int32_t num_columns;
  std::int32_t num_segments;
  std::int32_t local_segments;
  std::int32_t tile_shift;
  std::int32_t num_tiles;
  std::int32_t pad_multiple;
  bool from_map;

  [[nodiscard]] FANFOLD_HD std::uint32_t& choice(int token, int k) const {
    return choices[std::int64_t{token} * stride + k];
  }

  [[nodiscard]] FANFOLD_HD std::int32_t& tile_start(int tile, std::uint32_t segment) const {
    return tile_starts[std::int64_t{tile} * num_segments + segment];
  }

  /// Free of branches between its loads, so that several routes can be in flight at once.
  [[nodiscard]] FANFOLD_HD Route route(int token, int k) const {
    const std::uint32_t packed = k < stride ? choice(token, k) : kNoChoice;
    const std::uint32_t segment = packed == kNoChoice ? 0 : packed >> kOrdinalBits;
    const auto rank = static_cast<int>(segment / static_cast<std::uint32_t>(local_segments));
    const std::int64_t row = std::int64_t{first_rows[segment]} +
                             tile_start(token >> tile_shift, segment) +
                             (packed & ((1U << kOrdinalBits) - 1));
    const bool kept = row < summary->capacities[rank];
    return {kept && packed != kNoChoice ? rank : -1, static_cast<std::int32_t>(row)};
  }

  /// Where choice k of a token lies in an array that is shaped like the routing.
  [[nodiscard]] FANFOLD_HD int column(int token, int k) const {
    return from_map ? static_cast<int>(choice(token, k) >> kOrdinalBits) : k;
  }
};

struct PlanStorage {
  PlanView view;
  std::int64_t num_bytes;
};

/// Lays a plan out in `storage`, which may be null when only the size is wanted.
inline PlanStorage lay_out_plan(const Routing& routing, const PlanOptions& options, int num_ranks,
                                void* storage) {
  constexpr int kWantedTiles = 16;
  constexpr int kLeastTileChoices = 2048;
  constexpr int kMostTileChoices = 1 << (kOrdinalBits - 1);

  PlanView view{};
  view.from_map = routing.kind == RoutingKind::kMap;
  view.num_tokens = static_cast<std::int32_t>(routing.num_tokens);
  view.num_columns = static_cast<std::int32_t>(routing.num_columns);
  view.num_segments =
      options.layout == Layout::kByToken ? num_ranks : static_cast<int>(routing.num_experts);
  view.local_segments = view.num_segments / num_ranks;
  view.stride = view.from_map ? least(view.num_segments, kMaxTopK) : view.num_columns;
  view.pad_multiple = static_cast<std::int32_t>(options.pad_multiple);

  const int stride = most(view.stride, 1);
  const int tile_tokens = bounded(ceil_div(view.num_tokens, kWantedTiles),
                                  kLeastTileChoices / stride, kMostTileChoices / stride);
  while (1 << view.tile_shift < tile_tokens) ++view.tile_shift;
  view.num_tiles = most(ceil_div(view.num_tokens, 1 << view.tile_shift), 1);

  std::int64_t end = 0;
  const auto place = [&]<class T>(T*& array, std::int64_t count) {
    if (storage != nullptr) array = reinterpret_cast<T*>(static_cast<std::byte*>(storage) + end);
    end += round_up<std::int64_t>(count * static_cast<std::int64_t>(sizeof(T)), 16);
  };
  place(view.summary, 1);
  place(view.kept_rows, view.local_segments);
  place(view.offsets, view.local_segments);
  place(view.padding, view.local_segments);
  place(view.first_rows, view.num_segments);
  place(view.tile_starts, std::int64_t{view.num_tiles} * view.num_segments);
  place(view.choices, std::int64_t{view.num_tokens} * view.stride);
  return {view, end};
}

}  // namespace fanfold::protocol
