// Planning across domains. Every rank gets all ranks' counts, so it can lay out every server's rows
// by itself, and all come to the same first error with no second trip over the network.
#pragma once

#include <cstdint>

#include "internode/stages/relaying.hpp"
#include "protocol/plan/planning.hpp"

namespace fanfold::protocol {

/// The choices of each token in `plan.routes`.
FANFOLD_WORK int routes_per_token(const PlanView& plan) {
  return least(plan.stride, plan.summary->top_k);
}

/// Run by a team for each tile. The last writes the rank's counts.
template <Signaller W>
FANFOLD_WORK void count_choices(W& worker, Context& context, const StepArguments& arguments,
                                int tile, std::int32_t* scratch) {
  const Call& call = context.call;
  const Stretch stretch = count_tile(worker, context, tile, scratch, [&](int key, int count) {
    call.plan.tile_start(tile, key) = count;
  });
  number_tile(worker, context, stretch, [](int /*token*/, int /*k*/, std::uint32_t /*packed*/) {});
  if (!lead(worker, context,
            [&] { return arrives_last(worker, context.state().teams_done, call.num_teams); })) {
    return;
  }
  RankCounts& mine = arguments.counts_of(arguments.topology.rank);
  add_up_tiles(worker, context, [&](int segment, int count) { mine.counts()[segment] = count; });
  for_each_in_team(worker, call.team_size, arguments.topology.num_ranks, [&](int rank) {
    arguments.counts_of(rank).stamp = rank == arguments.topology.rank ? arguments.stamp() : 0;
    if (rank == arguments.topology.rank) mine.header = call.header;
  });
}

/// Run by one worker. True if all ranks' counts have come and the rank goes on.
template <Signaller W>
FANFOLD_WORK bool accept_counts(W& worker, const Context& context, const StepArguments& arguments) {
  const Topology& topology = arguments.topology;
  const Header& mine = arguments.counts_of(topology.rank).header;
  const auto has_not_come = [&](int rank) {
    return arguments.counts_of(rank).stamp != arguments.stamp();
  };
  // Those of other rails come by way of this domain, so they say less about who has stopped.
  const int on_rail = first_where(worker, topology.num_domains(), [&](int domain) {
    return has_not_come(topology.on_rail(domain));
  });
  const int missing = on_rail >= 0 ? topology.on_rail(on_rail)
                                   : first_where(worker, topology.num_ranks, has_not_come);
  const int wrong = first_where(worker, topology.num_ranks, [&](int rank) {
    const Header& header = arguments.counts_of(rank).header;
    return first_difference(mine, header) >= 0 || header.bad_input != FaultKind::kNone;
  });
  return in_one_lane(worker, [&] {
    check_link<W>(context, missing);
    if (wrong >= 0) {
      fail_domain<W>(context, validate_headers(topology.rank, topology.num_ranks, [&](int rank) {
                       return &arguments.counts_of(rank).header;
                     }));
    }
    return !must_stop<W>(context);
  });
}

/// A worker lays out each server.
template <Signaller W>
FANFOLD_WORK void lay_out_group(W& worker, Context& context, const StepArguments& arguments,
                                int team) {
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  const int num_ranks = arguments.topology.num_ranks;
  if (!lead(worker, context, [&] { return accept_counts(worker, context, arguments); })) return;

  for (int server = team * call.team_size + worker.index_in_team(); server < num_ranks;
       server += call.num_teams * call.team_size) {
    const Header& header = arguments.counts_of(server).header;
    const int first = server * plan.local_segments;
    const Reply reply = lay_out_segments(
        worker, context, num_ranks, server, header,
        [&](int segment, int owner) {
          return arguments.counts_of(owner).counts()[first + segment];
        },
        [&](int segment, int owner, std::int32_t row) {
          if (owner == plan.rank) plan.first_rows[first + segment] = row;
        });
    if (worker.lane() == 0) {
      plan.capacities[server] = header.capacity;
      if (reply.overflows) fail_domain<W>(context, overflow_of(plan, server, header, reply));
    }
    if (server != plan.rank) continue;
    int top_k = 0;
    for_each_in_worker(worker, num_ranks, [&](int rank) {
      top_k = most(top_k, arguments.counts_of(rank).header.top_k);
    });
    top_k = largest(worker, top_k);
    if (worker.lane() != 0) continue;
    plan.summary->top_k = top_k;
    plan.summary->call = arguments.serial;
    if (call.reports_rows) {
      call.status->num_rows = reply.rows_needed;
      call.status->max_top_k = top_k;
    }
  }
}

/// Writes down every choice's route, which the route metadata is made from.
template <Signaller W>
FANFOLD_WORK void resolve_routes(W& worker, const Context& context, int team) {
  const Call& call = context.call;
  const PlanView plan = call.plan;
  const int width = routes_per_token(plan);
  for_each_in_launch(worker, call, team, plan.num_tokens * width,
                     [&](int i) { plan.routes[i] = plan.route(i / width, i % width); });
}

}  // namespace fanfold::protocol
