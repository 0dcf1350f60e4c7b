// Plans as Python holds them, and the options that make one.
#pragma once

#include <cstdint>
#include <optional>

#include "call.hpp"

namespace fanfold {

/// The fields of PlanSpec in plan.py.
struct PlanSpec {
  std::int64_t group;
  int rank;
  int num_ranks;
  Routing routing;
  PlanOptions options;

  /// Checks the options of a dispatch that plans `ids`. `given` is as in Group.dispatch.
  static PlanSpec of_options(const Member& member, const Tensor& ids, const nb::tuple& given);
  /// Checks that `plan` is one of `member`.
  static PlanSpec of_plan(const Member& member, nb::handle plan);
  static PlanSpec from_python(const nb::tuple& fields);
  [[nodiscard]] nb::object to_python() const;

  /// A plan fixes its options. Repeating them is harmless; changing them would go unnoticed.
  void require_unchanged(const nb::tuple& given) const;
  [[nodiscard]] Shape routing_shape() const { return {routing.num_tokens, routing.num_columns}; }
  [[nodiscard]] std::int64_t num_segments() const;
  /// The leading sizes of an array of `num_rows` rows.
  [[nodiscard]] Shape row_shape(std::int64_t num_rows) const;
};

/// What a Python Plan has in `_native`, which spares each call a reading of its spec.
struct NativePlan {
  PlanSpec spec;
  Plan plan;
  nb::object storage;
  /// None without a placement.
  nb::object table;
  /// Where the storage was allocated, if that is known.
  std::optional<Stream> stream;
  std::uint64_t capture;
};

/// The table of the placement among a dispatch's options, or None.
nb::object table_of(const nb::tuple& options);
/// The leading sizes of the rows of `plan`, which `PlanSpec::of_plan` has accepted.
Shape row_shape_of(nb::handle plan);

/// Holds the tensors of `plan`, which `PlanSpec::of_plan` has accepted.
const Plan& admit_plan(Call& call, const Member& member, nb::handle plan, bool is_compiled);
/// Holds a placement's table, unless it is None, and gives its address.
const std::int32_t* admit_table(Call& call, const nb::object& table);
/// A Python Plan.
nb::object wrap_plan(NativePlan made);

/// Where `tokens_per_expert`, `offsets` and `num_dropped` lie in a plan's storage.
nb::tuple field_offsets(const PlanSpec& spec);

}  // namespace fanfold
