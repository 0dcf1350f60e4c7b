#include "internode/sendrecv/communicator.hpp"

#include <nccl.h>

#include <thread>
#include <utility>

#include "backend/cuda/library.hpp"
#include "backend/cuda/runtime.hpp"
#include "common/text.hpp"

namespace fanfold::net {
namespace {

struct Nccl {
  gpu::Library library{"libnccl.so.2", "a group of several domains needs NCCL 2.18 or newer"};
  decltype(&ncclGetErrorString) error_string = library["ncclGetErrorString"];
  decltype(&ncclGetUniqueId) unique_id = library["ncclGetUniqueId"];
  decltype(&ncclCommInitRankConfig) init = library["ncclCommInitRankConfig"];
  decltype(&ncclCommGetAsyncError) async_error = library["ncclCommGetAsyncError"];
  decltype(&ncclCommDestroy) destroy = library["ncclCommDestroy"];
  decltype(&ncclCommAbort) abort = library["ncclCommAbort"];
  decltype(&ncclGroupStart) group_start = library["ncclGroupStart"];
  decltype(&ncclGroupEnd) group_end = library["ncclGroupEnd"];
  decltype(&ncclSend) send = library["ncclSend"];
  decltype(&ncclRecv) receive = library["ncclRecv"];
};

const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

void check(ncclResult_t result, const char* action) {
  if (result == ncclSuccess) return;
  throw Error(concat("NCCL failed to ", action, ": ", nccl().error_string(result)));
}

ncclResult_t state_of(ncclComm* handle) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = nccl().async_error(handle, &state);
  return asked == ncclSuccess ? state : asked;
}

/// The outcome of the call that returned `result`, or ncclInProgress if it is given up.
ncclResult_t settle(ncclResult_t result, ncclComm* handle, Clock::duration patience,
                    const std::atomic<bool>& is_ending) {
  const auto start = Clock::now();
  gpu::poll(start, start + patience, [&] {
    if (result == ncclInProgress) result = state_of(handle);
    return result != ncclInProgress || is_ending;
  });
  return result;
}

}  // namespace

Communicator::Communicator(const Bootstrap& bootstrap, int device, Clock::duration patience)
    : device_(device), patience_(patience) {
  const gpu::DeviceGuard guard(device);
  ncclUniqueId id{};
  bootstrap.attempt([&] {
    const Nccl& library = nccl();
    if (bootstrap.rank == 0) check(library.unique_id(&id), "start");
  });
  id = bootstrap.gather(id)[0];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.splitShare = 0;
  try {
    bootstrap.attempt([&] {
      ncclResult_t result = nccl().init(&handle_, bootstrap.num_ranks, id, bootstrap.rank, &config);
      result = settle(result, handle_, patience, is_ending_);
      if (result == ncclInProgress) {
        throw PeerTimeout(concat("NCCL did not connect the ranks in ",
                                 std::chrono::duration<double>(patience).count(),
                                 " s; NCCL_DEBUG=INFO shows how far it came"));
      }
      check(result, "connect the ranks");
    });
  } catch (...) {
    abort();
    throw;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has already loaded NCCL
Communicator::~Communicator() {
  begin_to_end(false);
  if (ended_.valid()) std::ignore = ended_.wait_for(4 * kGrace);
}

bool Communicator::queue(std::span<const Message> sends, std::span<const Message> receives,
                         Stream stream) {
  const std::scoped_lock lock(in_use_);
  if (is_ending_) return false;
  check(nccl().group_start(), "queue messages");
  // The end of the group reports what any of these would.
  for (const auto& [peer, data, num_bytes] : sends) {
    nccl().send(data, num_bytes, ncclUint8, peer, handle_, stream);
  }
  for (const auto& [peer, data, num_bytes] : receives) {
    nccl().receive(data, num_bytes, ncclUint8, peer, handle_, stream);
  }
  // Until it has settled, the kernel is not on the stream.
  const ncclResult_t result = settle(nccl().group_end(), handle_, patience_, is_ending_);
  if (result == ncclSystemError || result == ncclRemoteError || result == ncclInProgress ||
      is_ending_) {
    return false;
  }
  check(result, "queue messages");
  return true;
}

bool Communicator::has_failed() {
  const std::unique_lock lock(in_use_, std::try_to_lock);
  return lock && (is_ending_ || state_of(handle_) != ncclSuccess);
}

void Communicator::abort() {
  if (begin_to_end(true)) std::ignore = ended_.wait_for(kGrace);
}

bool Communicator::begin_to_end(bool aborts) {
  if (is_ending_.exchange(true)) return false;
  // No thread may be inside NCCL. One that is queueing sees the flag, and leaves.
  const std::scoped_lock lock(in_use_);
  if (handle_ == nullptr) return false;
  const auto end = aborts ? nccl().abort : nccl().destroy;
  // Neither call returns while a graph that captured the communicator is alive.
  std::packaged_task<void()> ending(
      [end, handle = std::exchange(handle_, nullptr), device = device_] {
        gpu::clean_up(device, [&] { end(handle); });
      });
  ended_ = ending.get_future();
  std::thread(std::move(ending)).detach();
  return true;
}

}  // namespace fanfold::net
