#include "net/nccl_links.hpp"

#include <condition_variable>
#include <thread>
#include <utility>

#include "cuda/receipts.hpp"
#include "cuda/runtime.hpp"
#include "net/communicator.hpp"

namespace fanfold::net {
namespace {

/// A communicator with a stream of its own.
struct Channel {
  Channel(const Bootstrap& bootstrap, const Topology& topology, int gpu, ncclComm* parent)
      : device(gpu), communicator(bootstrap, parent) {
    const std::shared_ptr<void> words = gpu::allocate_device_memory(topology.num_ranks * 16L);
    const protocol::Gathered<std::byte> items{static_cast<std::byte*>(words.get()), 16};
    const Batch greetings = gathering(topology, items)[0];
    if (!communicator.queue(greetings.sends, greetings.receives, stream.get())) {
      throw Error("NCCL cannot reach this rank's neighbours; NCCL_DEBUG=WARN shows why");
    }
    gpu::check(cudaStreamSynchronize(stream.get()), "greet the other ranks");
  }

  int device;
  std::shared_ptr<CUstream_st> stream = gpu::make_stream(gpu::kUrgent);
  Communicator communicator;
};

/// Carries pinned memory, one batch at a time, even while the caller's stream is being captured.
class HostTransport final : public Transport {
 public:
  explicit HostTransport(std::unique_ptr<Channel> channel) : channel_(std::move(channel)) {}

  void start(std::span<const Message> sends, std::span<const Message> receives) override {
    const gpu::DeviceGuard guard(channel_->device);
    const gpu::RelaxedCapture relaxed;
    is_broken_ = !channel_->communicator.queue(sends, receives, channel_->stream.get());
    done_.record(channel_->stream.get());
    started_ = Clock::now();
  }

  Progress wait_briefly() override {
    constexpr std::chrono::milliseconds kBriefly{10};
    const gpu::RelaxedCapture relaxed;
    const bool is_done = !is_broken_ && done_.wait(started_, Clock::now() + kBriefly);
    if (is_broken_ || channel_->communicator.has_failed()) return Progress::kBroken;
    return is_done ? Progress::kDone : Progress::kPending;
  }

  void abort() override { channel_->communicator.abort(); }

 private:
  std::unique_ptr<Channel> channel_;
  gpu::Event done_;
  Clock::time_point started_;
  bool is_broken_ = false;
};

/// NCCL's kernels have no deadline, and the host may be far ahead of them or replaying a graph. So
/// a thread watches the rank's tasks, and aborts the communicator when they stall.
class StreamLink final : public Link {
 public:
  StreamLink(std::unique_ptr<Channel> channel, const Topology& topology, protocol::Status& status,
             Clock::duration timeout)
      : channel_(std::move(channel)),
        topology_(topology),
        status_(status),
        watchdog_([this, timeout](const std::stop_token& stop) { watch(stop, timeout); }) {
    for (int domain = 0; domain < topology.num_domains(); ++domain) {
      if (domain == topology.domain()) continue;
      const auto number = [&](int of) {
        return Message{topology.on_rail(domain), receipts()->numbers.data() + of,
                       sizeof(std::uint64_t)};
      };
      receipt_messages_.sends.push_back(number(topology.domain()));
      receipt_messages_.receives.push_back(number(domain));
    }
    // A first exchange loads the kernels, which could later stall behind one that waits.
    gpu::check(cudaMemsetAsync(receipts(), 0, sizeof(gpu::Receipts), own_stream()),
               "set up a link");
    exchange_receipts();
    gpu::check(cudaStreamSynchronize(own_stream()), "set up a link");
  }

  void start(const Batch& batch, Stream stream) override {
    const gpu::DeviceGuard guard(channel_->device);
    ready_.record(stream);
    ready_.hold_back(own_stream());
    queue(batch);
    if (batch.needs_receipts) exchange_receipts();
    done_.at(num_started_++ % done_.size()).record(own_stream());
  }

  void finish(Stream stream, Clock::duration /*patience*/) override {
    const gpu::DeviceGuard guard(channel_->device);
    done_.at(num_finished_++ % done_.size()).hold_back(stream);
  }

  void abort() override { channel_->communicator.abort(); }

 private:
  [[nodiscard]] cudaStream_t own_stream() const { return channel_->stream.get(); }
  [[nodiscard]] gpu::Receipts* receipts() const {
    return static_cast<gpu::Receipts*>(receipts_.get());
  }

  void queue(const Batch& batch) {
    if (channel_->communicator.queue(batch.sends, batch.receives, own_stream())) return;
    lose_link(status_, protocol::kUnknownRank);
  }

  void exchange_receipts() {
    gpu::write_receipt(receipts(), topology_, &status_, own_stream());
    queue(receipt_messages_);
    gpu::read_receipts(receipts(), topology_, &status_, own_stream());
  }

  void watch(const std::stop_token& stop, Clock::duration timeout) {
    constexpr std::chrono::milliseconds kInterval{20};
    using Word = protocol::SystemAtomic<std::uint32_t>;
    const gpu::RelaxedCapture relaxed;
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
          Word(status_.cancelled).load() != 0 || channel_->communicator.has_failed()) {
        lose_link(status_, protocol::kUnknownRank);
        return abort();
      }
    }
  }

  std::shared_ptr<void> receipts_ = gpu::allocate_device_memory(sizeof(gpu::Receipts));
  std::unique_ptr<Channel> channel_;
  Topology topology_;
  protocol::Status& status_;
  Batch receipt_messages_;
  gpu::Event ready_;
  std::array<gpu::Event, protocol::kPiecesInFlight> done_;
  std::size_t num_started_ = 0;
  std::size_t num_finished_ = 0;
  std::jthread watchdog_;
};

}  // namespace

Links connect_by_nccl(const Bootstrap& bootstrap, const Topology& topology,
                      protocol::Status& status, const GroupOptions& options) {
  const int device = options.gpu.value();
  const gpu::DeviceGuard guard(device);
  // Both are fanfold's own, since giving up on a communicator destroys it.
  auto control = std::make_unique<Channel>(bootstrap, topology, device, options.nccl);
  auto rows =
      std::make_unique<Channel>(bootstrap, topology, device, control->communicator.handle());
  return {
      link_over(std::make_shared<HostTransport>(std::move(control)), topology, status, options),
      gpu::allocate_mapped_memory,
      std::make_shared<StreamLink>(std::move(rows), topology, status,
                                   std::chrono::duration_cast<Clock::duration>(options.timeout))};
}

}  // namespace fanfold::net
