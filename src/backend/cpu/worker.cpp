#include "backend/cpu/worker.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <chrono>
#include <climits>

namespace fanfold::cpu {

// A futex is 32 bits wide, and sleeps on the half of a stamp that changes.
static_assert(std::endian::native == std::endian::little);

thread_local bool (*Worker::interrupted)() = nullptr;

void Worker::signal(protocol::Signal& signal, std::uint64_t stamp) {
  protocol::SystemAtomic<std::uint64_t>(signal.stamp).store(stamp, protocol::kRelease);
  syscall(SYS_futex, &signal.stamp, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Worker::pause(protocol::Signal& signal, std::uint64_t stamp, protocol::Status& status) {
  // Alarms and refused calls wake nobody, so this is how late a sleeper may learn of one.
  constexpr timespec kNap{.tv_sec = 0, .tv_nsec = 20'000'000};
  const std::uint64_t seen = acquire(signal);
  if (seen == stamp) return;
  const auto woken = syscall(SYS_futex, &signal.stamp, FUTEX_WAIT, static_cast<std::uint32_t>(seen),
                             &kNap, nullptr, 0);
  if (woken == 0 || errno == EAGAIN || interrupted == nullptr) return;
  const protocol::SystemAtomic<std::uint32_t> cancelled(status.cancelled);
  if (cancelled.load(protocol::kRelaxed) == 0 && interrupted()) {
    cancelled.store(1, protocol::kRelaxed);
  }
}

std::uint64_t Worker::now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace fanfold::cpu
