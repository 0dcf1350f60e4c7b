// A CPU thread as a worker: one lane, and a team of its own.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "cpu/sums.hpp"
#include "protocol/worker.hpp"

namespace fanfold::cpu {

class Worker {
 public:
  static constexpr int kLanes = 1;
  /// What `pause` polls on this thread, or null.
  static thread_local bool (*interrupted)();

  explicit Worker(DType dtype) : dtype_(dtype) {}

  static int lane() { return 0; }
  static int index_in_team() { return 0; }
  static void sync() {}
  static void sync_team() {}
  static std::uint32_t ballot(bool vote) { return vote ? 1 : 0; }
  static std::uint32_t match(int /*key*/) { return 1; }
  template <class T>
  static T from_lane(T value, int /*lane*/) {
    return value;
  }

  // Moves are synchronous, and the signals themselves release and acquire.
  static void finish_moves() {}
  static void release() {}
  static void acquired() {}
  static void signal(protocol::Signal& signal, std::uint64_t stamp);
  static std::uint64_t acquire(protocol::Signal& signal) {
    return protocol::SystemAtomic<std::uint64_t>(signal.stamp).load(protocol::kAcquire);
  }
  static void pause(protocol::Signal& signal, std::uint64_t stamp, protocol::Status& status);
  static std::uint64_t now_ns();

  template <class Action>
  void with_scratch(Action action) {
    action(scratch_);
  }

  static void fill(std::byte* to, std::int64_t num_bytes, std::uint8_t byte) {
    if (num_bytes > 0) std::memset(to, byte, num_bytes);
  }

  template <class TermAt>
  static void fan_out(int count, TermAt term_at, int num_bytes, protocol::Flow /*flow*/) {
    if (num_bytes == 0) return;
    // The first copy is in this core's cache, so the others are made from it.
    const std::byte* copy = nullptr;
    for (int i = 0; i < count; ++i) {
      const protocol::Term term = term_at(i);
      std::memcpy(term.to, copy != nullptr ? copy : term.from, num_bytes);
      copy = term.last ? nullptr : term.to;
    }
  }

  template <class TermAt>
  void fold(int count, TermAt term_at, int num_bytes, protocol::Flow /*flow*/) {
    if (num_bytes == 0) return;
    for (int i = 0; i < count; ++i) {
      const protocol::Term term = run_.emplace_back(term_at(i));
      if (!term.last) continue;
      if (term.from == nullptr) {
        fill(term.to, num_bytes, 0);
      } else if (run_.size() > 1 || term.weight != 1) {
        sum_rows(dtype_, run_, num_bytes);
      } else if (term.to != nullptr) {
        std::memcpy(term.to, term.from, num_bytes);
      }
      run_.clear();
    }
  }

  template <class TermAt>
  void scale(int count, TermAt term_at, int num_bytes) const {
    for (int i = 0; i < count; ++i) scale_row(dtype_, term_at(i), num_bytes);
  }

 private:
  DType dtype_;
  std::vector<protocol::Term> run_;
  protocol::ListScratch scratch_{};
};

static_assert(protocol::Mover<Worker>);

}  // namespace fanfold::cpu
