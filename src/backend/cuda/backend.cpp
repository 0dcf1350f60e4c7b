#include "backend/cuda/backend.hpp"

#include <algorithm>
#include <chrono>

#include "backend/cuda/grid.hpp"
#include "backend/cuda/runtime.hpp"
#include "backend/cuda/shared_gpu/local_launcher.hpp"

namespace fanfold::gpu {
namespace {

using protocol::Status;
using Word = protocol::SystemAtomic<std::uint32_t>;

/// What the ranks of one process share. Freeing can wait for the whole GPU, so it goes last.
class SharedState {
 public:
  SharedState(int device, int num_ranks)
      : device_(device),
        memory_(allocate_mapped_memory(num_ranks * std::int64_t{sizeof(Status)})),
        statuses_(static_cast<Status*>(memory_.get()), num_ranks) {
    std::ranges::fill(statuses_, Status{});
    if (num_ranks > 1) launcher_.emplace(num_ranks);
  }

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] std::span<Status> statuses() const { return statuses_; }
  [[nodiscard]] std::optional<LocalLauncher>& launcher() { return launcher_; }

 private:
  Device device_;
  std::shared_ptr<void> memory_;
  std::span<Status> statuses_;
  std::optional<LocalLauncher> launcher_;
};

/// Keeps a rank's launches in order when they come from different streams.
class Sequence {
 public:
  /// A graph cannot depend on work outside it, so each capture has a sequence of its own.
  void join(cudaStream_t stream, std::uint64_t capture) const {
    if (capture == capture_ && stream != stream_) event_.hold_back(stream);
  }
  void extend(cudaStream_t stream, std::uint64_t capture) {
    event_.record(stream);
    stream_ = stream;
    capture_ = capture;
  }
  [[nodiscard]] const Event& end() const { return event_; }

 private:
  Event event_;
  cudaStream_t stream_ = nullptr;
  std::uint64_t capture_ = 0;
};

class Backend final : public protocol::Backend {
 public:
  Backend(std::shared_ptr<SharedState> shared, int rank, const GroupOptions& options)
      : shared_(std::move(shared)), rank_(rank), interrupted_(options.interrupted) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  ~Backend() override { drain(); }

  [[nodiscard]] protocol::Hardware hardware() const override {
    return shared_->device().hardware();
  }
  [[nodiscard]] Status& status() override { return shared_->statuses()[rank_]; }

  [[nodiscard]] std::shared_ptr<void> allocate(std::int64_t num_bytes) override {
    const DeviceGuard guard(shared_->device().index());
    return allocate_device_memory(num_bytes);
  }

  void write(void* to, std::span<const std::byte> bytes) override {
    const DeviceGuard guard(shared_->device().index());
    // A stream of its own waits for no other work, and disturbs no capture.
    const RelaxedCapture relaxed;
    const auto stream = make_stream();
    check(cudaMemcpyAsync(to, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream.get()),
          "write to a window");
    check(cudaStreamSynchronize(stream.get()), "write to a window");
  }

  void read(std::span<std::byte> bytes, const void* from, Stream stream) override {
    const DeviceGuard guard(shared_->device().index());
    check(cudaMemcpyAsync(bytes.data(), from, bytes.size(), cudaMemcpyDeviceToHost, stream),
          "read a plan");
    check(cudaStreamSynchronize(stream), "read a plan");
  }

  void run(std::span<protocol::Launch> launches, Stream stream) override {
    in_sequence(stream, [&] {
      for (protocol::Launch& launch : launches) launch_alone_or_merged(launch, stream);
    });
  }

  [[nodiscard]] bool run_fused(protocol::Launch& launch, Stream stream) override {
    bool is_whole = true;
    in_sequence(stream, [&] { is_whole = launch_alone_or_merged(launch, stream); });
    return is_whole;
  }

