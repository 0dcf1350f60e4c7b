// Planning a small batch in one hop. Each owner sends every rank all its counts and choices, so
// every rank can lay out every server's rows by itself.
#pragma once

#include <cstdint>

#include "protocol/core/tiles.hpp"
#include "protocol/plan/planning.hpp"

namespace fanfold::protocol {

/// What `sender` has left for this rank in this call.
FANFOLD_WORK Mailbox mail_from(const Context& context, int sender) {
  return context.call.areas.mailbox(context.call.window, context.number, sender);
}

FANFOLD_WORK Mailbox mail_to(const Context& context, int peer) {
  return context.call.areas.mailbox(context.windows[peer], context.number, context.call.rank);
}

/// Sets a word of this rank's mailbox in every window. `word` is that in its own window.
template <class T>
FANFOLD_WORK void mail_all(const Context& context, T& word, T value) {
  const std::ptrdiff_t offset = reinterpret_cast<std::byte*>(&word) - context.call.window->at(0);
  const int num_ranks = context.call.num_ranks;
  FANFOLD_ROLLED
  for (int peer = 0; peer < num_ranks; ++peer) {
    auto* theirs = reinterpret_cast<T*>(context.windows[peer]->at(offset));
    if (!context.masked[peer]) *theirs = value;
  }
}

/// Mails the value or weight of each choice that the plan has recorded.
FANFOLD_WORK void mail_value(const Context& context, int token, int k) {
  const Call& call = context.call;
  if (call.choice_values == nullptr || call.plan.choice(token, k) == kNoChoice) return;
  const float value =
      call.choice_values[token * call.plan.num_columns + call.plan.column(token, k)];
  mail_all(context, mail_from(context, call.rank).values[token * call.plan.stride + k], value);
}

/// Run by a whole team.
template <Mover W>
FANFOLD_WORK void mail_routing(W& worker, const Context& context, std::int32_t* scratch) {
  const PlanView plan = context.call.plan;
  const Mailbox mail = mail_from(context, plan.rank);
  Stretch stretch = count_tile(worker, context, 0, scratch, [&](int key, int total) {
    plan.tile_start(0, key) = 0;
    plan.share_out(key, total,
                   [&](int segment, int count) { mail_all(context, mail.counts[segment], count); });
  });
  // A map's lists can be shorter than the stride, and servers read all of it.
  stretch.top_k = plan.stride;
  number_tile(worker, context, stretch, [&](int token, int k, std::uint32_t packed) {
    if (packed != kNoChoice) packed = plan.in_segment(Place::of(packed)).packed();
    mail_all(context, mail.choices[token * plan.stride + k], packed);
    mail_value(context, token, k);
  });
}

/// Run by the first team once the headers have met. A worker lays out each server.
template <Mover W>
FANFOLD_WORK void lay_out_all_servers(W& worker, const Context& context) {
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  if (worker.index_in_team() == call.team_size - 1) summarise(worker, context, true);
  for (int server = worker.index_in_team(); server < call.num_ranks; server += call.team_size) {
    const int first_segment = server * plan.local_segments;
    std::int32_t* first_rows = plan.first_rows + first_segment;
    if (context.masked[server]) {
      for_each_in_worker(worker, plan.local_segments, [&](int i) { first_rows[i] = 0; });
      continue;
    }
    const std::int32_t* counts = mail_from(context, 0).counts + first_segment;
    const int pitch = call.areas.mailbox_words();
    const Reply reply = lay_out_segments(
        worker, context, call.num_ranks, server, context.headers()[server],
        [&](int segment, int owner) {
          return context.masked[owner] ? 0 : counts[owner * pitch + segment];
        },
        [=, rank = call.rank, ranks = call.num_ranks, rows = plan.owners_rows](
            int segment, int owner, std::int32_t row) {
          if (owner == rank) first_rows[segment] = row;
          if (server == rank) rows[segment * ranks + owner] = row;
        });
    if (worker.lane() != 0) continue;
    if (server == call.rank && call.reports_rows) call.status->num_rows = reply.rows_needed;
    if (reply.overflows) report_overflow(context, server, reply);
  }
}

/// Run by the first team when some rank's batch is not small: it joins that rank's planning.
template <Mover W>
FANFOLD_COLD bool plan_in_two_hops(W worker, Context& context, std::int32_t* scratch) {
  const Call& call = context.call;
  for_each_in_team(worker, call.team_size, call.plan.num_segments, [&](int segment) {
    send_count(context, segment, mail_from(context, call.rank).counts[segment]);
  });
  return lead(worker, context,
              [&] {
                tell_peers(worker, context, [](Window& peer) -> auto& { return peer.counts_sent; });
                return await_peers(worker, context, call.window->counts_sent);
              }) &&
         agree_on_rows(worker, context, scratch);
}

/// Copies into the plan what later direct calls need, before the mailboxes are used again.
template <Mover W>
FANFOLD_WORK void keep_choices(W& worker, const Context& context, TileIterator& tiles) {
  const PlanView& plan = context.call.plan;
  for_each_word(worker, tiles, plan.num_tokens * plan.stride, [&](int i) {
    const int server = plan.route(small_div(i, plan.stride), small_mod(i, plan.stride)).rank;
    plan.servers[i] = server < 0 ? kNoServer : static_cast<std::uint8_t>(server);
  });
  const int each = plan.summary->max_tokens * plan.stride;
  for_each_word(worker, tiles, context.call.num_ranks * each, [&](int i) {
    const int owner = i / each;
    if (i % each >= context.num_tokens[owner] * plan.stride) return;
    plan.owners_choices[owner * plan.direct_choices + i % each] =
        mail_from(context, owner).choices[i % each];
  });
}

/// The row on this rank of choice `index` of `owner`, or -1.
FANFOLD_WORK int local_row(const Context& context, int owner, int index) {
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  const std::uint32_t packed = call.plans
                                   ? mail_from(context, owner).choices[index]
                                   : plan.owners_choices[owner * plan.direct_choices + index];
  const Place place = Place::of(packed);
  const auto segment = static_cast<int>(place.group) - call.rank * plan.local_segments;
  if (packed == kNoChoice || segment < 0 || segment >= plan.local_segments) return -1;
  const std::int64_t row =
      std::int64_t{plan.owners_rows[segment * call.num_ranks + owner]} + place.number;
  return row < plan.limit(call.header.capacity, segment) ? static_cast<int>(row) : -1;
}

}  // namespace fanfold::protocol
