// The direct path, for batches so small that hops cost more than bytes.
//
// A rank first sends: its choices, its tokens or its partials, and then its header. That waits for
// nobody. It then receives. If the headers show that some rank chose another path, all of them take
// the ring, in this same launch, and what was sent is not used.
#pragma once

#include <cstdint>

#include "protocol/low_latency/direct_rows.hpp"
#include "protocol/ring/exchange.hpp"

namespace fanfold::protocol {

/// The host's choice of path stands only if the plan and the peers' batches allow it.
/// Run by one worker.
template <Operation kOperation, Mover W>
FANFOLD_WORK void choose_path(W& worker, Context& context) {
  Call& call = context.call;
  if (worker.lane() == 0) describe_inputs(call);
  if (call.plans) return;
  const PlanSummary& summary = *call.plan.summary;
  const std::int64_t partials =
      std::int64_t{summary.max_tokens} * call.plan.stride * call.ring_pitch;
  const bool fits = kOperation != Operation::kFold || partials <= call.direct_limit;
  if (worker.lane() == 0 && !(summary.is_direct && fits)) call.header.path = Path::kRing;
}

/// Run by one worker, once the plan is made. Until headers say otherwise, peers follow the plan.
template <Mover W>
FANFOLD_WORK void read_batches(W& worker, Context& context) {
  const PlanSummary& summary = *context.call.plan.summary;
  // Read first, so that all loads are in flight together.
  const int max_tokens = summary.max_tokens;
  const bool is_direct = summary.is_direct;
  for_each_in_worker(worker, context.call.num_ranks,
                     [&](int peer) { context.num_tokens[peer] = summary.num_tokens[peer]; });
  if (worker.lane() != 0) return;
  context.max_tokens = max_tokens;
  context.same_path = is_direct;
}

/// Teams take the parts of a hop by ticket, so it never waits for a team that has not started.
/// The first worker of the team that finishes last runs `finish`.
template <Mover W, class Part, class Finish>
FANFOLD_WORK void share_hop(W& worker, Context& context, int hop, int num_parts, Part part,
                            Finish finish) {
  State& state = context.state();
  const auto draw = [&] {
    if (worker.lane() != 0) return;
    context.part =
        static_cast<int>(RankAtomic<std::uint32_t>(state.hop_tickets[hop]).fetch_add(1, kRelaxed));
  };
  if (hop > 0) lead(worker, context, [&] { return draw(), true; });
  for (int index = hop == 0 ? context.ticket : context.part; index < num_parts;
       index = context.part) {
    part(index);
    worker.finish_moves();
    const bool is_done = lead(worker, context, [&] {
      const bool is_last = arrives_last(worker, state.parts_done[hop], num_parts);
      is_last ? finish() : draw();
      return is_last;
    });
    if (is_done) return;
  }
}

/// Servers that weight their partials need the weights first.
template <Operation kOperation>
FANFOLD_WORK int num_hops(const Call& call) {
  return kOperation == Operation::kFold && call.header.path == Path::kDirectWeighted ? 2 : 1;
}

FANFOLD_WORK PerRank<Signal>& hop_signals(Window& window, const Context& context, int hop) {
  return (hop == 0 ? window.headers_sent : window.partials_sent)[context.number % 2];
}

template <Operation kOperation, Mover W>
FANFOLD_WORK void send_directly(W& worker, Context& context, const Launch& launch, int hop) {
  // Less than this is quicker for one team than handing over between two.
  constexpr int kPartBytes = 28 << 10;
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  const auto mail_values = [&] {
    for_each_in_team(
        worker, call.team_size, call.choice_values == nullptr ? 0 : plan.num_tokens * plan.stride,
        [&](int i) { mail_value(context, small_div(i, plan.stride), small_mod(i, plan.stride)); });
  };
  // The worker that is least likely to have rows writes these, so that they are there by the end.
  const auto send_headers = [&] {
    if (worker.index_in_team() != (call.plans ? 0 : call.team_size - 1)) return;
    if (call.plans && worker.lane() == 0) describe_routing(context);
    write_headers(worker, context, launch);
  };
  const auto finish = [&] {
    tell_peers(worker, context,
               [&](Window& peer) -> auto& { return hop_signals(peer, context, hop); });
  };

  if constexpr (kOperation == Operation::kFold) {
    const bool has_weights = hop < num_hops<kOperation>(call) - 1;
    share_hop(
        worker, context, hop, has_weights ? 1 : call.num_teams,
        [&](int part) {
          if (hop == 0 && part == 0) send_headers();
          if (has_weights) return mail_values();
          TileIterator tiles(worker, context, part, call.num_teams);
          send_partials(worker, context, tiles);
        },
        finish);
  } else {
    const int routing_parts = call.plans ? 1 : 0;
    const int each = most(small_ceil_div(plan.num_tokens, most(call.num_teams - routing_parts, 1)),
                          small_div(kPartBytes, most(call.ring_pitch, 1)));
    const int token_parts =
        call.num_payloads == 0 ? 0 : small_ceil_div(plan.num_tokens, most(each, 1));
    share_hop(
        worker, context, hop, most(routing_parts + token_parts, 1),
        [&](int part) {
          if (part < routing_parts) {
            return worker.with_team_scratch([&](std::int32_t* scratch) {
              mail_routing(worker, context, scratch);
              send_headers();
            });
          }
          if (part == 0) send_headers();
          const int first = (part - routing_parts) * each;
          send_tokens(worker, context, {first, least(first + each, plan.num_tokens)});
          if (part == 0) mail_values();
        },
        finish);
  }
}

/// Has `decide` run by a whole team, and its outcome known to this one. Where all teams would come
/// to the same outcome each decides for itself; a plan or a mask is up to the rank's first team.
template <Mover W, class Decide>
FANFOLD_WORK bool decide_for_rank(W& worker, Context& context, int hop, Decide decide) {
  const Call& call = context.call;
  const bool is_relayed = call.num_teams > 1 && (call.plans || call.mask != nullptr);
  const bool decides = !is_relayed || context.ticket == 0;
  if (decides && !decide()) return false;
  if (is_relayed) {
    Signal& decided = call.window->decided[hop];
    const std::uint64_t stamp = stamp_of(context.number);
    const bool proceeds = lead(worker, context, [&] {
      if (decides) {
        worker.release_to_rank();
        if (worker.lane() == 0) W::signal(decided, stamp);
      } else {
        const bool has_come = worker.ballot(!arrives_soon<W>(decided, stamp)) == 0;
        if (!has_come && !await(worker, context, &decided, 1, stamp, call.rank)) return false;
        if (call.mask != nullptr) read_mask(worker, context);
      }
      if (call.plans) read_batches(worker, context);
      return true;
    });
    if (!proceeds) return false;
  } else if (call.plans) {
    lead(worker, context, [&] { return read_batches(worker, context), true; });
  }
  worker.acquired();
  return true;
}

/// Run by a whole team. Waits for what the peers sent in a hop, and makes the plan if this call
/// does.
template <Operation kOperation, Mover W>
FANFOLD_WORK bool meet_directly(W& worker, Context& context, int hop) {
  const Call& call = context.call;
  const bool met = lead(worker, context, [&] {
    if (hop > 0) return await_peers(worker, context, hop_signals(*call.window, context, hop));
    if (!meet_headers(worker, context)) return false;
    if (call.mask != nullptr && !context.same_path) {
      if (worker.lane() == 0) fail(context, {FaultKind::kNotDirect, call.rank});
      return false;
    }
    return true;
  });
  if constexpr (kOperation == Operation::kFanOut) {
    if (!met || !call.plans) return met;
    bool planned = true;
    if (context.same_path) {
      lay_out_all_servers(worker, context);
    } else {
      worker.with_team_scratch(
          [&](std::int32_t* scratch) { planned = plan_in_two_hops(worker, context, scratch); });
    }
    return planned;
  }
  return met;
}

/// Turns a launch that has just planned into the fan-out that peers with large batches launch next.
FANFOLD_WORK void become_next_call(Context& context) {
  Call& call = context.call;
  Header& header = call.header;
  header.shared[kPlanField] = context.number++;
  header.shared[kOperationField] = static_cast<std::uint64_t>(Operation::kFanOut);
  header.shared[kRingPitchField] = call.ring_pitch;
  header.shared[kRowRoutingField] = call.row_routing_field;
  call.plans = false;
}

/// A call that is rare here, so it is kept apart from the direct path's registers.
template <Operation kOperation, Mover W>
FANFOLD_COLD void fall_back_to_ring(W worker, Context& context, const Launch& launch) {
  const bool proceeds = lead(worker, context, [&] {
    const bool has_met = !context.call.plans && context.call.header.path != Path::kRing;
    worker.sync();
    if (has_met) return cut_ring<kOperation>(worker, context), true;
    if (context.call.plans && worker.lane() == 0) become_next_call(context);
    worker.sync();
    return open_ring<kOperation>(worker, context, launch);
  });
  if (proceeds) work<kOperation>(worker, context);
}

/// Sends and waits, once for each hop. True if what has come is for `receive_directly`.
template <Operation kOperation, Mover W>
FANFOLD_WORK bool make_hops(W& worker, Context& context, const Launch& launch) {
  const Call& call = context.call;
  const bool is_direct = call.header.path != Path::kRing;
  FANFOLD_ROLLED
  for (int hop = 0; is_direct; ++hop) {
    if (hop > 0 || call.phase != Phase::kReceive) {
      send_directly<kOperation>(worker, context, launch, hop);
    }
    const auto meet = [&] { return meet_directly<kOperation>(worker, context, hop); };
    if (call.phase == Phase::kSend || !decide_for_rank(worker, context, hop, meet)) return false;
    if (!context.same_path) break;
    if (hop == num_hops<kOperation>(call) - 1) return true;
  }
  if (call.phase == Phase::kSend || call.num_payloads == 0) return false;
  if (call.mask == nullptr) {
    fall_back_to_ring<kOperation>(worker, context, launch);
  } else if (worker.lane() == 0) {
    fail(context, {FaultKind::kNotDirect, call.rank});
  }
  return false;
}

template <Operation kOperation, Mover W>
FANFOLD_WORK void receive_directly(W& worker, const Context& context, int team) {
  const Call& call = context.call;
  worker.let_next_launch_start();
  TileIterator tiles(worker, context, team, call.num_teams);
  if constexpr (kOperation == Operation::kFold) {
    receive_partials(worker, context, tiles);
  } else {
    if (call.num_payloads > 0) receive_tokens(worker, context, tiles);
    if (call.plans) keep_choices(worker, context, tiles);
  }
}

/// Run by every worker of every team. A launch that only plans is a fan-out without payloads.
template <Operation kOperation, Mover W>
FANFOLD_WORK void run_direct(W& worker, Context& context, const Launch& launch, int team) {
  const Call& call = context.call;
  // The second worker looks at the plan while the first joins the call.
  if (worker.index_in_team() == 1 % call.team_size) {
    choose_path<kOperation>(worker, context);
    if (!call.plans) read_batches(worker, context);
  }
  if (worker.index_in_team() == 0) {
    const bool is_open = begin_call(worker, context);
    if (worker.lane() == 0) context.is_open = is_open;
  }
  worker.sync_team();
  if (context.is_open && make_hops<kOperation>(worker, context, launch)) {
    receive_directly<kOperation>(worker, context, team);
  }
  finish_call<kOperation>(worker, context);
}

}  // namespace fanfold::protocol
