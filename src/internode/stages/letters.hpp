// The owner's side of a piece: letters and rows go out, and replies come back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "internode/stages/census.hpp"
#include "protocol/core/cells.hpp"
#include "protocol/ring/owner.hpp"

namespace fanfold::protocol {

/// The routes of the piece's tokens.
class OwnRoutes {
 public:
  /// A plan that has failed has none.
  FANFOLD_WORK OwnRoutes(const Context& context, const Errand& errand)
      : width_(context.is_open ? routes_per_token(context.call.plan) : 0),
        domain_size_(errand.topology.domain_size),
        routes_(context.call.plan.routes + std::int64_t{errand.first_token} * width_) {}

  [[nodiscard]] FANFOLD_WORK int width() const { return width_; }
  [[nodiscard]] FANFOLD_WORK Route at(int token, int k) const {
    return k < width_ ? routes_[token * width_ + k] : Route{-1, 0};
  }
  /// -1 for a choice without a row.
  [[nodiscard]] FANFOLD_WORK int domain(int token, int k) const {
    const int rank = at(token, k).rank;
    return rank < 0 ? -1 : rank / domain_size_;
  }
  /// Whether any of `count` choices from `first` on goes to `to`.
  [[nodiscard]] FANFOLD_WORK bool reach(int to, int token, int first, int count) const {
    bool any = false;
    // To the end, so that the loads are in flight together.
    FANFOLD_UNROLL_BY(8)
    for (int k = first; k < least(first + count, width_); ++k) {
      any |= static_cast<unsigned>(routes_[token * width_ + k].rank - to * domain_size_) <
             static_cast<unsigned>(domain_size_);
    }
    return any;
  }

