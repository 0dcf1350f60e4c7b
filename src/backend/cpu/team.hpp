// One CPU thread's part in a launch.
#pragma once

#include "internode/stages/run.hpp"
#include "protocol/low_latency/direct.hpp"

namespace fanfold::cpu {

/// Takes part as team `team`. A launch that only plans has one thread, which does all tiles.
template <protocol::Mover W>
void run_team(W& worker, const protocol::Launch& launch, int team) {
  using protocol::Operation;
  const protocol::Call& call = launch.call;
  protocol::Context context{};
  context.call = call;
  if (call.tries_direct) {
    return call.operation == Operation::kFold
               ? run_direct<Operation::kFold>(worker, context, launch, team)
               : run_direct<Operation::kFanOut>(worker, context, launch, team);
  }
  switch (call.operation) {
    case Operation::kPlan:
      return worker.with_team_scratch([&](std::int32_t* scratch) {
        for (int tile = 0; tile < call.num_teams; ++tile) {
          run_planning(worker, context, launch, tile, scratch);
        }
      });
    case Operation::kFanOut:
      return run_exchange<Operation::kFanOut>(worker, context, launch);
    case Operation::kFold:
      return run_exchange<Operation::kFold>(worker, context, launch);
    case Operation::kScale:
      return run_exchange<Operation::kScale>(worker, context, launch);
    case Operation::kReject:
      return reject_call(worker, call);
  }
}

/// A task that moves no rows has one thread, which does every team's part.
template <protocol::Mover W>
void run_team(W& worker, const protocol::Task& task, int team) {
  protocol::Context context{};
  context.call = task.call;
  const protocol::StepArguments& arguments = task.arguments;
  if (arguments.step == protocol::Step::kUnpack)
    return run_unpacking(worker, context, arguments, team);
  if (moves_rows(arguments.step)) return run_copying(worker, context, arguments, team);
  worker.with_team_scratch([&](std::int32_t* scratch) {
    for (int each = 0; each < task.call.num_teams; ++each) {
      run_bookkeeping(worker, context, arguments, each, scratch);
    }
  });
}

}  // namespace fanfold::cpu
