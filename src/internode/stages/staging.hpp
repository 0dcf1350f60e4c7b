// The memory through which a rank's tokens pass between domains.
//
// A call is cut into pieces of consecutive tokens. A piece has a slot for each domain that this
// rank sends to, and one for each that it acts for. A slot holds route metadata, the rows
// that the metadata lists, and a reply.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/topology.hpp"
#include "protocol/plan/plan_view.hpp"
#include "protocol/ring/geometry.hpp"

namespace fanfold::protocol {

/// Pieces in flight: one being sent, one being served, and one coming back.
inline constexpr int kPiecesInFlight = 3;

/// The header fields from kPlanField on that only the device knows in full.
inline constexpr int kNumDeviceFields = kQuantisationField - kPlanField + 1;

/// Begins all route metadata and every reply.
struct MessageHeader {
  /// Zero until it arrives.
  std::uint64_t stamp;
  std::array<std::uint64_t, kNumDeviceFields> fields;
  std::int32_t num_entries;
  /// What has ended the sender's group, if anything.
  Fault fault;
};

/// What the route metadata says of one row: where each of its choices goes in the receiver's
/// domain.
struct MetadataEntry {
  std::int32_t* rows;
  float* values;
  /// kNoServer for a choice that goes elsewhere.
  std::uint8_t* servers;
};

/// What the hosts have agreed on for all pieces of a call.
struct Cut {
  /// Tokens in a piece.
  int num_tokens;
  /// Entries that a slot has room for.
  int slot_entries;
  /// The most choices of a token.
  int top_k;
  int row_pitch;
  /// Whether there is an entry for each choice, or for each token and domain.
  bool by_choice;
  bool sends_values;
  bool returns_values;

  [[nodiscard]] FANFOLD_HD constexpr int entry_choices() const { return by_choice ? 1 : top_k; }
  [[nodiscard]] FANFOLD_HD constexpr int entry_bytes() const {
    return round_up(entry_choices() * (sends_values ? 9 : 5), 4);
  }
  [[nodiscard]] FANFOLD_HD constexpr std::int64_t metadata_bytes(std::int64_t entries) const {
    return std::int64_t{sizeof(MessageHeader)} + entries * entry_bytes();
  }
  [[nodiscard]] FANFOLD_HD constexpr std::int64_t reply_bytes(std::int64_t entries) const {
    return std::int64_t{sizeof(MessageHeader)} +
           (returns_values ? entries * entry_choices() * 4 : 0);
  }
};

struct Piece {
  Cut cut;
  std::byte* metadata_slots;
  std::byte* replies;
  std::byte* rows;
  std::int64_t metadata_pitch;
  std::int64_t reply_pitch;

  // The rank's own tokens.
  /// [domains][slot_entries]: each entry's token in the piece, times top_k, plus its first choice.
  std::int32_t* first_choices;
  /// [num_tokens][top_k]: each choice's entry in the metadata to its domain.
  std::int32_t* postings;
  Addend* addends;            // [num_tokens][top_k + kMaxAddends]
  std::int32_t* num_addends;  // [num_tokens]

  // The batch that the rank owns within its domain: all slots that it acts for.
  PlanSummary* summary;
  Route* routes;    // [domains][slot_entries][entry_choices]
  float* values;    // the same
  float* returned;  // the same

  /// The slot for `domain`'s tokens is number `domain`. This is that of the tokens sent there.
  [[nodiscard]] FANFOLD_HD static int slot_to(const Topology& topology, int domain) {
    return domain == topology.domain() ? domain : topology.num_domains() + domain;
  }
  [[nodiscard]] FANFOLD_HD MessageHeader& metadata(int slot) const {
    return *reinterpret_cast<MessageHeader*>(metadata_slots + slot * metadata_pitch);
  }
  [[nodiscard]] FANFOLD_HD MessageHeader& reply(int slot) const {
    return *reinterpret_cast<MessageHeader*>(replies + slot * reply_pitch);
  }
  [[nodiscard]] FANFOLD_HD MetadataEntry entry(int slot, int index) const {
    auto* first = reinterpret_cast<std::int32_t*>(metadata_slots + slot * metadata_pitch +
                                                  cut.metadata_bytes(index));
    auto* numbers = reinterpret_cast<float*>(first + cut.entry_choices());
    return {
        first, numbers,
        reinterpret_cast<std::uint8_t*>(numbers + (cut.sends_values ? cut.entry_choices() : 0))};
  }
  [[nodiscard]] FANFOLD_HD std::int32_t* first_choices_to(int domain) const {
    return first_choices + std::ptrdiff_t{domain} * cut.slot_entries;
  }
  [[nodiscard]] FANFOLD_HD Addend* addends_of(int token) const {
    return addends + std::ptrdiff_t{token} * (cut.top_k + kMaxAddends);
  }
  [[nodiscard]] FANFOLD_HD float* replied_values(int slot) const {
    return reinterpret_cast<float*>(&reply(slot) + 1);
  }
  [[nodiscard]] FANFOLD_HD std::byte* row(int slot, int index) const {
    return rows + (std::int64_t{slot} * cut.slot_entries + index) * cut.row_pitch;
  }
};

/// What each rank tells all others when they plan. Its count for each segment follows it.
struct RankCounts {
  std::uint64_t stamp;
  Header header;

