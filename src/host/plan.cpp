#include "fanfold/plan.hpp"

#include <algorithm>
#include <bit>

#include "host/checks.hpp"
#include "host/plan_access.hpp"
#include "protocol/core/areas.hpp"

namespace fanfold {

std::int64_t most_plan_bytes(const Routing& routing, const PlanOptions& options, int num_ranks,
                             int domain_size, std::int64_t window_bytes) {
  check_group(num_ranks, {.window_bytes = window_bytes, .domain_size = domain_size});
  check_planning(routing, options, num_ranks);
  // No smaller count has more tiles than a power of two. A small batch has parts of its own.
  protocol::PlanShape shape{routing, options, 0, num_ranks, 0, domain_size < num_ranks};
  shape.routing.num_tokens =
      std::min<std::int64_t>(std::bit_ceil<std::uint64_t>(routing.num_tokens), kMaxRows);
  const std::int64_t in_tiles = protocol::lay_out_plan(shape, nullptr).num_bytes;
  if (shape.crosses) return in_tiles;
  shape.direct_choices = protocol::Areas(window_bytes, num_ranks).max_choices();
  shape.routing.num_tokens = std::min<std::int64_t>(routing.num_tokens, shape.direct_choices);
  return std::max(in_tiles, protocol::lay_out_plan(shape, nullptr).num_bytes);
}

int Plan::num_segments() const { return PlanAccess::view(*this).local_segments; }
const std::int64_t* Plan::tokens_per_expert() const { return PlanAccess::view(*this).kept_rows; }
const std::int32_t* Plan::offsets() const { return PlanAccess::view(*this).offsets; }
const std::int64_t* Plan::num_dropped() const {
  return &PlanAccess::view(*this).summary->num_dropped;
}

}  // namespace fanfold
