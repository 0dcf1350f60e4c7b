// What the headers of all ranks say is wrong with a call. Every rank comes to the same first error.
#pragma once

#include <cstdint>

#include "protocol/core/window.hpp"

namespace fanfold::protocol {

/// The first field in which two headers differ, or -1.
FANFOLD_WORK int first_difference(const Header& a, const Header& b) {
  int field = -1;
  // Backwards and to the end, so that all loads are in flight together.
  FANFOLD_UNROLL
  for (int i = kNumFields - 1; i >= 0; --i) field = a.shared[i] != b.shared[i] ? i : field;
  return field;
}

/// `header_of(peer)` is null for a peer that is left out. Runs in one lane.
template <class HeaderOf>
FANFOLD_WORK Fault validate_headers(int rank, int num_ranks, HeaderOf header_of) {
  const Header& mine = *header_of(rank);
  const auto first = [&](auto test) {
    for (int peer = 0; peer < num_ranks; ++peer) {
      if (header_of(peer) != nullptr && test(*header_of(peer))) return peer;
    }
    return -1;
  };
  if (const int peer = first([&](const Header& h) { return first_difference(mine, h) >= 0; });
      peer >= 0) {
    const Header& theirs = *header_of(peer);
    const int field = first_difference(mine, theirs);
    return {FaultKind::kMismatch, peer, field, {mine.shared[field], theirs.shared[field]}};
  }
  if (const int peer = first([](const Header& h) { return h.bad_input != FaultKind::kNone; });
      peer >= 0) {
    const Header& bad = *header_of(peer);
    return {bad.bad_input,
            peer,
            bad.bad_token,
            {static_cast<std::uint64_t>(bad.bad_value), mine.shared[kExpertsField]}};
  }
  const int lacking = first([](const Header& h) { return h.lacks_values; });
  const bool are_wanted = first([](const Header& h) { return h.wants_values; }) >= 0;
  return {lacking >= 0 && are_wanted ? FaultKind::kMissingValues : FaultKind::kNone, lacking};
}

}  // namespace fanfold::protocol
