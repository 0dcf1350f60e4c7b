#include "fanfold/plan.hpp"

#include "runtime/rank.hpp"

namespace fanfold {

int Plan::num_segments() const { return Rank::view_of(*this).local_segments; }
const std::int64_t* Plan::tokens_per_expert() const { return Rank::view_of(*this).kept_rows; }
const std::int32_t* Plan::offsets() const { return Rank::view_of(*this).offsets; }
const std::int64_t* Plan::num_dropped() const { return &Rank::view_of(*this).summary->num_dropped; }

}  // namespace fanfold
