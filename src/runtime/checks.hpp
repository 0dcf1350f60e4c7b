// What one rank can tell is wrong with its arguments. Each check throws std::invalid_argument.
#pragma once

#include <cstdint>
#include <span>

#include "fanfold/group.hpp"

namespace fanfold {

void check_group(int num_ranks, const GroupOptions& options);
void check_routing(const Routing& routing, int num_ranks);
void check_plan_options(const PlanOptions& options);
void check_formats(std::span<const RowFormat> formats);
/// `from_rows` and `to_rows` are the rows that the call reads and writes.
void check_payload(const Payload& payload, std::int64_t from_rows, std::int64_t to_rows);
void check_summable(const Payload& payload);

}  // namespace fanfold
