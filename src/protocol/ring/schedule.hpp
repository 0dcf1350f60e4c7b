// The order in which a rank's workers take up the work of a call.
//
// Round n holds the parts of the rank's own chunk n, which also drain chunk n - slots, and the
// serving of every owner's chunk n - lag. An item waits only for items of earlier rounds, on any
// rank, and workers take items in order. So the earliest unfinished item can always run, and one
// resident worker per rank is enough.
#pragma once

#include <cstdint>

#include "common/portable.hpp"

namespace fanfold::protocol {

enum class Role : std::uint8_t { kEnd, kOwn, kPad, kServe };

struct Item {
  Role role;
  int chunk;
  int index;
};

struct Schedule {
  int own_chunks;
  /// The most that any owner has.
  int max_chunks;
  int num_slots;
  int lag;
  /// Items per round.
  int own_items;
  int serve_items;
  /// Items that zero padding, done once, while the first posts are on their way.
  int pad_items;
  /// Whether anything comes back to the owner.
  bool drains;
  /// Whether the owner puts rows into a slot.
  bool fills;

  [[nodiscard]] FANFOLD_HD int own_items_in(int round) const {
    const bool drained = drains && round >= num_slots && round - num_slots < own_chunks;
    if (drained) return own_items;
    if (round >= own_chunks) return 0;
    return fills ? own_items : 1;
  }
  [[nodiscard]] FANFOLD_HD int pad_items_in(int round) const {
    return round == lag - 1 ? pad_items : 0;
  }
  [[nodiscard]] FANFOLD_HD int serve_items_in(int round) const {
    return round >= lag && round - lag < max_chunks ? serve_items : 0;
  }
};

/// One worker's place in the schedule. Its tickets only grow, so it never walks back.
class Cursor {
 public:
  FANFOLD_HD Item seek(const Schedule& schedule, std::uint32_t ticket) {
    for (; round_ - schedule.num_slots < schedule.max_chunks; ++round_) {
      // Unsigned, so the difference holds when tickets wrap.
      const std::uint32_t index = ticket - first_ticket_;
      const std::uint32_t own = schedule.own_items_in(round_);
      const std::uint32_t pad = own + schedule.pad_items_in(round_);
      const std::uint32_t all = pad + schedule.serve_items_in(round_);
      if (index < own) return {Role::kOwn, round_, static_cast<int>(index)};
      if (index < pad) return {Role::kPad, 0, static_cast<int>(index - own)};
      if (index < all) return {Role::kServe, round_ - schedule.lag, static_cast<int>(index - pad)};
      first_ticket_ += all;
    }
    return {Role::kEnd, 0, 0};
  }

 private:
  int round_ = 0;
  std::uint32_t first_ticket_ = 0;
};

}  // namespace fanfold::protocol
