// What one rank can tell is wrong with its arguments. Each check throws std::invalid_argument.
#pragma once

#include "common/topology.hpp"
#include "fanfold/group.hpp"
#include "host/exchange.hpp"

namespace fanfold {

void check_topology(const Topology& topology);
void check_group(int num_ranks, const GroupOptions& options);
void check_planning(const Routing& routing, const PlanOptions& options, int num_ranks);
/// What can be said of an exchange before its plan exists.
void check_formats(const Exchange& exchange, Layout layout);
void check_exchange(const Exchange& exchange, const Plan& plan, Layout layout);

}  // namespace fanfold
