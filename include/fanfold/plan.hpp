// Which tokens go where.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace fanfold {

namespace net {
class SendCounts;
}

enum class RoutingKind : std::uint8_t {
  /// [num_tokens, num_columns] expert ids. -1 means no expert; a repeated id gives a row each time.
  kInt32Ids,
  kInt64Ids,
  /// [num_tokens, num_experts] bytes, non-zero where the token chose the expert.
  kMap,
};

struct Routing {
  RoutingKind kind = RoutingKind::kInt32Ids;
  /// Contiguous.
  const void* data = nullptr;
  std::int64_t num_tokens = 0;
  /// Top-k for ids, `num_experts` for a map.
  std::int64_t num_columns = 0;
  /// Over all ranks. Without a placement, each rank hosts an equal run of consecutive experts.
  std::int64_t num_experts = 0;
};

enum class Layout : std::uint8_t {
  /// A segment per local expert, with a row per choice: by source rank, then token, then choice.
  kByExpert,
  /// One segment, with a row per token that chose any local expert: by source rank, then token.
  kByToken,
  /// As kByExpert, but each segment has `capacity` rows of its own, whatever it holds.
  kStrided,
};

enum class Overflow : std::uint8_t {
  kRaise,
  /// Keep the first `capacity` rows.
  kDrop,
};

/// Which expert each slot of each rank holds. An expert's slots take its choices in turn.
struct Placement {
  /// From `placement_table`, copied to the group's device. It must outlive the plans that use it.
  const std::int32_t* table = nullptr;
  /// Over all ranks, which have equally many.
  std::int64_t num_slots = 0;
  /// From `placement_table`. Ranks compare it.
  std::uint64_t fingerprint = 0;
};

struct PlacementTable {
  std::vector<std::int32_t> words;
  std::uint64_t fingerprint;
};

/// `slots` has each slot's expert or -1, rank after rank. Every expert needs a slot.
PlacementTable placement_table(std::span<const std::int64_t> slots, std::int64_t num_experts);

struct PlanOptions {
  /// Each segment is padded with zero rows to a multiple of this.
  std::int64_t pad_multiple = 1;
  /// Rows that this rank has room for. Without it, planning waits for the exact number.
  std::optional<std::int64_t> capacity = std::nullopt;
  Overflow on_overflow = Overflow::kRaise;
  Layout layout = Layout::kByExpert;
  /// With one, a segment is a slot.
  Placement placement = {};
};

/// The record of one routing, made by Group::plan in storage that the caller owns. It never
/// changes. The pointers lead into that storage, so on a GPU they are device pointers in stream
/// order.
class Plan {
 public:
  [[nodiscard]] std::int64_t num_tokens() const { return routing_.num_tokens; }
  [[nodiscard]] std::int64_t num_columns() const { return routing_.num_columns; }
  /// The most choices that a token has on any rank. Only a plan without a capacity knows it.
  [[nodiscard]] std::optional<int> max_top_k() const { return max_top_k_; }
  /// The rows of this rank's arrays: those that it has room for, or else those that it receives.
  [[nodiscard]] std::int64_t num_rows() const { return num_rows_; }
  [[nodiscard]] int num_segments() const;
  /// [num_segments] rows in each segment, without padding or dropped rows.
  [[nodiscard]] const std::int64_t* tokens_per_expert() const;
  /// [num_segments] the end of each padded segment.
  [[nodiscard]] const std::int32_t* offsets() const;
  /// How many rows Overflow::kDrop dropped on this rank.
  [[nodiscard]] const std::int64_t* num_dropped() const;

 private:
  friend struct PlanAccess;
  Plan() = default;

  std::uint64_t group_id_ = 0;
  int num_ranks_ = 0;
  int rank_ = 0;
  /// Room for each owner's choices, if the plan may serve the direct path.
  int direct_choices_ = 0;
  bool crosses_ = false;
  std::shared_ptr<const net::SendCounts> send_counts_;
  Routing routing_;
  PlanOptions options_;
  void* storage_ = nullptr;
  std::int64_t num_rows_ = 0;
  std::optional<int> max_top_k_;
};

}  // namespace fanfold
