// Turns what the workers recorded into the error that the user sees.
#pragma once

#include <cstdint>
#include <span>

#include "common/topology.hpp"
#include "fanfold/payload.hpp"
#include "protocol/core/status.hpp"

namespace fanfold {

/// A row format as a header field. Zero is left for a payload that is absent.
std::uint64_t format_field(RowFormat format);

struct Reporter {
  Topology topology;
  double timeout_seconds;
  bool is_local;
  /// Ranks that the network has brought nothing from.
  std::span<const int> missing;
};

[[noreturn]] void throw_fault(const protocol::Fault& fault, const Reporter& reporter);

}  // namespace fanfold
