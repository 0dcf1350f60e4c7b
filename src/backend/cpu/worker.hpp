// A CPU thread as a worker: one lane, and a team of its own.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "backend/cpu/sums.hpp"
#include "protocol/core/worker.hpp"

namespace fanfold::cpu {

class Worker {
 public:
  static constexpr int kLanes = 1;
  /// What `pause` polls on this thread, or null.
  static thread_local bool (*interrupted)();

  explicit Worker(const protocol::Call& call) : call_(&call) {}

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
  static void release_to_rank() {}
  static void acquired() {}
  static void let_next_launch_start() {}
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

  template <class Action>
  void with_team_scratch(Action action) const {
    std::vector<std::int32_t> words(call_->plan.scratch_words(1));
    action(words.data());
  }

  static void fill(std::byte* to, std::int64_t num_bytes, std::uint8_t byte) {
    if (num_bytes > 0) std::memset(to, byte, num_bytes);
  }

  template <class TermAt>
  void fan_out(int count, TermAt term_at, int num_bytes, protocol::Flow /*flow*/) {
    for_each_run(count, term_at, num_bytes, [&] {
      // The first copy is in this core's cache, so the others are made from it.
      const std::byte* from = run_.front().from;
      for (const protocol::Term& term : run_) {
        std::memcpy(term.to, from, num_bytes);
        from = run_.front().to;
      }
    });
  }

  template <class TermAt>
  void fold(int count, TermAt term_at, int num_bytes, protocol::Flow flow) {
    for_each_run(count, term_at, num_bytes, [&] {
      const protocol::Term& term = run_.back();
      if (term.from == nullptr) {
        fill(term.to, num_bytes, 0);
      } else if (run_.size() > 1 || (term.weight != 1 && flow == protocol::Flow::kOutOfWindow)) {
        sum_rows(call_->dtype, run_, num_bytes);
      } else if (term.to != nullptr) {
        std::memcpy(term.to, term.from, num_bytes);
      }
    });
  }

  static void quantise(const protocol::Quantising& row) { quantise_row(row); }

  template <class TermAt>
  void scale(int count, TermAt term_at, int num_bytes) const {
    for (int i = 0; i < count; ++i) scale_row(call_->dtype, term_at(i), num_bytes);
  }

 private:
  /// Gathers each run that has terms into `run_`, and calls `action`.
  template <class TermAt, class Action>
  void for_each_run(int count, TermAt term_at, int num_bytes, Action action) {
    for (int i = 0; i < count && num_bytes > 0; ++i) {
      const auto term = term_at(i);
      if (protocol::is_present(term)) run_.push_back(term);
      if (!term.last || run_.empty()) continue;
      action();
      run_.clear();
    }
  }

  const protocol::Call* call_;
  std::vector<protocol::Term> run_;
  protocol::ListScratch scratch_{};
};

static_assert(protocol::Mover<Worker>);

}  // namespace fanfold::cpu