  [[nodiscard]] FANFOLD_HD std::int32_t* counts() {
    return reinterpret_cast<std::int32_t*>(this + 1);
  }
};

/// An item of every rank, rail after rail, so that one message carries a whole rail's.
template <class Item>
struct Gathered {
  std::byte* items;
  std::int64_t pitch;

  [[nodiscard]] FANFOLD_HD Item& of(const Topology& topology, int rank) const {
    const int index =
        rank % topology.domain_size * topology.num_domains() + rank / topology.domain_size;
    return *reinterpret_cast<Item*>(items + index * pitch);
  }
};

class Staging {
 public:
  constexpr Staging(std::int64_t window_bytes, const Topology& topology)
      : num_ranks_(topology.num_ranks), num_domains_(topology.num_domains()) {
    // With many domains, messages stay large enough for a network at the price of more memory.
    constexpr std::int64_t kMostSlotsInAWindow = 256;
    constexpr std::int64_t kLeastSlotBytes = 64 << 10;
    constexpr std::int64_t kMostSlotBytes = 64 << 20;
    const auto slots =
        least<std::int64_t>(kPiecesInFlight * slots_per_piece(), kMostSlotsInAWindow);
    slot_bytes_ =
        bounded(window_bytes / slots / kLineBytes * kLineBytes, kLeastSlotBytes, kMostSlotBytes);
  }

  [[nodiscard]] constexpr std::int64_t num_bytes() const {
    return most(kPiecesInFlight * slots_per_piece() * slot_bytes_,
                num_ranks_ * counts_pitch(kMaxExperts));
  }

  /// Wider rows take several passes. `entries` are those of one token in one slot.
  [[nodiscard]] constexpr std::int64_t widest_row(int entries) const {
    const int choices = entries > 1 ? 1 : kMaxTopK;
    return ((slot_bytes_ - kSpareBytes) / entries - table_bytes(choices)) / 16 * 16;
  }
  [[nodiscard]] constexpr int most_entries(const Cut& cut) const {
    return static_cast<int>((slot_bytes_ - kSpareBytes) /
                            (cut.row_pitch + table_bytes(cut.entry_choices())));
  }
  [[nodiscard]] constexpr int most_tokens(const Cut& cut) const {
    return static_cast<int>(
        (slot_bytes_ - kSpareBytes) /
        (cut.top_k * sizeof(std::int32_t) + (cut.top_k + kMaxAddends) * sizeof(Addend) + 4));
  }

  [[nodiscard]] static constexpr Gathered<RankCounts> gathered_counts(std::byte* memory,
                                                                      int num_segments) {
    return {memory, counts_pitch(num_segments)};
  }

  [[nodiscard]] Piece piece(std::byte* memory, const Cut& cut, int index) const {
    std::byte* next = memory + index % kPiecesInFlight * slots_per_piece() * slot_bytes_;
    const auto place = [&]<class T>(T*& array, std::int64_t count) {
      array = reinterpret_cast<T*>(next);
      next += round_up<std::int64_t>(count * std::int64_t{sizeof(T)}, kLineBytes);
    };
    const std::int64_t slots = std::int64_t{2} * num_domains_;
    const std::int64_t entries = std::int64_t{num_domains_} * cut.slot_entries;
    Piece piece{};
    piece.cut = cut;
    piece.metadata_pitch = round_up<std::int64_t>(cut.metadata_bytes(cut.slot_entries), 16);
    piece.reply_pitch = round_up<std::int64_t>(cut.reply_bytes(cut.slot_entries), 16);
    place(piece.rows, 2 * entries * cut.row_pitch);
    place(piece.metadata_slots, slots * piece.metadata_pitch);
    place(piece.replies, slots * piece.reply_pitch);
    place(piece.first_choices, entries);
    place(piece.routes, entries * cut.entry_choices());
    place(piece.values, entries * cut.entry_choices());
    place(piece.returned, entries * cut.entry_choices());
    place(piece.summary, 1);
    place(piece.postings, std::int64_t{cut.num_tokens} * cut.top_k);
    place(piece.addends, std::int64_t{cut.num_tokens} * (cut.top_k + kMaxAddends));
    place(piece.num_addends, cut.num_tokens);
    return piece;
  }

 private:
  /// In each slot, for message headers, the summary and alignment.
  static constexpr std::int64_t kSpareBytes = 1024;

  /// An entry's share of the metadata, the replies and the tables of the domain's batch.
  static constexpr std::int64_t table_bytes(int choices) { return std::int64_t{21} * choices + 8; }
  static constexpr std::int64_t counts_pitch(int num_segments) {
    return round_up<std::int64_t>(sizeof(RankCounts) + std::size_t{4} * num_segments, 16);
  }
  /// One more is for the tables of the rank's own tokens.
  [[nodiscard]] constexpr std::int64_t slots_per_piece() const { return 2 * num_domains_ + 1; }

  std::int64_t num_ranks_;
  int num_domains_;
  std::int64_t slot_bytes_ = 0;
};

static_assert(Staging(kMinWindowBytes, {0, kMaxGroupRanks, 1}).widest_row(kMaxTopK) >= 16);

}  // namespace fanfold::protocol