 private:
  int width_;
  int domain_size_;
  const Route* routes_;
};

/// Where a choice of one of the piece's tokens lies in an array that is shaped like the routing.
FANFOLD_WORK std::int64_t routing_index(const Call& call, const Errand& errand, int token, int k) {
  const int owned = errand.first_token + token;
  return std::int64_t{owned} * call.plan.num_columns + call.plan.column(owned, k);
}

/// Run by one worker. Finds the entries of the letter to `domain`, and returns their number.
template <Signaller W>
FANFOLD_WORK int list_entries(W& worker, const Errand& errand, const OwnRoutes& routes,
                              int domain) {
  const Cut& cut = errand.piece.cut;
  const int per_token = cut.by_choice ? routes.width() : 1;
  const int count = errand.num_tokens * per_token;
  std::int32_t* first_choices = errand.piece.first_choices_to(domain);
  int num_entries = 0;
  for_each_loaded(
      worker, count,
      [&](int i) {
        return routes.reach(domain, i / per_token, i % per_token, cut.entry_choices());
      },
      [&](int i, bool goes) {
        const std::uint32_t going = worker.ballot(goes && i < count);
        if (goes && i < count) {
          first_choices[num_entries + stdlib::popcount(going & lanes_below(worker))] =
              i / per_token * cut.top_k + i % per_token;
        }
        num_entries += stdlib::popcount(going);
      });
  return num_entries;
}

/// Writes choice `j` of an entry.
FANFOLD_WORK void write_choice(const Context& context, const Errand& errand,
                               const OwnRoutes& routes, int domain, int index, int j) {
  const Call& call = context.call;
  const Piece& piece = errand.piece;
  const int choice = piece.first_choices_to(domain)[index] + j;
  const int token = choice / piece.cut.top_k;
  const int k = choice % piece.cut.top_k;
  const Route route = routes.at(token, k);
  const int place = route.rank - domain * errand.topology.domain_size;
  const bool goes = place >= 0 && place < errand.topology.domain_size;
  const bool has_value = goes && piece.cut.sends_values && call.choice_values != nullptr;
  const float value = has_value ? call.choice_values[routing_index(call, errand, token, k)] : 1.0F;

  const LetterEntry entry = piece.entry(errand.slot_to(domain), index);
  entry.rows[j] = route.row;
  entry.servers[j] = goes ? static_cast<std::uint8_t>(place) : kNoServer;
  if (piece.cut.sends_values) entry.values[j] = value;
  if (goes) piece.postings[choice] = index;
}

/// A team writes each domain's letter. Those of a rank that has failed only say so.
template <Signaller W>
FANFOLD_WORK void address_letters(W& worker, Context& context, const Errand& errand, int team) {
  const Piece& piece = errand.piece;
  const OwnRoutes routes(context, errand);
  const int choices = piece.cut.entry_choices();
  for (int domain = team; domain < errand.topology.num_domains();
       domain += context.call.num_teams) {
    Envelope& letter = piece.letter(errand.slot_to(domain));
    lead(worker, context, [&] {
      const int num_entries = list_entries(worker, errand, routes, domain);
      if (worker.lane() != 0) return true;
      piece.letter(domain).stamp = 0;
      piece.reply(errand.slot_to(domain)).stamp = 0;
      letter = seal(context, errand, num_entries);
      return true;
    });
    for_each_in_team(worker, context.call.team_size, letter.num_entries * choices, [&](int i) {
      write_choice(context, errand, routes, domain, i / choices, i % choices);
    });
  }
}

/// Copies or quantises a token for each entry of each letter.
template <Mover W>
FANFOLD_WORK void pack_rows(W& worker, const Context& context, const Errand& errand, int team) {
  const Call& call = context.call;
  const Piece& piece = errand.piece;
  Dealer dealer(worker, context, team, call.num_teams);
  const auto deal = [&](int terms, int row_bytes, auto take) {
    const Batches slots{errand.topology.num_domains(), piece.cut.slot_entries, terms, row_bytes};
    deal_cells(dealer, slots, [&](Cell cell) {
      const int slot = errand.slot_to(cell.batch);
      cell.num_tokens = least(cell.num_tokens, piece.letter(slot).num_entries - cell.first_token);
      if (cell.num_tokens <= 0) return;
      const std::int32_t* choices = piece.first_choices_to(cell.batch) + cell.first_token;
      const auto token_at = [&errand, choices](int i) {
        return errand.first_token + choices[i] / errand.piece.cut.top_k;
      };
      take(cell, token_at, piece.row(slot, cell.first_token));
    });
  };
  if (call.num_made() > 0) {
    deal(kMaxSparseRun, call.num_elements * 2,
         [&](const Cell& cell, auto token_at, std::byte* row) {
           quantise_token(worker, context, token_at(0), row, cell.first_byte / 2,
                          cell.num_bytes / 2);
         });
  }
  for (int p = call.num_made(); p < call.num_payloads; ++p) {
    const Columns& columns = call.payloads[p];
    deal(1, columns.num_bytes, [&](const Cell& cell, auto token_at, std::byte* rows) {
      const auto term_at = [&](int i) {
        return Term{
            columns.from + token_at(i) * columns.from_pitch + cell.first_byte,
            rows + std::ptrdiff_t{i} * piece.cut.row_pitch + columns.ring_offset + cell.first_byte,
            1.0F, true};
      };
      worker.fan_out(cell.num_tokens, term_at, cell.num_bytes, Flow::kIntoWindow);
    });
  }
}

/// Lists a token's sum: the caller's addends, then what each domain sent, by its last choice.
FANFOLD_WORK void list_addends(const Context& context, const Errand& errand,
                               const OwnRoutes& routes, int token) {
  const Call& call = context.call;
  const Piece& piece = errand.piece;
  Addend* addends = piece.addends_of(token);
  const std::int64_t offset = std::int64_t{errand.first_token + token} * call.payloads[0].to_pitch;
  int count = 0;
  for (; count < call.num_addends; ++count) {
    addends[count] = {call.addends[count] + offset, 1.0F, 0, false};
  }
  for (int k = 0; k < routes.width(); ++k) {
    const int domain = routes.domain(token, k);
    if (domain < 0 || (!call.invariant && routes.reach(domain, token, k + 1, routes.width())))
      continue;
    const bool is_weighted = call.invariant && call.choice_values != nullptr;
    addends[count++] = {
        piece.row(errand.slot_to(domain), piece.postings[token * piece.cut.top_k + k]),
        is_weighted ? call.choice_values[routing_index(call, errand, token, k)] : 1, 0, false};
  }
  if (count == 0) addends[count++] = {nullptr, 1.0F, 0, false};
  addends[count - 1].last = true;
  piece.num_addends[token] = count;
}

FANFOLD_WORK void return_values(const Context& context, const Errand& errand,
                                const OwnRoutes& routes, int token) {
  const Call& call = context.call;
  const Piece& piece = errand.piece;
  for (int k = 0; k < routes.width(); ++k) {
    const int domain = routes.domain(token, k);
    if (domain < 0) continue;
    const int entry = piece.postings[token * piece.cut.top_k + k];
    const float replied = piece.replied_values(
        errand.slot_to(domain))[entry * piece.cut.entry_choices() + (piece.cut.by_choice ? 0 : k)];
    float& value = call.returned_values[routing_index(call, errand, token, k)];
    value = call.adds_returned ? value + replied : replied;
  }
}

/// Run by one team.
template <Signaller W>
FANFOLD_WORK void collect_replies(W& worker, Context& context, const Errand& errand) {
  const Call& call = context.call;
  const bool are_sound = lead(worker, context, [&] {
    return open_envelopes(worker, context, errand, [&](int domain) -> const Envelope& {
      return errand.piece.reply(errand.slot_to(domain));
    });
  });
  if (!are_sound) return;
  if (call.returned_values != nullptr && !call.adds_returned) {
    float* values = call.returned_values + std::int64_t{errand.first_token} * call.plan.num_columns;
    for (int token = worker.index_in_team(); token < errand.num_tokens; token += call.team_size) {
      for (int i = worker.lane(); i < call.plan.num_columns; i += W::kLanes) {
        values[std::int64_t{token} * call.plan.num_columns + i] = 0;
      }
    }
    worker.sync_team();
  }
  const OwnRoutes routes(context, errand);
  for_each_in_team(worker, call.team_size, errand.num_tokens, [&](int token) {
    if (call.operation == Operation::kFold) list_addends(context, errand, routes, token);
    if (call.returned_values != nullptr) return_values(context, errand, routes, token);
  });
}

template <Mover W>
FANFOLD_WORK void unpack_rows(W& worker, const Context& context, const Errand& errand, int team) {
  const Columns& columns = context.call.payloads[0];
  const Piece& piece = errand.piece;
  Dealer dealer(worker, context, team, context.call.num_teams);
  deal_cells(
      dealer, {1, errand.num_tokens, kMaxSparseRun, columns.num_bytes}, [&](const Cell& cell) {
        const Addend* addends = piece.addends_of(cell.first_token);
        std::byte* to = columns.to +
                        std::int64_t{errand.first_token + cell.first_token} * columns.to_pitch +
                        cell.first_byte;
        const auto term_at = [addends, to, offset = cell.first_byte](int i) {
          const Addend addend = addends[i];
          return Term{addend.from == nullptr ? nullptr : addend.from + offset, to, addend.weight,
                      addend.last};
        };
        worker.fold(piece.num_addends[cell.first_token], term_at, cell.num_bytes,
                    Flow::kOutOfWindow);
      });
}

}  // namespace fanfold::protocol
