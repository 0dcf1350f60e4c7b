// The storage of a plan, and the arithmetic that turns a choice into a row.
//
// A choice has a key: its expert, or the expert's rank in the layout by token. Its number among
// this owner's choices of that key is its tile's start for the key plus its ordinal in the tile. A
// tile is the run of tokens that one team numbers, so no team has to wait for another. A key is one
// segment of rows, or with a placement several, which take its choices in turn. Then
//
//   row = first_rows[segment] + the choice's number in the segment
#pragma once

#include <cstddef>
#include <cstdint>

#include "fanfold/plan.hpp"
#include "protocol/core/window.hpp"

namespace fanfold::protocol {

inline constexpr int kOrdinalBits = 18;
inline constexpr std::uint32_t kNoChoice = UINT32_MAX;
inline constexpr std::uint8_t kNoServer = UINT8_MAX;
static_assert(kMaxExperts <= 1 << (32 - kOrdinalBits));

/// A key or a segment, and a number within it.
struct Place {
  std::uint32_t group;
  std::uint32_t number;

  [[nodiscard]] FANFOLD_HD std::uint32_t packed() const { return group << kOrdinalBits | number; }
  FANFOLD_HD static Place of(std::uint32_t packed) {
    return {packed >> kOrdinalBits, packed & ((1U << kOrdinalBits) - 1)};
  }
};

struct PlanSummary {
  /// The number of the call that made the plan.
  std::uint64_t call;
  std::int64_t num_dropped;
  /// The largest on any rank.
  std::int32_t top_k;
  std::int32_t max_tokens;
  bool has_rows;
  /// Whether servers have kept their owners' choices.
  bool is_direct;
  PerRank<bool> masked;
  PerRank<std::int32_t> num_tokens;
};

struct alignas(8) Route {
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
  std::int32_t* capacities;   // [ranks]
  std::int32_t* tile_starts;  // [num_tiles][num_keys]
  std::uint32_t* choices;     // [num_tokens][stride], key and ordinal
  // Only for the direct path.
  std::uint8_t* servers;          // [num_tokens][stride]
  std::int32_t* owners_rows;      // [local_segments][ranks], each owner's first row
  std::uint32_t* owners_choices;  // [ranks][direct_choices], segment and number
  /// Only across domains: every choice's route, worked out beforehand.
  Route* routes;
  /// Where each key's slots begin, with one more key for the empty slots and an end; then the
  /// slots.
  const std::int32_t* placement;
  std::int32_t rank;
  std::int32_t num_tokens;
  std::int32_t stride;
  /// The width of arrays that are shaped like the routing.
  std::int32_t num_columns;
  std::int32_t num_keys;
  std::int32_t num_segments;
  std::int32_t local_segments;
  std::int32_t tile_shift;
  std::int32_t num_tiles;
  std::int32_t pad_multiple;
  std::int32_t direct_choices;
  Layout layout;
  bool from_map;

  [[nodiscard]] FANFOLD_HD std::uint32_t& choice(int token, int k) const {
    return choices[std::int64_t{token} * stride + k];
  }

  [[nodiscard]] FANFOLD_HD std::int32_t& tile_start(int tile, std::uint32_t key) const {
    return tile_starts[std::int64_t{tile} * num_keys + key];
  }

  /// The scratch that a team needs to make the plan.
  [[nodiscard]] FANFOLD_HD int scratch_words(int team_size) const {
    return most(team_size * num_keys, num_segments);
  }

  /// The segment of a key's choice. Each owner begins with another slot, so remainders spread.
  [[nodiscard]] FANFOLD_HD Place in_segment(Place choice) const {
    if (placement == nullptr) return choice;
    const std::uint32_t first = placement[choice.group];
    const std::uint32_t count = placement[choice.group + 1] - first;
    const std::uint32_t slot = placement[num_keys + 2 + first + (choice.number + rank) % count];
    return {slot, choice.number / count};
  }

  /// Calls `take(segment, count)` for the segments that share a key's `total` choices.
  template <class Take>
  FANFOLD_WORK void share_out(int key, int total, Take take) const {
    if (placement == nullptr) return take(key, total);
    const auto share = [&](int shared_key, int choices_left) {
      const int first = placement[shared_key];
      const int count = placement[shared_key + 1] - first;
      FANFOLD_ROLLED
      for (int turn = 0; turn < count; ++turn) {
        take(placement[num_keys + 2 + first + (turn + rank) % count],
             ceil_div(choices_left - turn, count));
      }
    };
    share(key, total);
    if (key == 0) share(num_keys, 0);
  }

  /// The first row past those that a server's segment may use.
  [[nodiscard]] FANFOLD_HD std::int64_t limit(std::int64_t capacity, int local_segment) const {
    return layout == Layout::kStrided ? capacity * (local_segment + 1) : capacity;
  }

