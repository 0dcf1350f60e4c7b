// The calls that move rows, on tensors. Group in group.py documents their arguments.
#pragma once

#include <cstdint>
#include <optional>

#include "member.hpp"

namespace fanfold {

/// How a call stands to autograd and to torch.compile.
struct Mode {
  /// Whether rows that no token owns are zeroed.
  bool zeroes;
  /// Whether there will be a backward call, which needs this one's number.
  bool is_tracked;
  /// None, or a tensor for `Lineage::forward`.
  nb::handle forward;
  /// In a backward call, which array of the forward call it concerns.
  std::optional<int> array;
  /// In compiled code, the size that the graph expects of a new plan's storage.
  std::optional<std::int64_t> storage_bytes;

  explicit Mode(const nb::tuple& fields);
};

/// Returns the outputs, the plan, the call's number and the copy of the global scale. The outputs
/// are the rows of each array, then the values, then the scales of quantised rows.
nb::tuple dispatch(Member& member, const nb::list& arrays, nb::handle route,
                   const nb::tuple& options, nb::handle values, const nb::tuple& quantising,
                   nb::handle defer, const nb::tuple& mode);
/// Returns the sums, the values that came back and the call's number.
nb::tuple combine(Member& member, nb::handle rows, nb::handle plan, nb::handle weights,
                  nb::handle values, const nb::list& addends, nb::handle invariant, nb::handle into,
                  nb::handle defer, const nb::tuple& mode);
/// Returns the gradients of a weighted combine's rows and weights.
nb::tuple combine_backward(Member& member, nb::handle gradient, nb::handle plan, nb::handle rows,
                           nb::handle weights, const nb::tuple& mode);

/// Plans `ids` with the options of `plan`, and moves no rows. It is for benchmarks.
void plan_again(Member& member, nb::handle ids, nb::handle plan);

// These two only check, and take outlines in place of tensors.

void check_dispatch(const Member& member, const nb::list& arrays, nb::handle route,
                    const nb::tuple& options, nb::handle values, const nb::tuple& quantising);
void check_combine(const Member& member, nb::handle rows, nb::handle plan, nb::handle weights,
                   nb::handle values, const nb::list& addends);

}  // namespace fanfold
