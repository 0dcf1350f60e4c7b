// One launch, as the host describes it and as a team of workers holds it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "fanfold/payload.hpp"
#include "protocol/core/areas.hpp"
#include "protocol/core/status.hpp"
#include "protocol/plan/plan_view.hpp"
#include "protocol/ring/geometry.hpp"
#include "protocol/ring/schedule.hpp"

namespace fanfold::protocol {

enum class Operation : std::uint8_t {
  kPlan,
  kFanOut,
  kFold,
  /// A fan-out that weights each row and returns its dot product with a row of the forward pass.
  kScale,
  kReject,
};

/// The halves of a direct call that a launch runs.
enum class Phase : std::uint8_t { kWhole, kSend, kReceive };

/// The columns of one payload that a launch moves.
struct Columns {
  const std::byte* from;
  std::byte* to;
  std::int64_t from_pitch;
  /// Also the pitch of an input that a peer lends.
  std::int32_t to_pitch;
  std::int32_t num_bytes;
  /// Within a row of the ring.
  std::int32_t ring_offset;
  WordLayout layout;
};

struct Call {
  /// Filled in by the host as far as it knows.
  Header header;
  Operation operation;
  DType dtype;
  bool bulk_copies;
  bool lends;
  /// Whether the launch is one of `run_direct`.
  bool tries_direct;
  /// Whether the plan is still to be made.
  bool plans;
  Phase phase;
  /// Within the domain, whose first rank has the number `first_rank` in the group.
  std::int32_t rank;
  std::int32_t num_ranks;
  std::int32_t first_rank;
  std::int32_t num_teams;
  std::int32_t team_size;
  /// For the back end: each worker's share of its team's fast memory.
  std::int32_t stage_bytes;
  Window* window;
  Areas areas;
  Status* status;
  std::int32_t* mask;
  std::int64_t* waited_ns;
  /// Differs between any two launches of a rank.
  std::uint64_t launch;
  std::uint64_t timeout_ns;
  PlanView plan;
  /// The rows in this rank's arrays.
  std::int32_t num_rows;

  // Planning
  RoutingKind routing_kind;
  bool reports_rows;
  const void* routing;
  std::int32_t num_experts;
  std::int64_t* rows_per_expert;

  // Moving rows
  std::int32_t num_payloads;
  std::array<Columns, kMaxPayloads> payloads;
  std::int32_t ring_pitch;
  /// For WordLayout::kColumns, the rows that a column holds.
  std::int32_t column_rows;
  Cutting cutting;
  /// The most bytes of partials for which a fold takes the direct path.
  std::int64_t direct_limit;
  /// Unless kNone, the first two payloads are the elements and scales made of the first input.
  Quantisation quantisation;
  std::int32_t num_elements;
  const float* global_scale;
  bool invariant;
  std::int32_t num_addends;
  std::array<const std::byte*, kMaxAddends> addends;
  /// Shaped like the routing: what travels with each choice, and what comes back.
  const float* choice_values;
  float* returned_values;
  /// An earlier launch left a partial result in `returned_values`.
  bool adds_returned;
  /// One per row: where a fan-out puts the values, and where a fold takes them from.
  float* delivered_values;
  const float* row_values;
  /// For kScale, laid out like its output.
  const std::byte* forward_rows;
  /// Whether the rows past each segment's padding are zeroed too.
  bool zeroes_unused;
  /// For a fused launch, whose header is that of the planning until it falls back to the ring.
  std::uint64_t row_routing_field;
  /// See Lineage.
  std::uint64_t* number_out;
  const std::uint64_t* forward_number;

  [[nodiscard]] FANFOLD_HD bool is_fused() const { return plans && num_payloads > 0; }

  /// Payloads that exist only once the owner has made them.
  [[nodiscard]] FANFOLD_HD int num_made() const {
    return quantisation == Quantisation::kNone ? 0 : 2;
  }
};

struct Launch {
  Call call;
  /// If `call.lends`, each peer's address of the first input.
  PerRank<const std::byte*> lent_as;
};

/// Shared by the workers of one team. They only read it once the headers have met.
struct Context {
  Call call;
  PerRank<Window*> windows;
  /// Each rank's first input, if it can be read in place. This rank's own always can.
  PerRank<const std::byte*> lent;
  PerRank<std::int32_t> num_tokens;
  PerRank<bool> masked;
  /// The number of this call.
  std::uint64_t number;
  Geometry geometry;
  Schedule schedule;
  // What the team's first worker found out for the others.
  int max_tokens;
  int ticket;
  int part;
  bool is_open;
  bool proceeds;
  /// Whether all ranks chose this rank's path.
  bool same_path;
  bool uses_ring;
  bool is_last;
  bool has_room;
  bool intrudes;

  [[nodiscard]] FANFOLD_HD State& state() const { return call.window->state; }
  [[nodiscard]] FANFOLD_HD const PerRank<Header>& headers() const {
    return call.window->headers[number % 2];
  }
};

}  // namespace fanfold::protocol
