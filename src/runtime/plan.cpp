#include "fanfold/plan.hpp"

#include "runtime/plan_access.hpp"

namespace fanfold {

int Plan::num_segments() const { return PlanAccess::view(*this).local_segments; }
const std::int64_t* Plan::tokens_per_expert() const { return PlanAccess::view(*this).kept_rows; }
const std::int32_t* Plan::offsets() const { return PlanAccess::view(*this).offsets; }
const std::int64_t* Plan::num_dropped() const { return &PlanAccess::view(*this).summary->num_dropped; }

}  // namespace fanfold
