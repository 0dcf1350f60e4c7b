// A NCCL communicator. The library is loaded when the first is made, so one domain never needs it.
#pragma once

#include <atomic>
#include <future>
#include <mutex>

#include "fanfold/bootstrap.hpp"
#include "internode/sendrecv/link.hpp"

namespace fanfold::net {

/// It is non-blocking, since only then may a call that waits for a peer be given up.
class Communicator {
 public:
  /// Collective. `patience` is the longest that NCCL may take over this, or over queueing.
  Communicator(const Bootstrap& bootstrap, int device, Clock::duration patience);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Lets messages that are on their way finish. NCCL frees its memory on threads of its own, which
  /// would spoil a later capture, so this waits for that, after an abort too.
  ~Communicator();

  /// False if the network has failed.
  [[nodiscard]] bool queue(std::span<const Message> sends, std::span<const Message> receives,
                           Stream stream);
  [[nodiscard]] bool has_failed();
  /// Ends the kernels that are queued, in graphs too. Any thread may call it.
  void abort();

 private:
  /// False if an earlier call has done so.
  bool begin_to_end(bool aborts);

  int device_;
  Clock::duration patience_;
  ncclComm* handle_ = nullptr;
  std::atomic<bool> is_ending_ = false;
  std::mutex in_use_;
  std::future<void> ended_;
};

}  // namespace fanfold::net
