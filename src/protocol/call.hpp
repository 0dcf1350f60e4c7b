// One launch, as the host describes it and as a team of workers holds it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "fanfold/payload.hpp"
#include "protocol/geometry.hpp"
#include "protocol/plan_view.hpp"
#include "protocol/schedule.hpp"
#include "protocol/status.hpp"

namespace fanfold::protocol {

enum class Operation : std::uint8_t {
  kPlan,
  kFanOut,
  kFold,
  /// A fan-out that weights each row and returns its dot product with a row of the forward pass.
  kScale,
  kReject,
};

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
};

struct Call {
  /// Filled in by the host as far as it knows.
  Header header;
  Operation operation;
  DType dtype;
  bool bulk_copies;
  bool lends;
  std::int32_t rank;
  std::int32_t num_ranks;
  std::int32_t num_teams;
  std::int32_t team_size;
  Window* window;
  Status* status;
  /// Differs between any two launches of a rank.
  std::uint64_t launch;
  std::uint64_t timeout_ns;
  PlanView plan;
  /// The capacity when planning; otherwise the rows in this rank's arrays.
  std::int32_t num_rows;

  // Planning
  RoutingKind routing_kind;
  bool drops;
  bool reports_rows;
  const void* routing;
  std::int32_t num_experts;

  // Moving rows
  std::int32_t num_payloads;
  std::array<Columns, kMaxPayloads> payloads;
  std::int32_t ring_pitch;
  std::int32_t ring_bytes;
  Cutting cutting;
  std::int32_t experiment;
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
  PerRank<std::int32_t> num_chunks;
  /// The number of this call.
  std::uint64_t number;
  Geometry geometry;
  Schedule schedule;
  // What the team's first worker found out for the others.
  bool proceeds;
  bool is_last;
  bool poisons;
  bool intrudes;

  [[nodiscard]] FANFOLD_HD State& state() const { return call.window->state; }
  [[nodiscard]] FANFOLD_HD const PerRank<Header>& headers() const {
    return call.window->headers[number % 2];
  }
};

}  // namespace fanfold::protocol