  void run_task(protocol::Task& task, Stream stream) override {
    in_sequence(stream, [&] { launch_task(shared_->device().fit(task), task, stream); });
  }

  [[nodiscard]] std::uint64_t capture_id(Stream stream) override {
    const DeviceGuard guard(shared_->device().index());
    return gpu::capture_id(stream);
  }

  void retain_in_graph(Stream stream, const std::shared_ptr<void>& resource) override {
    const DeviceGuard guard(shared_->device().index());
    gpu::retain_in_graph(stream, resource);
  }

  void join(Stream stream) override {
    const DeviceGuard guard(shared_->device().index());
    const std::uint64_t capture = gpu::capture_id(stream);
    (capture == 0 ? eager_ : captured_).join(stream, capture);
  }

  void wait(Stream stream) override {
    const DeviceGuard guard(shared_->device().index());
    // Takes in graph replays, which the host never sees.
    eager_.join(stream, 0);
    eager_.extend(stream, 0);
    wait_for_launches();
  }

  /// If that fails CUDA is gone, and its kernels too.
  void drain() noexcept override {
    clean_up(shared_->device().index(), [this] { wait_for_launches(); });
  }

  void enter_threads() override {
    if (auto& launcher = shared_->launcher()) launcher->enter_threads();
  }
  void leave_thread() override {
    if (auto& launcher = shared_->launcher()) launcher->leave_thread(rank_);
  }

 private:
  template <class Queue>
  void in_sequence(cudaStream_t stream, Queue queue) {
    const DeviceGuard guard(shared_->device().index());
    const std::uint64_t capture = gpu::capture_id(stream);
    Sequence& sequence = capture == 0 ? eager_ : captured_;
    sequence.join(stream, capture);
    queue();
    sequence.extend(stream, capture);
  }

  /// False if a fused launch has only planned.
  bool launch_alone_or_merged(protocol::Launch& launch, cudaStream_t stream) {
    std::optional<LocalLauncher>& launcher = shared_->launcher();
    const bool merges =
        launcher && launch.call.phase != protocol::Phase::kSend && launcher->is_needed(stream);
    if (merges && launch.call.operation != protocol::Operation::kReject) {
      return launcher->launch(shared_->device(), launch, stream, [this] { return is_hopeless(); });
    }
    const BlockShape shape = shared_->device().fit(launch.call);
    launch_grid(shape, launch.call.num_teams, 1, launch, {}, stream);
    if (merges) launcher->pass(rank_);
    return true;
  }

  void poll_interrupt() {
    const Word cancelled(status().cancelled);
    if (interrupted_ != nullptr && cancelled.load() == 0 && interrupted_()) cancelled.store(1);
  }

  /// Whether some rank of the group will never make its launch.
  bool is_hopeless() {
    poll_interrupt();
    return std::ranges::any_of(shared_->statuses(), [](Status& status) {
      return Word(status.faulted).load() != 0 || Word(status.cancelled).load() != 0;
    });
  }

  /// The kernels have the deadline.
  void wait_for_launches() {
    using std::chrono::steady_clock;
    constexpr std::chrono::milliseconds kPollInterval{20};
    const auto start = steady_clock::now();
    while (!eager_.end().wait(start, steady_clock::now() + kPollInterval)) poll_interrupt();
  }

  std::shared_ptr<SharedState> shared_;
  int rank_;
  bool (*interrupted_)();
  Sequence eager_;
  Sequence captured_;
};

}  // namespace

std::vector<std::unique_ptr<protocol::Backend>> make_backends(int count,
                                                              const GroupOptions& options) {
  const DeviceGuard guard(options.gpu.value());
  const auto shared = std::make_shared<SharedState>(options.gpu.value(), count);
  std::vector<std::unique_ptr<protocol::Backend>> backends;
  backends.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    backends.push_back(std::make_unique<Backend>(shared, rank, options));
  }
  return backends;
}

}  // namespace fanfold::gpu
