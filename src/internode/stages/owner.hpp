// The owner's side of a piece: metadata and rows go out, and replies come back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "internode/stages/gathered_counts.hpp"
#include "protocol/core/tiles.hpp"
#include "protocol/ring/owner.hpp"

namespace fanfold::protocol {

/// The routes of the piece's tokens.
class OwnRoutes {
 public:
  /// A plan that has failed has none.
  FANFOLD_WORK OwnRoutes(const Context& context, const StepArguments& arguments)
      : width_(context.is_open ? routes_per_token(context.call.plan) : 0),
        domain_size_(arguments.topology.domain_size),
        routes_(context.call.plan.routes + std::int64_t{arguments.first_token} * width_) {}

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
FANFOLD_WORK std::int64_t routing_index(const Call& call, const StepArguments& arguments, int token,
                                        int k) {
  const int owned = arguments.first_token + token;
  return std::int64_t{owned} * call.plan.num_columns + call.plan.column(owned, k);
}

/// Run by one worker. Finds the entries of the metadata to `domain`, and returns their number.
template <Signaller W>
FANFOLD_WORK int list_entries(W& worker, const StepArguments& arguments, const OwnRoutes& routes,
                              int domain) {
  const Cut& cut = arguments.piece.cut;
  const int per_token = cut.by_choice ? routes.width() : 1;
  const int count = arguments.num_tokens * per_token;
  std::int32_t* first_choices = arguments.piece.first_choices_to(domain);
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
FANFOLD_WORK void write_choice(const Context& context, const StepArguments& arguments,
                               const OwnRoutes& routes, int domain, int index, int j) {
  const Call& call = context.call;
  const Piece& piece = arguments.piece;
  const int choice = piece.first_choices_to(domain)[index] + j;
  const int token = choice / piece.cut.top_k;
  const int k = choice % piece.cut.top_k;
  const Route route = routes.at(token, k);
  const int place = route.rank - domain * arguments.topology.domain_size;
  const bool goes = place >= 0 && place < arguments.topology.domain_size;
  const bool has_value = goes && piece.cut.sends_values && call.choice_values != nullptr;
  const float value =
      has_value ? call.choice_values[routing_index(call, arguments, token, k)] : 1.0F;

  const MetadataEntry entry = piece.entry(arguments.slot_to(domain), index);
  entry.rows[j] = route.row;
  entry.servers[j] = goes ? static_cast<std::uint8_t>(place) : kNoServer;
  if (piece.cut.sends_values) entry.values[j] = value;
  if (goes) piece.postings[choice] = index;
}

/// A team writes each domain's route metadata. That of a rank that has failed only says so.
template <Signaller W>
FANFOLD_WORK void write_metadata(W& worker, Context& context, const StepArguments& arguments,
                                 int team) {
  const Piece& piece = arguments.piece;
  const OwnRoutes routes(context, arguments);
  const int choices = piece.cut.entry_choices();
  for (int domain = team; domain < arguments.topology.num_domains();
       domain += context.call.num_teams) {
    MessageHeader& metadata = piece.metadata(arguments.slot_to(domain));
    lead(worker, context, [&] {
      const int num_entries = list_entries(worker, arguments, routes, domain);
      if (worker.lane() != 0) return true;
      piece.metadata(domain).stamp = 0;
      piece.reply(arguments.slot_to(domain)).stamp = 0;
      metadata = make_header(context, arguments, num_entries);
      return true;
    });
    for_each_in_team(worker, context.call.team_size, metadata.num_entries * choices, [&](int i) {
      write_choice(context, arguments, routes, domain, i / choices, i % choices);
    });
  }
}

/// Copies or quantises a token for each entry of each domain's metadata.
template <Mover W>
FANFOLD_WORK void pack_rows(W& worker, const Context& context, const StepArguments& arguments,
                            int team) {
  const Call& call = context.call;
  const Piece& piece = arguments.piece;
  TileIterator tiles(worker, context, team, call.num_teams);
  const auto for_each = [&](int terms, int row_bytes, auto take) {
    const Batches slots{arguments.topology.num_domains(), piece.cut.slot_entries, terms, row_bytes};
    for_each_tile(tiles, slots, [&](Tile tile) {
      const int slot = arguments.slot_to(tile.batch);
      tile.num_tokens = least(tile.num_tokens, piece.metadata(slot).num_entries - tile.first_token);
      if (tile.num_tokens <= 0) return;
      const std::int32_t* choices = piece.first_choices_to(tile.batch) + tile.first_token;
      const auto token_at = [&arguments, choices](int i) {
        return arguments.first_token + choices[i] / arguments.piece.cut.top_k;
      };
      take(tile, token_at, piece.row(slot, tile.first_token));
    });
  };
  if (call.num_made() > 0) {
    for_each(kMaxSparseRun, call.num_elements * 2,
             [&](const Tile& tile, auto token_at, std::byte* row) {
               quantise_token(worker, context, token_at(0), row, tile.first_byte / 2,
                              tile.num_bytes / 2);
             });
  }
  for (int p = call.num_made(); p < call.num_payloads; ++p) {
    const Columns& columns = call.payloads[p];
    for_each(1, columns.num_bytes, [&](const Tile& tile, auto token_at, std::byte* rows) {
      const auto term_at = [&](int i) {
        return Term{
            columns.from + token_at(i) * columns.from_pitch + tile.first_byte,
            rows + std::ptrdiff_t{i} * piece.cut.row_pitch + columns.ring_offset + tile.first_byte,
            1.0F, true};
      };
      worker.fan_out(tile.num_tokens, term_at, tile.num_bytes, Flow::kIntoWindow);
    });
  }
}

/// Lists a token's sum: the caller's addends, then what each domain sent, by its last choice.
FANFOLD_WORK void list_addends(const Context& context, const StepArguments& arguments,
                               const OwnRoutes& routes, int token) {
  const Call& call = context.call;
  const Piece& piece = arguments.piece;
  Addend* addends = piece.addends_of(token);
  const std::int64_t offset =
      std::int64_t{arguments.first_token + token} * call.payloads[0].to_pitch;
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
        piece.row(arguments.slot_to(domain), piece.postings[token * piece.cut.top_k + k]),
        is_weighted ? call.choice_values[routing_index(call, arguments, token, k)] : 1, 0, false};
  }
  if (count == 0) addends[count++] = {nullptr, 1.0F, 0, false};
  addends[count - 1].last = true;
  piece.num_addends[token] = count;
}

FANFOLD_WORK void return_values(const Context& context, const StepArguments& arguments,
                                const OwnRoutes& routes, int token) {
  const Call& call = context.call;
  const Piece& piece = arguments.piece;
  for (int k = 0; k < routes.width(); ++k) {
    const int domain = routes.domain(token, k);
    if (domain < 0) continue;
    const int entry = piece.postings[token * piece.cut.top_k + k];
    const float replied = piece.replied_values(arguments.slot_to(
        domain))[entry * piece.cut.entry_choices() + (piece.cut.by_choice ? 0 : k)];
    float& value = call.returned_values[routing_index(call, arguments, token, k)];
    value = call.adds_returned ? value + replied : replied;
  }
}

/// Run by one team.
template <Signaller W>
FANFOLD_WORK void collect_replies(W& worker, Context& context, const StepArguments& arguments) {
  const Call& call = context.call;
  const bool are_sound = lead(worker, context, [&] {
    return validate_messages(worker, context, arguments, [&](int domain) -> const MessageHeader& {
      return arguments.piece.reply(arguments.slot_to(domain));
    });
  });
  if (!are_sound) return;
  if (call.returned_values != nullptr && !call.adds_returned) {
    float* values =
        call.returned_values + std::int64_t{arguments.first_token} * call.plan.num_columns;
    for (int token = worker.index_in_team(); token < arguments.num_tokens;
         token += call.team_size) {
      for (int i = worker.lane(); i < call.plan.num_columns; i += W::kLanes) {
        values[std::int64_t{token} * call.plan.num_columns + i] = 0;
      }
    }
    worker.sync_team();
  }
  const OwnRoutes routes(context, arguments);
  for_each_in_team(worker, call.team_size, arguments.num_tokens, [&](int token) {
    if (call.operation == Operation::kFold) list_addends(context, arguments, routes, token);
    if (call.returned_values != nullptr) return_values(context, arguments, routes, token);
  });
}

template <Mover W>
FANFOLD_WORK void unpack_rows(W& worker, const Context& context, const StepArguments& arguments,
                              int team) {
  const Columns& columns = context.call.payloads[0];
  const Piece& piece = arguments.piece;
  TileIterator tiles(worker, context, team, context.call.num_teams);
  for_each_tile(
      tiles, {1, arguments.num_tokens, kMaxSparseRun, columns.num_bytes}, [&](const Tile& tile) {
        const Addend* addends = piece.addends_of(tile.first_token);
        std::byte* to = columns.to +
                        std::int64_t{arguments.first_token + tile.first_token} * columns.to_pitch +
                        tile.first_byte;
        const auto term_at = [addends, to, offset = tile.first_byte](int i) {
          const Addend addend = addends[i];
          return Term{addend.from == nullptr ? nullptr : addend.from + offset, to, addend.weight,
                      addend.last};
        };
        worker.fold(piece.num_addends[tile.first_token], term_at, tile.num_bytes,
                    Flow::kOutOfWindow);
      });
}

}  // namespace fanfold::protocol
