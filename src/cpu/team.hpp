// One CPU thread's part in a launch.
#pragma once

#include <vector>

#include "protocol/exchange.hpp"
#include "protocol/planning.hpp"

namespace fanfold::cpu {

/// Plans all tiles, or takes part in an exchange as one team.
template <protocol::Mover W>
void run_team(W& worker, const protocol::Launch& launch) {
  using protocol::Operation;
  protocol::Context context{};
  context.call = launch.call;
  switch (launch.call.operation) {
    case Operation::kPlan: {
      std::vector<std::int32_t> scratch(launch.call.plan.num_segments);
      for (int tile = 0; tile < launch.call.num_teams; ++tile) {
        run_planning(worker, context, launch, tile, scratch.data());
      }
      return;
    }
    case Operation::kFanOut:
      return run_exchange<Operation::kFanOut>(worker, context, launch);
    case Operation::kFold:
      return run_exchange<Operation::kFold>(worker, context, launch);
    case Operation::kScale:
      return run_exchange<Operation::kScale>(worker, context, launch);
    case Operation::kReject:
      return reject_call(worker, launch.call);
  }
}

}  // namespace fanfold::cpu
