// The server's side of a call: serve each owner's lists.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/core/output.hpp"
#include "protocol/core/signals.hpp"
#include "protocol/ring/lists.hpp"

namespace fanfold::protocol {

/// One list of one owner's chunk.
struct Job {
  int owner;
  int chunk;
  Entry* entries;
  int count;
};

/// Where the server reads a token of payload `p`: in the owner's input if it may, else in the slot.
FANFOLD_WORK const std::byte* token_source(const Context& context, const Job& job, int p,
                                           std::int64_t token) {
  const Call& call = context.call;
  const Columns& columns = call.payloads[p];
  const std::int64_t owned = std::int64_t{job.chunk} * context.geometry.chunk_tokens + token;
  if (p >= call.num_made()) {
    if (job.owner == call.rank) return columns.from + owned * columns.from_pitch;
    if (p == 0 && context.lent[job.owner] != nullptr) return lent_row(context, job.owner, owned);
  }
  return context.geometry.rows(context.windows[job.owner], job.chunk) + columns.ring_offset +
         token * call.ring_pitch;
}

FANFOLD_WORK Term fan_out_term(const Context& context, const Job& job, int p, const Entry& entry) {
  const Columns& columns = context.call.payloads[p];
  return {token_source(context, job, p, entry.token),
          columns.to + std::int64_t{entry.row} * columns.to_pitch, entry.value, entry.last};
}

template <Mover W>
FANFOLD_WORK void serve_fan_out(W& worker, const Context& context, const Job& job) {
  const Call& call = context.call;
  for (int p = 0; p < call.num_payloads; ++p) {
    if (call.payloads[p].layout != WordLayout::kRows) {
      scatter(worker, call, call.payloads[p], job.count, [&](int i) {
        const Entry entry = job.entries[i];
        return Source{token_source(context, job, p, entry.token), entry.row};
      });
      continue;
    }
    const auto term_at = [&](int i) {
      return fan_out_term(context, job, p, Entry{job.entries[i]});
    };
    worker.fan_out(job.count, term_at, call.payloads[p].num_bytes, Flow::kOutOfWindow);
  }
  if (call.delivered_values == nullptr) return;
  for (int i = worker.lane(); i < job.count; i += W::kLanes) {
    const Entry entry = job.entries[i];
    call.delivered_values[entry.row] = entry.value;
  }
}

template <Mover W>
FANFOLD_WORK void serve_scale(W& worker, const Context& context, const Job& job) {
  const Columns& columns = context.call.payloads[0];
  const auto term_at = [&](int i) {
    const Entry entry = job.entries[i];
    return ScaledTerm{fan_out_term(context, job, 0, entry),
                      context.call.forward_rows + std::int64_t{entry.row} * columns.to_pitch,
                      &job.entries[i].value};
  };
  worker.scale(job.count, term_at, columns.num_bytes);
}

template <Mover W>
FANFOLD_WORK void serve_fold(W& worker, const Context& context, const Job& job) {
  const auto term_at = [&context, job](int i) {
    const Call& call = context.call;
    const Entry entry = job.entries[i];
    const bool read_in_place = entry.first && entry.last && (call.lends || job.owner == call.rank);
    std::byte* partial = context.geometry.rows(context.windows[job.owner], job.chunk) +
                         std::ptrdiff_t{entry.partial} * call.ring_pitch;
    return Term{lent_row(context, call.rank, entry.row), read_in_place ? nullptr : partial,
                entry.value, entry.last};
  };
  const Call& call = context.call;
  worker.fold(job.count, term_at, call.payloads[0].num_bytes, Flow::kIntoWindow);
  if (call.row_values != nullptr) {
    worker.sync();
    for (int i = worker.lane(); i < job.count; i += W::kLanes) {
      job.entries[i].value = call.row_values[job.entries[i].row];
    }
  }
  worker.finish_moves();
}

/// Serves one list of `chunk`. Each rank starts with another owner, so links are used in turn.
template <Operation kOperation, Mover W>
[[nodiscard]] FANFOLD_WORK bool serve(W& worker, const Context& context, int chunk, int index) {
  const Call& call = context.call;
  const Geometry& geometry = context.geometry;
  const int owner = small_mod(call.rank + index, call.num_ranks);
  const int share = small_div(index, call.num_ranks);
  if (std::int64_t{chunk} * geometry.chunk_tokens >= context.num_tokens[owner]) return true;

  const int slot = geometry.slot(chunk);
  Signal& posted = call.window->posted[slot][owner * geometry.shares + share];
  if (!await(worker, context, &posted, 1, stamp_of(context.number, chunk), owner)) return false;

  const Job job{owner, chunk, geometry.entries(context.windows[owner], chunk) + posted.begin,
                posted.count};
  if constexpr (kOperation == Operation::kFanOut) serve_fan_out(worker, context, job);
  if constexpr (kOperation == Operation::kScale) serve_scale(worker, context, job);
  if constexpr (kOperation == Operation::kFold) serve_fold(worker, context, job);

  publish(worker, 1, stamp_of(context.number, chunk), [&](int /*only*/) {
    return &context.windows[owner]->done[slot][call.rank * geometry.shares + share];
  });
  return true;
}

}  // namespace fanfold::protocol