  /// Its loads do not hang on branches, so that several routes can be in flight at once.
  [[nodiscard]] FANFOLD_WORK Route route(int token, int k) const {
    const std::uint32_t packed = k < stride ? choice(token, k) : kNoChoice;
    Place place = Place::of(packed == kNoChoice ? 0 : packed);
    place.number += tile_start(token >> tile_shift, place.group);
    place = in_segment(place);
    const auto server = small_div(static_cast<int>(place.group), local_segments);
    const std::int64_t row = std::int64_t{first_rows[place.group]} + place.number;
    const bool kept =
        row < limit(capacities[server], static_cast<int>(place.group) - server * local_segments);
    return {kept && packed != kNoChoice ? server : -1, static_cast<std::int32_t>(row)};
  }

  /// As `route`, for a batch whose routes may have come from another domain.
  [[nodiscard]] FANFOLD_WORK Route known_route(int token, int k) const {
    return routes == nullptr ? route(token, k) : routes[token * stride + k];
  }

  /// Where choice k of a token lies in an array that is shaped like the routing.
  [[nodiscard]] FANFOLD_HD int column(int token, int k) const {
    return from_map ? static_cast<int>(Place::of(choice(token, k)).group) : k;
  }
};

struct PlanShape {
  Routing routing;
  PlanOptions options;
  int rank;
  int num_ranks;
  /// Zero unless the plan may serve the direct path.
  int direct_choices;
  /// Whether the ranks are in several domains.
  bool crosses = false;
};

struct PlanStorage {
  PlanView view;
  std::int64_t num_bytes;
  /// Where the user's arrays begin. The summary comes first.
  std::int64_t kept_rows_at;
  std::int64_t offsets_at;
};

/// Lays a plan out in `storage`, which may be null when only the sizes are wanted.
inline PlanStorage lay_out_plan(const PlanShape& shape, void* storage) {
  constexpr int kWantedTiles = 16;
  constexpr int kLeastTileChoices = 2048;
  constexpr int kMostTileChoices = 1 << (kOrdinalBits - 1);
  const auto& [routing, options, rank, num_ranks, direct_choices, crosses] = shape;

  PlanView view{};
  view.rank = rank;
  view.layout = options.layout;
  view.from_map = routing.kind == RoutingKind::kMap;
  view.placement = options.placement.table;
  view.num_tokens = static_cast<std::int32_t>(routing.num_tokens);
  view.num_columns = static_cast<std::int32_t>(routing.num_columns);
  view.num_keys =
      options.layout == Layout::kByToken ? num_ranks : static_cast<int>(routing.num_experts);
  view.num_segments = options.placement.num_slots == 0
                          ? view.num_keys
                          : static_cast<int>(options.placement.num_slots);
  view.local_segments = view.num_segments / num_ranks;
  view.stride = view.from_map ? least(view.num_keys, kMaxTopK) : view.num_columns;
  view.pad_multiple = static_cast<std::int32_t>(options.pad_multiple);
  view.direct_choices = direct_choices;

  const int stride = most(view.stride, 1);
  const int tile_tokens = direct_choices > 0
                              ? view.num_tokens
                              : bounded(ceil_div(view.num_tokens, kWantedTiles),
                                        kLeastTileChoices / stride, kMostTileChoices / stride);
  while (1 << view.tile_shift < tile_tokens) ++view.tile_shift;
  view.num_tiles = most(ceil_div(view.num_tokens, 1 << view.tile_shift), 1);

  std::int64_t end = 0;
  const auto place = [&]<class T>(T*& array, std::int64_t count) {
    if (storage != nullptr) array = reinterpret_cast<T*>(static_cast<std::byte*>(storage) + end);
    end += round_up<std::int64_t>(count * static_cast<std::int64_t>(sizeof(T)), 16);
  };
  const std::int64_t num_choices = std::int64_t{view.num_tokens} * view.stride;
  place(view.summary, 1);
  const std::int64_t kept_rows_at = end;
  place(view.kept_rows, view.local_segments);
  const std::int64_t offsets_at = end;
  place(view.offsets, view.local_segments);
  place(view.padding, view.local_segments);
  place(view.first_rows, view.num_segments);
  place(view.capacities, num_ranks);
  place(view.tile_starts, std::int64_t{view.num_tiles} * view.num_keys);
  place(view.choices, num_choices);
  if (crosses) place(view.routes, num_choices);
  if (direct_choices > 0) {
    place(view.servers, num_choices);
    place(view.owners_rows, view.num_segments);
    place(view.owners_choices, std::int64_t{num_ranks} * direct_choices);
  }
  return {view, end, kept_rows_at, offsets_at};
}

}  // namespace fanfold::protocol
