// The owner sorts the choices of a chunk into lists, so that each server reads only its own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/core/worker.hpp"

namespace fanfold::protocol {

inline constexpr std::uint8_t kNoList = kNoServer;
static_assert(kMaxLists <= kNoList);

/// The tokens of one of this rank's own chunks.
struct Chunk {
  int index;
  int first_token;
  int num_tokens;
};

FANFOLD_WORK Chunk own_chunk(const Context& context, int index) {
  const int size = context.geometry.chunk_tokens;
  return {index, index * size, least(size, context.call.plan.num_tokens - index * size)};
}

/// Row `row` of the first input of `rank`, which must be in `context.lent`.
FANFOLD_WORK const std::byte* lent_row(const Context& context, int rank, std::int64_t row) {
  const Columns& columns = context.call.payloads[0];
  return context.lent[rank] +
         row * (rank == context.call.rank ? columns.from_pitch : columns.to_pitch);
}

/// The signal that tells the server of `list` about this owner's chunk.
FANFOLD_WORK Signal& post_signal(const Context& context, int chunk, int list) {
  const Geometry& geometry = context.geometry;
  Window& server = *context.windows[small_div(list, geometry.shares)];
  return server.posted[geometry.slot(chunk)]
                      [context.call.rank * geometry.shares + small_mod(list, geometry.shares)];
}

/// Finds each choice's row and list, and leaves each list's length in its cursor.
template <Mover W>
FANFOLD_WORK void route_choices(W& worker, const Context& context, const Chunk& chunk,
                                ListScratch& scratch) {
  const PlanView plan = context.call.plan;
  const int top_k = context.geometry.top_k;
  const int shares = context.geometry.shares;
  const int count = chunk.num_tokens * top_k;
  for (int list = worker.lane(); list < kMaxLists; list += W::kLanes) scratch.cursors[list] = 0;
  worker.sync();
  for_each_loaded(
      worker, count,
      [&](int i) {
        return plan.known_route(chunk.first_token + small_div(i, top_k), small_mod(i, top_k));
      },
      [&](int i, Route route) {
        if (i >= count) return;
        const int share = small_mod(small_div(i, top_k), shares);
        const int list = route.rank < 0 ? kNoList : route.rank * shares + share;
        scratch.rows[i] = route.row;
        scratch.lists[i] = static_cast<std::uint8_t>(list);
        if (list != kNoList) TeamAtomic<std::int32_t>(scratch.cursors[list]).fetch_add(1, kRelaxed);
      });
  worker.sync();
}

/// Turns the lists' lengths into their starts and tells the servers. Returns the total.
template <Mover W>
FANFOLD_WORK int place_lists(W& worker, const Context& context, int chunk, ListScratch& scratch) {
  const int num_lists = context.call.num_ranks * context.geometry.shares;
  int total = 0;
  for (int base = 0; base < num_lists; base += W::kLanes) {
    const int list = base + worker.lane();
    const int count = list < num_lists ? scratch.cursors[list] : 0;
    const int begin = running_sum(worker, count, total);
    if (list >= num_lists) continue;
    scratch.cursors[list] = begin;
    Signal& signal = post_signal(context, chunk, list);
    signal.begin = begin;
    signal.count = count;
  }
  worker.sync();
  return total;
}

/// How one choice stands among those of its token.
struct Siblings {
  /// Among the choices in the same list.
  bool first = true;
  bool last = true;
  bool any_routed = false;
  bool any_routed_later = false;
};

FANFOLD_WORK Siblings siblings_of(const std::uint8_t* token_lists, int top_k, int k) {
  Siblings siblings;
  const std::uint8_t mine = token_lists[k];
  for (int other = 0; other < top_k; ++other) {
    const std::uint8_t list = token_lists[other];
    siblings.first &= other >= k || list != mine;
    siblings.last &= other <= k || list != mine;
    siblings.any_routed |= list != kNoList;
    siblings.any_routed_later |= other > k && list != kNoList;
  }
  return siblings;
}

/// What the owner adds for a server's last choice of a token. A server sums and weights several
/// rows into a partial; a lone row arrives as it is, or is read where it lies.
FANFOLD_WORK Addend addend_for(const Context& context, int chunk, int server, const Entry& entry) {
  const std::byte* partial = context.geometry.rows(context.call.window, chunk) +
                             std::ptrdiff_t{entry.partial} * context.call.ring_pitch;
  const bool in_place = entry.first && context.lent[server] != nullptr;
  return {in_place ? lent_row(context, server, entry.row) : partial,
          entry.first ? entry.value : 1.0F, entry.token, false};
}

/// Writes the servers' entries for a chunk and, for a fold, the owner's addends.
template <Operation kOperation, Mover W>
FANFOLD_WORK void write_lists(W& worker, const Context& context, const Chunk& chunk,
                              ListScratch& scratch) {
  const Call& call = context.call;
  const Geometry& geometry = context.geometry;
  route_choices(worker, context, chunk, scratch);
  const int num_entries = place_lists(worker, context, chunk.index, scratch);

  std::int32_t* first_addends = geometry.first_addends(call.window, chunk.index);
  const int count = chunk.num_tokens * geometry.top_k;
  int num_partials = 0;
  int num_zeros = 0;
  for (int base = 0; base < count; base += W::kLanes) {
    const bool present = base + worker.lane() < count;
    const int i = least(base + worker.lane(), count - 1);
    const int token = small_div(i, geometry.top_k);
    const int k = small_mod(i, geometry.top_k);
    const int list = present && scratch.lists[i] != kNoList ? scratch.lists[i] : -1;

    Entry entry{scratch.rows[i], 1.0F, static_cast<std::uint16_t>(token), 0, 0, false, false};
    if (list >= 0 && (call.choice_values != nullptr || call.returned_values != nullptr)) {
      const std::int64_t owned = chunk.first_token + token;
      entry.column = static_cast<std::uint16_t>(call.plan.column(chunk.first_token + token, k));
      if (call.choice_values != nullptr) {
        entry.value = call.choice_values[owned * call.plan.num_columns + entry.column];
      }
    }
    const Siblings siblings = siblings_of(&scratch.lists[i - k], geometry.top_k, k);
    entry.first = siblings.first || call.invariant;
    entry.last = siblings.last || call.invariant;

    if constexpr (kOperation == Operation::kFold) {
      // A token's sum begins with the caller's addends. With none and no rows, it is zero.
      const bool begins = present && k == 0;
      const bool is_zero = begins && !siblings.any_routed && call.num_addends == 0;
      const bool adds = list >= 0 && entry.last;
      const std::uint32_t adding = worker.ballot(adds);
      const std::uint32_t zeros = worker.ballot(is_zero);
      entry.partial =
          static_cast<std::uint16_t>(num_partials + stdlib::popcount(adding & lanes_below(worker)));
      int index = entry.partial + num_zeros + stdlib::popcount(zeros & lanes_below(worker)) +
                  (begins ? token : token + 1) * call.num_addends;
      num_partials += stdlib::popcount(adding);
      num_zeros += stdlib::popcount(zeros);

      Addend* addends = geometry.addends(call.window, chunk.index);
      if (begins) first_addends[token] = index;
      if (is_zero) addends[index] = {nullptr, 1.0F, entry.token, true};
      for (int a = 0; begins && a < call.num_addends; ++a) {
        addends[index++] = {
            call.addends[a] + std::int64_t{chunk.first_token + token} * call.payloads[0].to_pitch,
            1.0F, entry.token, !siblings.any_routed && a == call.num_addends - 1};
      }
      if (adds) {
        Addend addend = addend_for(context, chunk.index, small_div(list, geometry.shares), entry);
        addend.last = !siblings.any_routed_later;
        addends[index] = addend;
      }
    }
    const int position = take_number(worker, scratch.cursors.data(), list);
    if (list >= 0) geometry.entries(call.window, chunk.index)[position] = entry;
  }
  if (worker.lane() == 0) {
    first_addends[chunk.num_tokens] =
        num_partials + num_zeros + chunk.num_tokens * call.num_addends;
    first_addends[chunk.num_tokens + 1] = num_entries;
  }
}

}  // namespace fanfold::protocol
