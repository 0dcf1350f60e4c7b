// A task, from its first worker to its last. `context.call` is already a copy of the task's.
#pragma once

#include <cstdint>

#include "internode/stages/forwarder.hpp"
#include "internode/stages/owner.hpp"
#include "protocol/core/output.hpp"

namespace fanfold::protocol {

/// Tells the host's watchdog that the rank moves. Runs in one lane.
FANFOLD_WORK void show_progress(const Context& context, bool is_in_call) {
  const std::uint32_t count = ++context.state().tasks_begun;
  SystemAtomic<std::uint32_t>(context.call.status->progress)
      .store(2 * count + (is_in_call ? 1 : 0), kRelaxed);
}

/// Sets `context.is_open` unless the group has ended.
template <Signaller W>
FANFOLD_WORK void begin_task(W& worker, Context& context, const StepArguments& arguments,
                             int team) {
  lead(worker, context, [&] {
    read_windows(worker, context);
    return in_one_lane(worker, [&] {
      context.number = SystemAtomic<std::uint64_t>(context.state().calls).load(kRelaxed) + 1;
      if (team == 0) show_progress(context, arguments.step != Step::kClose);
      if (!context.call.plans && arguments.step != Step::kClose) describe_inputs(context.call);
      return context.is_open = !must_stop<W>(context);
    });
  });
}

/// The steps that move no rows. `scratch` is as for planning.
template <Signaller W>
FANFOLD_WORK void run_bookkeeping(W& worker, Context& context, const StepArguments& arguments,
                                  int team, std::int32_t* scratch) {
  begin_task(worker, context, arguments, team);
  switch (arguments.step) {
    case Step::kCount:
      return count_choices(worker, context, arguments, team, scratch);
    case Step::kLayOut:
      return lay_out_group(worker, context, arguments, team);
    case Step::kResolve:
      if (context.is_open) resolve_routes(worker, context, team);
      return;
    case Step::kAddress:
      return write_metadata(worker, context, arguments, team);
    case Step::kAdmit:
      return admit_metadata(worker, context, arguments, team);
    case Step::kReply:
      return write_replies(worker, context, arguments, team);
    default:
      return collect_replies(worker, context, arguments);
  }
}

/// Run by one team.
template <Mover W>
FANFOLD_WORK void close_across(W& worker, Context& context, const StepArguments& arguments) {
  const Call& call = context.call;
  const bool succeeded = lead(worker, context, [&] {
    return in_one_lane(worker, [&] {
      if (arguments.waited_ns > 0) {
        call.waited_ns[arguments.latest_peer - call.first_rank] += arguments.waited_ns;
      }
      // All ranks have found this one, and the domain may still be in an earlier call.
      if (arguments.fault.kind != FaultKind::kNone && claim_fault(context)) {
        record_fault(*call.status, arguments.fault);
      }
      check_link<W>(context, kUnknownRank);
      return !must_stop<W>(context);
    });
  });
  if (succeeded || call.operation == Operation::kReject) return;
  if (call.operation == Operation::kFold) return poison_output<Operation::kFold>(worker, call);
  if (!call.plans) return poison_output<Operation::kFanOut>(worker, call);
  if (worker.index_in_team() == 0) empty_plan(worker, call.plan);
}

/// The steps that move rows, but for kUnpack.
template <Mover W>
FANFOLD_WORK void run_copying(W& worker, Context& context, const StepArguments& arguments,
                              int team) {
  begin_task(worker, context, arguments, team);
  if (arguments.step == Step::kClose) return close_across(worker, context, arguments);
  // Even if the rank has failed since, its metadata promises these rows.
  pack_rows(worker, context, arguments, team);
  worker.finish_moves();
}

template <Mover W>
FANFOLD_WORK void run_unpacking(W& worker, Context& context, const StepArguments& arguments,
                                int team) {
  begin_task(worker, context, arguments, team);
  if (context.is_open) unpack_rows(worker, context, arguments, team);
  worker.finish_moves();
}

}  // namespace fanfold::protocol
