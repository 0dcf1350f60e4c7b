// The moves of a direct call. `context.num_tokens` holds each owner's tokens in the plan.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/core/output.hpp"
#include "protocol/low_latency/direct_planning.hpp"
#include "protocol/ring/lists.hpp"
#include "protocol/ring/owner.hpp"

namespace fanfold::protocol {

/// Divides all owners' tokens into tiles, and calls `take(owner, tile)` for those that exist.
template <class Take>
FANFOLD_WORK void for_each_owners_tile(const Context& context, TileIterator& tiles, int row_bytes,
                                       Take take) {
  const Call& call = context.call;
  for_each_tile(
      tiles, {call.num_ranks, context.max_tokens, call.plan.stride, row_bytes}, [&](Tile tile) {
        const int owner = small_mod(call.rank + tile.batch, call.num_ranks);
        tile.num_tokens = least(tile.num_tokens, context.num_tokens[owner] - tile.first_token);
        if (tile.num_tokens > 0) take(owner, tile);
      });
}

/// Calls `take(owner, index, row)` in one lane for each choice that has a row on this rank.
template <Mover W, class Take>
FANFOLD_WORK void for_each_local_row(W& worker, const Context& context, TileIterator& tiles,
                                     Take take) {
  const int stride = context.call.plan.stride;
  const int each = context.max_tokens * stride;
  for_each_word(worker, tiles, context.call.num_ranks * each, [&](int i) {
    const int owner = i / each;
    if (i % each >= context.num_tokens[owner] * stride) return;
    if (const int row = local_row(context, owner, i % each); row >= 0) take(owner, i % each, row);
  });
}

/// Whether `peer` hosts one of the token's experts.
FANFOLD_WORK bool is_served_by(const Call& call, std::int64_t token, int peer) {
  const PlanView& plan = call.plan;
  // Which of an expert's slots it will be is not known before the numbering, so send to any.
  const auto hosts = [&](std::int64_t key) {
    if (key < 0 || key >= call.num_experts) return false;
    if (plan.placement == nullptr) {
      return small_div(static_cast<int>(key), small_div(call.num_experts, call.num_ranks)) == peer;
    }
    bool any = false;
    FANFOLD_ROLLED
    for (int i = plan.placement[key]; i < plan.placement[key + 1]; ++i) {
      any |= small_div(plan.placement[plan.num_keys + 2 + i], plan.local_segments) == peer;
    }
    return any;
  };
  bool served = false;
  FANFOLD_ROLLED
  for (int k = 0; k < (call.plans ? plan.num_columns : plan.stride); ++k) {
    const std::int64_t index = token * plan.num_columns + k;
    if (!call.plans) {
      served |= plan.servers[token * plan.stride + k] == peer;
    } else if (plan.from_map) {
      served |= static_cast<const std::uint8_t*>(call.routing)[index] != 0 && hosts(k);
    } else {
      served |= hosts(Ids(call, index)[0]);
    }
  }
  return served;
}

/// One team puts tokens into its outbox, or into the inboxes of their servers.
template <Mover W>
FANFOLD_WORK void send_tokens(W& worker, const Context& context, TokenRange range) {
  const Call& call = context.call;
  const int count = range.end - range.begin;
  std::byte* outbox = call.areas.outbox(call.window, context.number);
  TileIterator tiles(worker, context, 0, 1);
  if (call.num_made() > 0) {
    for_each_tile(tiles, {1, count, kMaxSparseRun, call.num_elements * 2}, [&](const Tile& tile) {
      const std::int64_t token = range.begin + tile.first_token;
      quantise_token(worker, context, token, outbox + token * call.ring_pitch, tile.first_byte / 2,
                     tile.num_bytes / 2);
    });
    if (call.header.pushed) {
      worker.sync_team();
      worker.acquired();
    }
  }

  // Pushing has a term for each peer, in runs that a sparse move can take.
  const int targets = call.header.pushed ? call.num_ranks : 1;
  for (int p = call.header.pushed ? 0 : call.num_made(); p < call.num_payloads; ++p) {
    const Columns& columns = call.payloads[p];
    for_each_tile(
        tiles, {1, count, least(targets, kMaxSparseRun), columns.num_bytes}, [&](const Tile& tile) {
          const auto term_at = [&](int i) {
            const std::int64_t token = range.begin + tile.first_token + small_div(i, targets);
            const int peer = small_mod(i, targets);
            const std::int64_t offset =
                token * call.ring_pitch + columns.ring_offset + tile.first_byte;
            const std::byte* from =
                p < call.num_made() ? outbox + offset
                                    : columns.from + token * columns.from_pitch + tile.first_byte;
            const bool last = peer == targets - 1 || peer % kMaxSparseRun == kMaxSparseRun - 1;
            if (!call.header.pushed) return SparseTerm{{from, outbox + offset, 1.0F, last}, true};
            std::byte* inbox = call.areas.inbox(context.windows[peer], context.number, call.rank);
            return SparseTerm{{from, inbox + offset, 1.0F, last},
                              !context.masked[peer] && is_served_by(call, token, peer)};
          };
          worker.fan_out(tile.num_tokens * targets, term_at, tile.num_bytes, Flow::kIntoWindow);
        });
  }
}

template <Mover W>
FANFOLD_COLD void zero_rows_of_masked_owners(W worker, const Context& context, TileIterator tiles) {
  const Call& call = context.call;
  for (int owner = 0; owner < call.num_ranks; ++owner) {
    const int count = context.masked[owner] ? context.num_tokens[owner] * call.plan.stride : 0;
    tiles.for_each(count, [&](int index) {
      const int row = local_row(context, owner, index);
      if (row >= 0) fill_output(worker, call, row, 1, 0);
    });
  }
}

/// Writes all rows of this rank from what the owners sent.
template <Mover W>
FANFOLD_WORK void receive_tokens(W& worker, const Context& context, TileIterator& tiles) {
  const Call& call = context.call;
  const int stride = call.plan.stride;
  for (int p = 0; p < call.num_payloads; ++p) {
    const Columns& columns = call.payloads[p];
    const bool scatters = columns.layout != WordLayout::kRows;
    for_each_owners_tile(
        context, tiles, scatters ? 1 : columns.num_bytes, [&](int owner, const Tile& tile) {
          if (context.masked[owner]) return;
          const std::byte* batch = context.headers()[owner].pushed
                                       ? call.areas.inbox(call.window, context.number, owner)
                                       : call.areas.outbox(context.windows[owner], context.number);
          const auto source_at = [&](int i) {
            const std::int64_t token = tile.first_token + small_div(i, stride);
            return Source{batch + token * call.ring_pitch + columns.ring_offset + tile.first_byte,
                          local_row(context, owner, tile.first_token * stride + i)};
          };
          if (scatters) return scatter(worker, call, columns, tile.num_tokens * stride, source_at);
          const auto term_at = [&](int i) {
            const Source source = source_at(i);
            std::byte* to =
                columns.to + std::int64_t{most(source.row, 0)} * columns.to_pitch + tile.first_byte;
            return SparseTerm{{source.from, to, 1.0F, small_mod(i, stride) == stride - 1},
                              source.row >= 0};
          };
          worker.fan_out(tile.num_tokens * stride, term_at, tile.num_bytes, Flow::kOutOfWindow);
        });
  }
  if (call.delivered_values != nullptr) {
    for_each_local_row(worker, context, tiles, [&](int owner, int index, int row) {
      if (!context.masked[owner])
        call.delivered_values[row] = mail_from(context, owner).values[index];
    });
  }
  if (call.mask != nullptr) zero_rows_of_masked_owners(worker, context, tiles);
  // Few segments may have any padding, so every team gets a share of each.
  const int items_per_segment =
      most(small_div(tiles.num_workers(), call.plan.local_segments), call.num_teams);
  const PaddingItems padding{
      most(small_ceil_div(call.plan.pad_multiple - 1, items_per_segment), 1)};
  tiles.for_each(padding.count(call.plan), [&](int index) { padding.zero(worker, call, index); });
  const UnusedItems unused{tiles.num_workers()};
  tiles.for_each(unused.count(call), [&](int index) { unused.zero(worker, call, index); });
}

/// Where `server` leaves the partial that ends with choice `index` of `owner`.
FANFOLD_WORK std::byte* partial_at(const Context& context, int owner, int server, int index) {
  const Call& call = context.call;
  return call.areas.inbox(context.windows[owner], context.number,
                          call.mask != nullptr ? server : 0) +
         std::ptrdiff_t{index} * call.ring_pitch;
}

/// Sums each token's local rows into its owner's inbox.
template <Mover W>
FANFOLD_WORK void send_partials(W& worker, const Context& context, TileIterator& tiles) {
  const Call& call = context.call;
  for_each_owners_tile(
      context, tiles, call.payloads[0].num_bytes, [&](int owner, const Tile& tile) {
        if (context.masked[owner]) return;
        const auto term_at = [&](int i) {
          const int index = tile.first_token * call.plan.stride + i;
          const bool is_weighted = call.header.path == Path::kDirectWeighted;
          const float weight = is_weighted ? mail_from(context, owner).values[index] : 1.0F;
          const int row = local_row(context, owner, index);
          const Columns& columns = call.payloads[0];
          return SparseTerm{
              {columns.from + most(row, 0) * columns.from_pitch + tile.first_byte,
               partial_at(context, owner, call.rank, index) + tile.first_byte, weight,
               call.invariant || small_mod(i, call.plan.stride) == call.plan.stride - 1},
              row >= 0};
        };
        worker.fold(tile.num_tokens * call.plan.stride, term_at, tile.num_bytes, Flow::kIntoWindow);
      });
  if (call.row_values != nullptr) {
    for_each_local_row(worker, context, tiles, [&](int owner, int index, int row) {
      if (!context.masked[owner]) mail_to(context, owner).returned()[index] = call.row_values[row];
    });
  }
}

/// Term j of a token's final sum: the caller's addends, then a term for each choice.
FANFOLD_WORK SparseTerm final_term(const Context& context, int token, int j, int first_byte) {
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  const std::int64_t offset = std::int64_t{token} * call.payloads[0].to_pitch + first_byte;
  const int k = j - call.num_addends;
  SparseTerm term{{nullptr, call.payloads[0].to + offset, 1.0F, k == plan.stride - 1}, true};
  if (k < 0) {
    term.from = call.addends[j] + offset;
    return term;
  }

  const std::uint8_t* servers = plan.servers + std::ptrdiff_t{token} * plan.stride;
  const auto counts = [&](std::uint8_t server) {
    return server != kNoServer && !context.masked[server];
  };
  const Siblings siblings = siblings_of(servers, plan.stride, k);
  if (counts(servers[k])) {
    term.present = siblings.last || call.invariant;
    term.from = partial_at(context, call.rank, servers[k], token * plan.stride + k) + first_byte;
    if (call.choice_values != nullptr && (siblings.first || call.invariant)) {
      term.weight = call.choice_values[token * plan.num_columns + plan.column(token, k)];
    }
    return term;
  }
  // With nothing else to add, the last term stands for zero.
  term.present = term.last && call.num_addends == 0;
  FANFOLD_ROLLED
  for (int other = 0; other < k && term.present; ++other) term.present = !counts(servers[other]);
  return term;
}

template <Mover W>
FANFOLD_WORK void receive_partials(W& worker, const Context& context, TileIterator& tiles) {
  const Call& call = context.call;
  const PlanView& plan = call.plan;
  const int terms = call.num_addends + plan.stride;
  for_each_tile(tiles, {1, plan.num_tokens, terms, call.payloads[0].num_bytes},
                [&](const Tile& tile) {
                  const auto term_at = [&](int i) {
                    return final_term(context, tile.first_token + small_div(i, terms),
                                      small_mod(i, terms), tile.first_byte);
                  };
                  worker.fold(tile.num_tokens * terms, term_at, tile.num_bytes, Flow::kOutOfWindow);
                });
  if (call.returned_values == nullptr) return;
  for_each_word(worker, tiles, plan.num_tokens, [&](int token) {
    float* values = call.returned_values + std::ptrdiff_t{token} * plan.num_columns;
    for (int column = 0; column < plan.num_columns; ++column) values[column] = 0;
    for (int k = 0; k < plan.stride; ++k) {
      const std::uint8_t server = plan.servers[token * plan.stride + k];
      if (server == kNoServer || context.masked[server]) continue;
      values[plan.column(token, k)] =
          mail_from(context, server).returned()[token * plan.stride + k];
    }
  });
}

}  // namespace fanfold::protocol
