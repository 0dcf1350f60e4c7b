#include "internode/sendrecv/nccl_link.hpp"

#include <condition_variable>
#include <thread>
#include <utility>

#include "backend/cuda/runtime.hpp"
#include "internode/sendrecv/commit_flags.hpp"
#include "internode/sendrecv/communicator.hpp"

namespace fanfold::net {
namespace {

/// NCCL's kernels have no deadline, and the host may be far ahead of them or replaying a graph. So
/// a thread watches the rank's tasks, and aborts the communicator when they stall.
class StreamLink final : public Link {
 public:
  StreamLink(const Bootstrap& bootstrap, const Topology& topology, protocol::Status& status,
             const GroupOptions& options, Clock::duration patience)
      : device_(options.gpu.value()),
        communicator_(bootstrap, device_, patience),
        topology_(topology),
        status_(status),
        watchdog_([this, timeout = std::chrono::duration_cast<Clock::duration>(options.timeout)](
                      const std::stop_token& stop) {
          gpu::clean_up(device_, [&] { watch(stop, timeout); });
        }) {
    for (int domain = 0; domain < topology.num_domains(); ++domain) {
      if (domain == topology.domain()) continue;
      const auto number = [&](int of) {
        return Message{topology.on_rail(domain), commit_flags()->numbers.data() + of,
                       sizeof(std::uint64_t)};
      };
      commit_messages_.sends.push_back(number(topology.domain()));
      commit_messages_.receives.push_back(number(domain));
    }
    bootstrap.attempt([&] { greet(patience); });
  }

  void start(const Batch& batch, Stream stream) override {
    const gpu::DeviceGuard guard(device_);
    ready_.record(stream);
    ready_.hold_back(own_stream());
    queue(batch);
    if (batch.commits) exchange_commit_flags();
    done_.at(num_started_++ % done_.size()).record(own_stream());
  }

  void finish(Stream stream, Clock::duration /*patience*/) override {
    const gpu::DeviceGuard guard(device_);
    done_.at(num_finished_++ % done_.size()).hold_back(stream);
  }

  void abort() override { communicator_.abort(); }

 private:
  [[nodiscard]] cudaStream_t own_stream() const { return stream_.get(); }
  [[nodiscard]] gpu::CommitFlags* commit_flags() const {
    return static_cast<gpu::CommitFlags*>(commit_flags_.get());
  }

  /// Connects the neighbours, and loads kernels that could later stall behind one that waits.
  void greet(Clock::duration patience) {
    constexpr std::int64_t kWordBytes = 16;
    const auto words = gpu::allocate_device_memory(topology_.num_ranks * kWordBytes);
    const protocol::Gathered<std::byte> items{static_cast<std::byte*>(words.get()), kWordBytes};
    const auto start = Clock::now();
    gpu::check(cudaMemsetAsync(commit_flags(), 0, sizeof(gpu::CommitFlags), own_stream()),
               "set up a link");
    queue(gathering(topology_, items)[0]);
    exchange_commit_flags();
    ready_.record(own_stream());
    if (!is_lost(status_) && ready_.wait(start, start + patience) && !is_lost(status_)) return;
    abort();
    throw PeerTimeout("NCCL cannot reach this rank's neighbours; NCCL_DEBUG=WARN shows why");
  }

  void queue(const Batch& batch) {
    if (communicator_.queue(batch.sends, batch.receives, own_stream())) return;
    lose_link(status_, protocol::kUnknownRank);
  }

  void exchange_commit_flags() {
    gpu::write_commit_flag(commit_flags(), topology_, &status_, own_stream());
    queue(commit_messages_);
    gpu::read_commit_flags(commit_flags(), topology_, &status_, own_stream());
  }

  void watch(const std::stop_token& stop, Clock::duration timeout) {
    constexpr std::chrono::milliseconds kInterval{20};
    using Word = protocol::SystemAtomic<std::uint32_t>;
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any sleeper;
    std::uint32_t seen = 0;
    auto since = Clock::now();
    while (!sleeper.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); })) {
      const std::uint32_t progress = Word(status_.progress).load();
      if (std::exchange(seen, progress) != progress) since = Clock::now();
      if (progress % 2 == 0) continue;
      const bool has_ended = has_faulted(status_) || is_lost(status_);
      if (Clock::now() - since > (has_ended ? kGrace : timeout) ||
          Word(status_.cancelled).load() != 0 || communicator_.has_failed()) {
        lose_link(status_, protocol::kUnknownRank);
        return abort();
      }
    }
  }

  std::shared_ptr<void> commit_flags_ = gpu::allocate_device_memory(sizeof(gpu::CommitFlags));
  std::shared_ptr<CUstream_st> stream_ = gpu::make_stream(gpu::kUrgent);
  int device_;
  Communicator communicator_;
  Topology topology_;
  protocol::Status& status_;
  Batch commit_messages_;
  gpu::Event ready_;
  std::array<gpu::Event, protocol::kPiecesInFlight> done_;
  std::size_t num_started_ = 0;
  std::size_t num_finished_ = 0;
  std::jthread watchdog_;
};

}  // namespace

std::shared_ptr<Link> connect_by_nccl(const Bootstrap& bootstrap, const Topology& topology,
                                      protocol::Status& status, const GroupOptions& options,
                                      Clock::duration patience) {
  const gpu::DeviceGuard guard(options.gpu.value());
  return std::make_shared<StreamLink>(bootstrap, topology, status, options, patience);
}

}  // namespace fanfold::net
