#include "net/communicator.hpp"

#include <thread>

#include "cuda/library.hpp"
#include "cuda/runtime.hpp"

namespace fanfold::net {
namespace {

/// The part of nccl.h that is used, so that building does not need NCCL either.
struct Nccl {
  enum Result : int { kSuccess = 0, kSystemError = 2, kRemoteError = 6 };
  struct UniqueId {
    std::array<char, 128> bytes;
  };
  static constexpr int kUint8 = 1;

  gpu::Library library{"libnccl.so.2", "a group of several domains needs NCCL 2.18 or newer"};
  gpu::Function<const char*(Result)> error_string = library["ncclGetErrorString"];
  gpu::Function<Result(UniqueId*)> unique_id = library["ncclGetUniqueId"];
  gpu::Function<Result(ncclComm**, int, UniqueId, int)> init_rank = library["ncclCommInitRank"];
  gpu::Function<Result(ncclComm*, int, int, ncclComm**, void*)> split = library["ncclCommSplit"];
  gpu::Function<Result(ncclComm*, int*)> count = library["ncclCommCount"];
  gpu::Function<Result(ncclComm*, Result*)> async_error = library["ncclCommGetAsyncError"];
  gpu::Function<Result(ncclComm*)> destroy = library["ncclCommDestroy"];
  gpu::Function<Result(ncclComm*)> abort = library["ncclCommAbort"];
  gpu::Function<Result()> group_start = library["ncclGroupStart"];
  gpu::Function<Result()> group_end = library["ncclGroupEnd"];
  using Transfer = gpu::Function<Result(void*, std::size_t, int, int, ncclComm*, Stream)>;
  Transfer send = library["ncclSend"];
  Transfer receive = library["ncclRecv"];
};

const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

void check(Nccl::Result result, const char* action) {
  if (result == Nccl::kSuccess) return;
  throw Error(std::string("NCCL failed to ") + action + ": " + nccl().error_string(result));
}

}  // namespace

Communicator::Communicator(const Bootstrap& bootstrap, ncclComm* parent) {
  Nccl::UniqueId id{};
  bootstrap.attempt([&] {
    int count = bootstrap.num_ranks;
    if (parent != nullptr) check(nccl().count(parent, &count), "count a communicator's ranks");
    if (count != bootstrap.num_ranks) {
      throw std::invalid_argument("the NCCL communicator has " + std::to_string(count) +
                                  " ranks, and the group " + std::to_string(bootstrap.num_ranks));
    }
    const Nccl& library = nccl();
    if (parent == nullptr && bootstrap.rank == 0) check(library.unique_id(&id), "start");
  });
  ncclComm* made = nullptr;
  check(parent != nullptr
            ? nccl().split(parent, 0, bootstrap.rank, &made, nullptr)
            : nccl().init_rank(&made, bootstrap.num_ranks, bootstrap.gather(id)[0], bootstrap.rank),
        "connect the ranks");
  handle_ = made;
}

Communicator::~Communicator() {
  begin_to_end(false);
  if (ended_.valid()) std::ignore = ended_.wait_for(4 * kGrace);
}

bool Communicator::queue(std::span<const Message> sends, std::span<const Message> receives,
                         Stream stream) {
  const std::scoped_lock lock(in_use_);
  ncclComm* handle = handle_;
  if (handle == nullptr) return false;
  check(nccl().group_start(), "queue messages");
  // The end of the group reports what any of these would.
  for (const auto& [peer, data, num_bytes] : sends) {
    nccl().send(data, num_bytes, Nccl::kUint8, peer, handle, stream);
  }
  for (const auto& [peer, data, num_bytes] : receives) {
    nccl().receive(data, num_bytes, Nccl::kUint8, peer, handle, stream);
  }
  const Nccl::Result result = nccl().group_end();
  if (result == Nccl::kSystemError || result == Nccl::kRemoteError || handle_ == nullptr) {
    return false;
  }
  check(result, "queue messages");
  return true;
}

bool Communicator::has_failed() {
  const std::unique_lock lock(in_use_, std::try_to_lock);
  if (!lock) return false;
  Nccl::Result result = Nccl::kSuccess;
  return handle_ == nullptr || nccl().async_error(handle_, &result) != Nccl::kSuccess ||
         result != Nccl::kSuccess;
}

void Communicator::abort() {
  if (begin_to_end(true)) std::ignore = ended_.wait_for(kGrace);
}

bool Communicator::begin_to_end(bool aborts) {
  // `queue` can block behind a kernel that waits for a dead peer, and then only this releases it.
  const std::unique_lock lock(in_use_, kGrace);
  ncclComm* handle = handle_.exchange(nullptr);
  if (handle == nullptr) return false;
  // Neither call returns while a graph that captured the communicator is alive.
  std::packaged_task<void()> ending([=] {
    const gpu::RelaxedCapture relaxed;
    (aborts ? nccl().abort : nccl().destroy)(handle);
  });
  ended_ = ending.get_future();
  std::thread(std::move(ending)).detach();
  return true;
}

}  // namespace fanfold::net
