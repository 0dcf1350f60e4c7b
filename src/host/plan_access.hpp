// The inside of a Plan.
#pragma once

#include "fanfold/plan.hpp"
#include "protocol/plan/plan_view.hpp"

namespace fanfold {

struct PlanAccess {
  static Plan make(std::uint64_t group_id, const protocol::PlanShape& shape, void* storage) {
    Plan plan;
    plan.group_id_ = group_id;
    plan.routing_ = shape.routing;
    plan.options_ = shape.options;
    plan.rank_ = shape.rank;
    plan.num_ranks_ = shape.num_ranks;
    plan.direct_choices_ = shape.direct_choices;
    plan.crosses_ = shape.crosses;
    plan.storage_ = storage;
    const bool is_strided = shape.options.layout == Layout::kStrided;
    plan.num_rows_ =
        shape.options.capacity.value_or(0) * (is_strided ? view(plan).local_segments : 1);
    return plan;
  }

  static protocol::PlanShape shape(const Plan& plan) {
    return {plan.routing_,   plan.options_,        plan.rank_,
            plan.num_ranks_, plan.direct_choices_, plan.crosses_};
  }
  static protocol::PlanView view(const Plan& plan) {
    return protocol::lay_out_plan(shape(plan), plan.storage_).view;
  }
  static std::uint64_t group_id(const Plan& plan) { return plan.group_id_; }
  static std::shared_ptr<const net::SendCounts>& send_counts(Plan& plan) {
    return plan.send_counts_;
  }
  static const auto& send_counts(const Plan& plan) { return plan.send_counts_; }
  static void set_sizes(Plan& plan, std::int64_t num_rows, int max_top_k) {
    plan.num_rows_ = num_rows;
    plan.max_top_k_ = max_top_k;
  }
};

}  // namespace fanfold
