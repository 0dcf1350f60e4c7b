// A NCCL communicator. The library is loaded when the first is made, so one domain never needs it.
#pragma once

#include <atomic>
#include <future>
#include <mutex>

#include "fanfold/bootstrap.hpp"
#include "net/link.hpp"

namespace fanfold::net {

class Communicator {
 public:
  /// Collective, on the current GPU. With `parent`, which has the same ranks, it is a copy of that.
  Communicator(const Bootstrap& bootstrap, ncclComm* parent);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  /// Lets messages that are on their way finish. NCCL frees its memory on threads of its own, which
  /// would spoil a later capture, so this waits for that, after an abort too.
  ~Communicator();

  [[nodiscard]] ncclComm* handle() const { return handle_; }
  /// False if the network has failed.
  [[nodiscard]] bool queue(std::span<const Message> sends, std::span<const Message> receives,
                           Stream stream);
  [[nodiscard]] bool has_failed();
  /// Ends the kernels that are queued, in graphs too. Any thread may call it.
  void abort();

 private:
  /// False if an earlier call has done so.
  bool begin_to_end(bool aborts);

  std::atomic<ncclComm*> handle_ = nullptr;
  std::timed_mutex in_use_;
  std::future<void> ended_;
};

}  // namespace fanfold::net
