// The forwarder's side of a piece.
#pragma once

#include "internode/stages/relaying.hpp"

namespace fanfold::protocol {

/// Turns the metadata into the plan of one batch, with a token for each place in each slot.
template <Signaller W>
FANFOLD_WORK void admit_metadata(W& worker, Context& context, const StepArguments& arguments,
                                 int team) {
  const Piece& piece = arguments.piece;
  const int choices = piece.cut.entry_choices();
  const int num_tokens = arguments.topology.num_domains() * piece.cut.slot_entries;
  const bool are_sound = lead(worker, context, [&] {
    if (team == 0 && worker.lane() == 0) {
      const PlanSummary& whole = *context.call.plan.summary;
      piece.summary->call = whole.call;
      piece.summary->has_rows = whole.has_rows;
      piece.summary->top_k = least(whole.top_k, choices);
      piece.summary->max_tokens = num_tokens;
    }
    return validate_messages(worker, context, arguments, [&](int domain) -> const MessageHeader& {
      return piece.metadata(domain);
    });
  });
  for_each_in_launch(worker, context.call, team, are_sound ? num_tokens * choices : 0, [&](int i) {
    const int domain = i / choices / piece.cut.slot_entries;
    const int index = i / choices % piece.cut.slot_entries;
    const MetadataEntry entry = piece.entry(domain, index);
    const int k = i % choices;
    // The metadata of a sender that has failed may hold anything, and its commit flag is yet to be
    // missed.
    const bool has_row = index < piece.metadata(domain).num_entries &&
                         entry.servers[k] < arguments.topology.domain_size && entry.rows[k] >= 0 &&
                         entry.rows[k] < arguments.num_rows[entry.servers[k]];
    piece.routes[i] = has_row ? Route{entry.servers[k], entry.rows[k]} : Route{-1, 0};
    if (has_row && piece.cut.sends_values) piece.values[i] = entry.values[k];
  });
}

/// The domain's sums are already in the slots.
template <Signaller W>
FANFOLD_WORK void write_replies(W& worker, const Context& context, const StepArguments& arguments,
                                int team) {
  const Piece& piece = arguments.piece;
  const int num_domains = arguments.topology.num_domains();
  const int each = piece.cut.slot_entries * piece.cut.entry_choices();
  for_each_in_launch(worker, context.call, team, num_domains,
                     [&](int domain) { piece.reply(domain) = make_header(context, arguments, 0); });
  for_each_in_launch(worker, context.call, team, piece.cut.returns_values ? num_domains * each : 0,
                     [&](int i) { piece.replied_values(i / each)[i % each] = piece.returned[i]; });
}

}  // namespace fanfold::protocol
