// Where rows lie in a window, after its Window.
//
//   | direct area 0 | middle | direct area 1 |     a direct area: | mailboxes | outbox | inbox |
//
// Call n uses direct area n % 2, which a peer may write before this rank has finished call n - 1.
// Its ring is that same area and the middle, and is touched only after all headers have met.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/core/window.hpp"

namespace fanfold::protocol {

/// What one sender tells one receiver in a direct call, with a word per choice in each array.
struct Mailbox {
  /// For all segments of all servers.
  std::int32_t* counts;
  std::uint32_t* choices;
  /// Values or weights, from an owner.
  float* values;

  /// Values from a server. No call sends both these and choices.
  [[nodiscard]] FANFOLD_HD float* returned() const { return reinterpret_cast<float*>(choices); }
};

inline constexpr int kMaxDirectSegments = 1024;
inline constexpr int kMaxDirectChoices = 32768;

class Areas {
 public:
  Areas() = default;
  constexpr Areas(std::int64_t window_bytes, int num_ranks) {
    // The default window then takes 128 tokens of 7168 BF16 elements and top-8 in one piece.
    constexpr std::int64_t kDirectSixtyFourths = 17;
    constexpr std::int64_t kWidestMiddle = 30 << 20;
    constexpr std::int64_t kLargestRing = 256 << 20;
    constexpr std::int64_t kBytesPerChoice = 8192;

    const std::int64_t total = whole_lines(window_bytes - kFirst);
    const std::int64_t direct =
        whole_lines(most(total * kDirectSixtyFourths / 64, (total - kWidestMiddle) / 2));
    second_direct_ = total - direct;
    second_ring_ = direct;
    ring_bytes_ = static_cast<std::int32_t>(least(total - direct, kLargestRing));
    max_choices_ =
        static_cast<std::int32_t>(least<std::int64_t>(direct / kBytesPerChoice, kMaxDirectChoices));
    mailbox_bytes_ = round_up(4 * (max_segments() + 2 * max_choices_), 16);
    outbox_at_ = round_up(num_ranks * mailbox_bytes_, kLineBytes);
    inbox_at_ = outbox_at_ + whole_lines(direct / 8);
    inbox_bytes_ = direct - inbox_at_;
    share_bytes_ = whole_lines(inbox_bytes_ / num_ranks);
  }

  [[nodiscard]] constexpr std::int64_t window_bytes() const {
    return kFirst + second_direct_ + second_ring_;
  }
  [[nodiscard]] FANFOLD_HD constexpr int ring_bytes() const { return ring_bytes_; }
  [[nodiscard]] FANFOLD_HD std::int64_t ring_at(std::uint64_t call) const {
    return kFirst + (call % 2 == 0 ? 0 : second_ring_);
  }

  [[nodiscard]] FANFOLD_HD constexpr int max_choices() const { return max_choices_; }
  [[nodiscard]] FANFOLD_HD constexpr int max_segments() const {
    return least(max_choices_, kMaxDirectSegments);
  }
  [[nodiscard]] FANFOLD_HD Mailbox mailbox(Window* receiver, std::uint64_t call, int sender) const {
    auto* counts = reinterpret_cast<std::int32_t*>(direct(receiver, call) +
                                                   sender * std::ptrdiff_t{mailbox_bytes_});
    auto* choices = reinterpret_cast<std::uint32_t*>(counts + max_segments());
    return {counts, choices, reinterpret_cast<float*>(choices + max_choices_)};
  }

  /// From one sender's mailbox to the next.
  [[nodiscard]] FANFOLD_HD int mailbox_words() const { return mailbox_bytes_ / 4; }

  /// An owner's tokens, for servers to read.
  [[nodiscard]] FANFOLD_HD std::byte* outbox(Window* owner, std::uint64_t call) const {
    return direct(owner, call) + outbox_at_;
  }
  [[nodiscard]] FANFOLD_HD constexpr std::int64_t outbox_bytes() const {
    return inbox_at_ - outbox_at_;
  }

  /// Rows that peers push, from the share of `sender` on. Senders may also divide the whole.
  [[nodiscard]] FANFOLD_HD std::byte* inbox(Window* receiver, std::uint64_t call,
                                            int sender) const {
    return direct(receiver, call) + inbox_at_ + sender * share_bytes_;
  }
  [[nodiscard]] FANFOLD_HD constexpr std::int64_t share_bytes() const { return share_bytes_; }
  /// The room for a partial per choice. A rank that may be masked must keep to its share.
  [[nodiscard]] FANFOLD_HD constexpr std::int64_t partials_bytes(bool masking) const {
    return masking ? share_bytes_ : inbox_bytes_;
  }

 private:
  static constexpr auto kFirst = static_cast<std::int64_t>(sizeof(Window));

  static constexpr std::int64_t whole_lines(std::int64_t bytes) {
    return bytes / kLineBytes * kLineBytes;
  }
  [[nodiscard]] FANFOLD_HD std::byte* direct(Window* window, std::uint64_t call) const {
    return window->at(kFirst + (call % 2 == 0 ? 0 : second_direct_));
  }

  std::int64_t second_direct_;
  std::int64_t second_ring_;
  std::int64_t inbox_at_;
  std::int64_t inbox_bytes_;
  std::int64_t share_bytes_;
  std::int32_t ring_bytes_;
  std::int32_t max_choices_;
  std::int32_t mailbox_bytes_;
  std::int32_t outbox_at_;
};

static_assert(Areas(kMinWindowBytes, kMaxRanks).ring_bytes() >= 64 << 10);

}  // namespace fanfold::protocol
