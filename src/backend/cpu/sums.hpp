// The CPU's arithmetic on rows, compiled for several vector widths and chosen at load time.
#pragma once

#include <span>

#include "protocol/core/worker.hpp"

namespace fanfold::cpu {

/// Writes the weighted sum of the run's rows to its last term's `to`.
void sum_rows(DType dtype, std::span<const protocol::Term> run, int num_bytes);

/// Writes weight × from, and the dot product of `from` and `other`.
void scale_row(DType dtype, const protocol::ScaledTerm& term, int num_bytes);

void quantise_row(const protocol::Quantising& row);

}  // namespace fanfold::cpu
