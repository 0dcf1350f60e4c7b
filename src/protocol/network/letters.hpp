// The owner's side of a piece: letters and rows go out, and replies come back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/cells.hpp"
#include "protocol/network/census.hpp"
#include "protocol/owner.hpp"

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

/// Some choices of a token that share an entry. `last` is the last that goes to the domain, or -1.
struct Choices {
  int token;
  int first;
  int last;
};

FANFOLD_WORK void write_entry(const Context& context, const Errand& errand, const OwnRoutes& routes,
                              int domain, int index, Choices choices) {
  const Call& call = context.call;
  const Piece& piece = errand.piece;
  const LetterEntry entry = piece.entry(errand.slot_to(domain), index);
  const int token = choices.token;
  piece.entry_tokens[domain * piece.cut.slot_entries + index] = errand.first_token + token;
  for (int j = 0; j < piece.cut.entry_choices(); ++j) {
    const int k = choices.first + j;
    const Route route = routes.at(token, k);
    const bool goes = routes.domain(token, k) == domain;
    entry.rows[j] = route.row;
    entry.servers[j] =
        goes ? static_cast<std::uint8_t>(route.rank % errand.topology.domain_size) : kNoServer;
    if (piece.cut.sends_values) {
      entry.values[j] = goes && call.choice_values != nullptr
                            ? call.choice_values[routing_index(call, errand, token, k)]
                            : 1.0F;
    }
    if (goes) {
      piece.postings[token * piece.cut.top_k + k] = {static_cast<std::uint32_t>(index) & INT32_MAX,
                                                     k == choices.last ? 1U : 0U};
    }
  }
}

/// A worker writes each domain's letter. Those of a rank that has failed only say so.
template <Signaller W>
FANFOLD_WORK void address_letters(W& worker, const Context& context, const Errand& errand) {
  const Piece& piece = errand.piece;
  const OwnRoutes routes(context, errand);
  const int per_token = piece.cut.by_choice ? routes.width() : 1;
  const int count = errand.num_tokens * per_token;
  for (int domain = worker.index_in_team(); domain < errand.topology.num_domains();
       domain += context.call.team_size) {
    int num_entries = 0;
    for (int base = 0; base < count; base += W::kLanes) {
      const int i = base + worker.lane();
      Choices choices{i / per_token, i % per_token, -1};
      for (int j = 0; j < piece.cut.entry_choices() && i < count; ++j) {
        if (routes.domain(choices.token, choices.first + j) == domain) {
          choices.last = choices.first + j;
        }
      }
      const std::uint32_t going = worker.ballot(choices.last >= 0);
      if (choices.last >= 0) {
        write_entry(context, errand, routes, domain,
                    num_entries + stdlib::popcount(going & lanes_below(worker)), choices);
      }
      num_entries += stdlib::popcount(going);
    }
    if (worker.lane() != 0) continue;
    piece.letter(domain).stamp = 0;
    piece.reply(errand.slot_to(domain)).stamp = 0;
    piece.letter(errand.slot_to(domain)) = seal(context, errand, num_entries);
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
      take(cell, piece.entry_tokens + cell.batch * piece.cut.slot_entries + cell.first_token,
           piece.row(slot, cell.first_token));
    });
  };
  if (call.num_made() > 0) {
    deal(kMaxSparseRun, call.num_elements * 2,
         [&](const Cell& cell, const std::int32_t* tokens, std::byte* row) {
           quantise_token(worker, context, *tokens, row, cell.first_byte / 2, cell.num_bytes / 2);
         });
  }
  for (int p = call.num_made(); p < call.num_payloads; ++p) {
    const Columns& columns = call.payloads[p];
    deal(1, columns.num_bytes, [&](const Cell& cell, const std::int32_t* tokens, std::byte* rows) {
      const auto term_at = [&](int i) {
        return Term{
            columns.from + tokens[i] * columns.from_pitch + cell.first_byte,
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
  Addend* addends = piece.addends + token * (piece.cut.top_k + kMaxAddends);
  const std::int64_t offset = std::int64_t{errand.first_token + token} * call.payloads[0].to_pitch;
  int count = 0;
  for (; count < call.num_addends; ++count) {
    addends[count] = {call.addends[count] + offset, 1.0F, 0, false};
  }
  for (int k = 0; k < routes.width(); ++k) {
    const int domain = routes.domain(token, k);
    if (domain < 0) continue;
    const Posting posting = piece.postings[token * piece.cut.top_k + k];
    if (posting.is_last == 0) continue;
    const bool is_weighted = call.invariant && call.choice_values != nullptr;
    addends[count++] = {piece.row(errand.slot_to(domain), static_cast<int>(posting.entry)),
                        is_weighted ? call.choice_values[routing_index(call, errand, token, k)] : 1,
                        0, false};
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
    const auto entry = static_cast<int>(piece.postings[token * piece.cut.top_k + k].entry);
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
        const Addend* addends = piece.addends + cell.first_token * (piece.cut.top_k + kMaxAddends);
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
