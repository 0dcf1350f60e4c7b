// One CPU thread's part in a launch.
#pragma once

#include "protocol/direct.hpp"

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

}  // namespace fanfold::cpu
