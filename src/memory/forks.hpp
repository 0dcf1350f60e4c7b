// A forked child has copies of its parent's objects, but neither its windows nor its threads.
#pragma once

#include <pthread.h>

#include <atomic>

namespace fanfold::cpu {

/// Remembers the process that made it. Asking costs no system call.
class Process {
 public:
  [[nodiscard]] bool is_current() const { return forks_ == num_forks(); }

 private:
  static int num_forks() {
    static std::atomic<int> count = 0;
    [[maybe_unused]] static const int registered =
        pthread_atfork(nullptr, nullptr, [] { ++count; });
    return count.load(std::memory_order_relaxed);
  }

  int forks_ = num_forks();
};

}  // namespace fanfold::cpu
