// What carries host memory between domains. A group on the CPU may bring its own.
#pragma once

#include <cstdint>
#include <span>

namespace fanfold {

struct Message {
  int peer;
  void* data;
  /// Never zero, and the same at both ends.
  std::int64_t num_bytes;
};

/// Messages between two ranks arrive in the order in which they were started.
class Transport {
 public:
  enum class Progress : std::uint8_t { kPending, kDone, kBroken };

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  /// Starts a batch of messages, and waits for none of them.
  virtual void start(std::span<const Message> sends, std::span<const Message> receives) = 0;
  /// Waits for the oldest batch that is not yet done, for some milliseconds at most.
  virtual Progress wait_briefly() = 0;
  /// Whether the connection to `peer` is known to be closed. Asked only after a failure.
  virtual bool has_lost(int /*peer*/) { return false; }
  /// Drops all batches. Nothing is started afterwards.
  virtual void abort() = 0;
};

}  // namespace fanfold
