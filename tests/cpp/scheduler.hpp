// Runs the real protocol on fibres, switching between them by a seeded rule.
//
// Workers yield at every signal and around every move, may stall for long, and their stores land
// late, as bulk copies' do. Time passes only when nothing can run, so a deadlock is a PeerTimeout.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <functional>
#include <list>
#include <random>
#include <string>
#include <vector>

#include "host/tuning.hpp"

namespace fanfold::tests {

class Scheduler {
 public:
  explicit Scheduler(unsigned seed);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  static Scheduler& current();

  /// Makes a local group run its workers here. Each rank has 1 to 3.
  [[nodiscard]] Overrides overrides();
  /// Runs `play` for every rank, and gives what each returned or threw.
  std::vector<std::string> run(std::vector<Group>& groups,
                               const std::function<std::string(Group&)>& play);
  /// Freezes the rank after this many of its turns. It thaws when all others have finished.
  void freeze(int rank, int after_turns);

  /// Bytes of rows that workers have read from or written to another rank's window.
  [[nodiscard]] std::int64_t crossed_bytes() const { return crossed_bytes_; }

  // For the back end.
  void spawn(int rank, std::function<void()> body);
  void yield();
  /// Yields until some worker has sent a signal or ended, or time has passed.
  void block();
  void unblock_all();
  [[nodiscard]] std::uint64_t now_ns() const { return now_ns_; }
  [[nodiscard]] bool one_in(unsigned count) { return random_() % count == 0; }
  void count_crossing(std::int64_t num_bytes) { crossed_bytes_ += num_bytes; }

 private:
  struct Fibre {
    int rank = 0;
    std::function<void()> body;
    std::vector<char> stack;
    ucontext_t context{};
    std::uint64_t stalled_until = 0;
    bool blocked = false;
    bool done = false;
  };

  static void enter();
  Fibre* pick();

  std::mt19937 random_;
  std::list<Fibre> fibres_;
  std::vector<std::vector<char>> spare_stacks_;
  Fibre* running_ = nullptr;
  ucontext_t home_{};
  std::uint64_t turn_ = 0;
  std::uint64_t now_ns_ = 1;
  int frozen_rank_ = -1;
  int turns_before_freezing_ = 0;
  std::int64_t crossed_bytes_ = 0;
};

}  // namespace fanfold::tests
