// The owner's side of a chunk: fill, post and drain.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/quantising.hpp"
#include "protocol/core/signals.hpp"
#include "protocol/ring/lists.hpp"

namespace fanfold::protocol {

struct TokenRange {
  int begin;
  int end;
};

/// The tokens of a chunk that fall to one part.
FANFOLD_WORK TokenRange part_of(const Context& context, const Chunk& chunk, int part) {
  const int each = ceil_div(chunk.num_tokens, context.geometry.parts);
  return {least(part * each, chunk.num_tokens), least((part + 1) * each, chunk.num_tokens)};
}

/// Quantises `count` elements of a token, from element `first` on, into a row of a window.
template <Mover W>
FANFOLD_WORK void quantise_token(W& worker, const Context& context, std::int64_t token,
                                 std::byte* row, int first, int count) {
  const Call& call = context.call;
  const NarrowFormat format = describe(call.quantisation);
  const Columns& scales = call.payloads[1];
  const auto global_bits = static_cast<std::uint32_t>(call.header.shared[kQuantisationField] >> 32);
  worker.quantise(
      {call.payloads[0].from + token * call.payloads[0].from_pitch + std::ptrdiff_t{first} * 2,
       row + first / format.elements_per_byte,
       row + scales.ring_offset + format.scales_bytes(first), count, call.quantisation,
       float_of(global_bits)});
  // Scales that travel as words are padded with zeros.
  const std::int64_t made = format.scales_bytes(first + count);
  if (first + count == call.num_elements && made < scales.num_bytes) {
    worker.fill(row + scales.ring_offset + made, scales.num_bytes - made, 0);
  }
}

/// Copies tokens into the slot, unless every server can read them where they are.
template <bool kMayQuantise, Mover W>
FANFOLD_WORK void fill(W& worker, const Context& context, const Chunk& chunk, int part) {
  const Call& call = context.call;
  const TokenRange range = part_of(context, chunk, part);
  for (int token = range.begin; kMayQuantise && call.num_made() > 0 && token < range.end; ++token) {
    std::byte* row =
        context.geometry.rows(call.window, chunk.index) + std::ptrdiff_t{token} * call.ring_pitch;
    quantise_token(worker, context, chunk.first_token + token, row, 0, call.num_elements);
  }
  if (call.num_ranks == 1) return;
  for (int p = call.lends ? 1 : call.num_made(); p < call.num_payloads; ++p) {
    const Columns& columns = call.payloads[p];
    const auto term_at = [&](int i) {
      const std::int64_t token = range.begin + i;
      std::byte* slot = context.geometry.rows(call.window, chunk.index) + columns.ring_offset;
      return Term{columns.from + (chunk.first_token + token) * columns.from_pitch,
                  slot + token * call.ring_pitch, 1.0F, true};
    };
    worker.fan_out(range.end - range.begin, term_at, columns.num_bytes, Flow::kIntoWindow);
  }
}

/// Sums each token's addends into the output.
template <Mover W>
FANFOLD_WORK void drain(W& worker, const Context& context, const Chunk& chunk, int part) {
  const Call& call = context.call;
  const Columns& columns = call.payloads[0];
  const TokenRange range = part_of(context, chunk, part);
  const std::int32_t* first_addends = context.geometry.first_addends(call.window, chunk.index);
  const int begin = first_addends[range.begin];
  const Addend* addends = context.geometry.addends(call.window, chunk.index) + begin;
  const auto term_at = [&columns, addends, first_token = std::int64_t{chunk.first_token}](int i) {
    const Addend addend = addends[i];
    return Term{addend.from, columns.to + (first_token + addend.token) * columns.to_pitch,
                addend.weight, addend.last};
  };
  worker.fold(first_addends[range.end] - begin, term_at, columns.num_bytes, Flow::kOutOfWindow);
}

/// Hands the caller the values that servers left in the entries.
template <Mover W>
FANFOLD_WORK void collect_values(W& worker, const Context& context, const Chunk& chunk) {
  const Call& call = context.call;
  const std::int64_t columns = call.plan.num_columns;
  float* values = call.returned_values + chunk.first_token * columns;
  if (!call.adds_returned) {
    worker.fill(reinterpret_cast<std::byte*>(values), chunk.num_tokens * columns * 4, 0);
    worker.sync();
  }
  const Entry* entries = context.geometry.entries(call.window, chunk.index);
  const int count = context.geometry.first_addends(call.window, chunk.index)[chunk.num_tokens + 1];
  for_each_loaded(
      worker, count, [&](int i) { return entries[i]; },
      [&](int i, const Entry& entry) {
        if (i >= count) return;
        float& value = values[entry.token * columns + entry.column];
        value = call.adds_returned ? value + entry.value : entry.value;
      });
}

/// One part of a round on the owner: empty the slot of its last chunk, then ready it for the next.
/// Part 0 has the lists and the others have the rows. Whichever finishes last posts the chunk.
template <Operation kOperation, Mover W>
[[nodiscard]] FANFOLD_WORK bool own(W& worker, const Context& context, int round, int part) {
  const Call& call = context.call;
  const Geometry& geometry = context.geometry;
  const int slot = geometry.slot(round);
  const int num_lists = call.num_ranks * geometry.shares;

  if (const int previous = round - geometry.num_slots; previous >= 0) {
    if (!await(worker, context, call.window->done[slot].data(), num_lists,
               stamp_of(context.number, previous), 0, geometry.shares)) {
      return false;
    }
    if (part == 0 && call.returned_values != nullptr) {
      collect_values(worker, context, own_chunk(context, previous));
    }
    if constexpr (kOperation == Operation::kFold) {
      if (part > 0) drain(worker, context, own_chunk(context, previous), part - 1);
    }
  }
  if (round >= context.schedule.own_chunks) return true;

  if (part == 0) {
    worker.with_scratch([&](ListScratch& scratch) {
      write_lists<kOperation>(worker, context, own_chunk(context, round), scratch);
    });
  } else if constexpr (kOperation != Operation::kFold) {
    fill<kOperation == Operation::kFanOut>(worker, context, own_chunk(context, round), part - 1);
    worker.finish_moves();
  }
  if (arrives_last(worker, context.state().parts_done[slot],
                   context.schedule.own_items_in(round))) {
    publish(worker, num_lists, stamp_of(context.number, round),
            [&](int list) { return &post_signal(context, round, list); });
  }
  return true;
}

}  // namespace fanfold::protocol
