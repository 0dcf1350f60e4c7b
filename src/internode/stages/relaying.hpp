// Faults across domains. Message headers carry them along rails, and alarms through each domain.
// They name ranks by their number in the group.
#pragma once

#include <cstdint>

#include "internode/stages/task.hpp"
#include "protocol/core/faults.hpp"

namespace fanfold::protocol {

/// Ends the whole domain with `fault`, unless an earlier one has. Runs in one lane.
template <Signaller W>
FANFOLD_COLD void relay(const Context& context, const Fault& fault) {
  if (must_stop<W>(context) || !claim_fault(context)) return;
  for (int peer = 0; peer < context.call.num_ranks; ++peer) {
    context.windows[peer]->relayed[context.call.rank] = fault;
  }
  sound_alarm(context, {FaultKind::kRelayed, context.call.rank});
  record_fault(*context.call.status, fault);
}

/// For a fault that this rank has found.
template <Signaller W>
FANFOLD_WORK void fail_domain(const Context& context, Fault fault) {
  fault.finder = context.call.first_rank + context.call.rank;
  relay<W>(context, fault);
}

/// Fails if the host has given up on the network, or if the message of `missing` has not come.
/// Runs in one lane.
template <Signaller W>
FANFOLD_WORK void check_link(const Context& context, int missing) {
  Status& status = *context.call.status;
  if (SystemAtomic<std::uint32_t>(status.link_lost).load(kAcquire) == 0) {
    if (missing != kUnknownRank) fail_domain<W>(context, {FaultKind::kOutOfStep, missing});
  } else if (SystemAtomic<std::uint32_t>(status.cancelled).load(kRelaxed) != 0) {
    fail_domain<W>(context, {FaultKind::kCancelled, context.call.first_rank + context.call.rank});
  } else {
    const int peer = status.lost_peer == kUnknownRank ? missing : status.lost_peer;
    fail_domain<W>(context, {FaultKind::kUnreachable, peer});
  }
}

/// Runs in one lane.
FANFOLD_WORK MessageHeader make_header(const Context& context, const StepArguments& arguments,
                                       int num_entries) {
  const Call& call = context.call;
  Fault fault{FaultKind::kNone, 0};
  if (has_failed(*call.window)) {
    // Another team may have claimed the fault, and not yet have said what it is.
    const bool is_known = SystemAtomic<std::uint32_t>(call.status->faulted).load(kAcquire) != 0;
    const int rank = arguments.topology.rank;
    fault = is_known ? call.status->fault : Fault{FaultKind::kUnreachable, rank, 0, {}, rank};
  }
  MessageHeader header{arguments.stamp(), {}, num_entries, fault};
  for (int i = 0; i < kNumDeviceFields; ++i) header.fields[i] = call.header.shared[kPlanField + i];
  return header;
}

/// Run by one worker. True if `header_of(domain)` is sound for every domain, and the rank goes
/// on.
template <Signaller W, class HeaderOf>
FANFOLD_WORK bool validate_messages(W& worker, const Context& context,
                                    const StepArguments& arguments, HeaderOf header_of) {
  const Topology& topology = arguments.topology;
  const auto& shared = context.call.header.shared;
  const auto first = [&](auto test) {
    return first_where(worker, topology.num_domains(), [&](int d) { return test(header_of(d)); });
  };
  const int missing = first([&](const MessageHeader& e) { return e.stamp != arguments.stamp(); });
  const int failed = first([&](const MessageHeader& e) {
    return e.stamp == arguments.stamp() && e.fault.kind != FaultKind::kNone;
  });
  const auto difference = [&](const MessageHeader& e) {
    for (int i = 0; i < kNumDeviceFields; ++i) {
      if (e.fields[i] != shared[kPlanField + i]) return i;
    }
    return -1;
  };
  const int differs = first([&](const MessageHeader& e) { return difference(e) >= 0; });
  return in_one_lane(worker, [&] {
    if (failed >= 0) relay<W>(context, header_of(failed).fault);
    check_link<W>(context, missing < 0 ? kUnknownRank : topology.on_rail(missing));
    if (differs >= 0) {
      const MessageHeader& theirs = header_of(differs);
      const int index = difference(theirs);
      const int field = kPlanField + index;
      fail_domain<W>(context, {FaultKind::kMismatch,
                               topology.on_rail(differs),
                               field,
                               {shared[field], theirs.fields[index]}});
    }
    return !must_stop<W>(context);
  });
}

}  // namespace fanfold::protocol
