// The ranks of an expert-parallel layer, and the calls that move tokens between them.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fanfold/bootstrap.hpp"
#include "fanfold/limits.hpp"
#include "fanfold/payload.hpp"
#include "fanfold/plan.hpp"
#include "fanfold/transport.hpp"

struct CUstream_st;
struct ncclComm;

namespace fanfold {

/// A cudaStream_t. The CPU back end ignores it and finishes each call before returning.
using Stream = CUstream_st*;

class Rank;
struct Overrides;

struct GroupOptions {
  /// The CUDA device, or none for the CPU.
  std::optional<int> gpu = std::nullopt;
  /// SMs (threads on the CPU) that a call may use. Ranks may differ.
  std::optional<int> sms = std::nullopt;
  /// How long any one wait for a peer may last.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  std::int64_t window_bytes = kDefaultWindowBytes;
  /// False moves rows by vector access even where the GPU has bulk copies.
  bool bulk_copies = true;
  /// A word per rank, in the device's memory, that outlives the group. With it, ranks whose word is
  /// set are left out of every call, and a rank that times out has its word set in place of an
  /// error. Calls must then fit the window; see `window_bytes_for`.
  std::int32_t* mask = nullptr;
  /// A counter per rank, in the device's memory, of nanoseconds spent waiting for it to join calls.
  std::int64_t* waited_ns = nullptr;
  /// kMaxExperts counters in the device's memory, to which each plan adds the rows of its segments,
  /// unless it is by token.
  std::int64_t* rows_per_expert = nullptr;
  /// Polled while the host is blocked. Returning true cancels the group.
  bool (*interrupted)() = nullptr;
  /// So many consecutive ranks share memory, and the network joins such domains. By default, what
  /// `find_domain_size` gives.
  std::optional<int> domain_size = std::nullopt;
  /// Not used: a group starts NCCL by itself, since splitting a communicator can have no deadline.
  ncclComm* nccl = nullptr;
  /// For several domains on the CPU. By default, TCP.
  std::shared_ptr<Transport> transport = nullptr;
  /// Told, on rank 0, of a set-up that works but is slower than it could be. By default, stderr is.
  std::function<void(const std::string&)> warn = nullptr;
  /// For fanfold's own tests and benchmarks.
  const Overrides* overrides = nullptr;
};

/// A batch that is to travel in one piece.
struct BatchSize {
  int num_ranks;
  std::int64_t num_tokens;
  std::int64_t top_k;
  std::int64_t num_experts;
  /// Of all payloads together.
  std::int64_t row_bytes;
  bool masking;
};

/// A window in which such batches are sent at once, in both directions, when they are deferred.
std::int64_t window_bytes_for(const BatchSize& batch);

/// Storage that suffices for a plan of `routing`, or of any fewer tokens, in any such group.
std::int64_t most_plan_bytes(const Routing& routing, const PlanOptions& options, int num_ranks,
                             int domain_size, std::int64_t window_bytes);

/// One rank's end of a group. All ranks make the same calls in the same order.
///
/// A call that waits throws what went wrong in it. Any other call leaves NaN in its output, and the
/// next call or `check` throws. A call refused with std::invalid_argument counts as `reject`.
class Group {
 public:
  /// Collective. It finds the domains, and shares the windows within each.
  Group(const Bootstrap& bootstrap, const GroupOptions& options);
  /// Collective, on the caller's memory and in one domain. `windows[r]` is this process's address
  /// of rank r's window, which must be aligned to 128 bytes, hold `options.window_bytes` and
  /// outlive the group.
  Group(const Bootstrap& bootstrap, std::span<void* const> windows, const GroupOptions& options);
  /// All ranks in this process, on one device. `mask` and the counters have a row for each.
  static std::vector<Group> local(int num_ranks, const GroupOptions& options);
  /// Throws what making such a group would throw for its arguments, before anything is allocated.
  static void check_options(int num_ranks, const GroupOptions& options);

  Group(Group&& other) noexcept;
  Group& operator=(Group&& other) noexcept;
  /// Waits for queued calls. It does not involve the peers.
  ~Group();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int num_ranks() const;
  [[nodiscard]] int domain_size() const;
  [[nodiscard]] int sms() const;
  /// The counters of `rows_per_expert` that are in use.
  [[nodiscard]] int most_segments() const;
  /// Bytes that this rank has queued for other domains. The host does not see a graph's replays.
  [[nodiscard]] std::int64_t network_bytes() const;

  /// The size of the storage that a plan needs.
  [[nodiscard]] std::int64_t plan_bytes(const Routing& routing, const PlanOptions& options) const;
  /// Plans `routing` in `storage`, which is aligned to 16 bytes. Waits unless there is a capacity.
  /// Ranks compare the formats of `next`, so that they learn of a difference in the call that
  /// waits.
  Plan plan(const Routing& routing, const PlanOptions& options, void* storage, Stream stream,
            const Dispatch& next = {});
  /// The plan that these arguments gave, whose bytes now lie in `storage`. It needs a capacity.
  [[nodiscard]] Plan adopt(const Routing& routing, const PlanOptions& options, void* storage) const;

  /// Copies each token of each payload to its rows, and zeroes the padding.
  void dispatch(const Plan& plan, const Dispatch& dispatch, Stream stream);
  /// Plans and dispatches, which for a small batch is one launch. It needs a capacity.
  Plan dispatch(const Routing& routing, const PlanOptions& options, void* storage,
                const Dispatch& dispatch, Stream stream);
  /// Sums each token's rows.
  void combine(const Plan& plan, const Combine& combine, Stream stream);
  /// Both gradients of a weighted combine of the contiguous `rows`. `gradient` leads from the
  /// gradient of the tokens to that of the rows, which is zero in unused rows; `weights` from the
  /// weights to their gradient.
  void combine_backward(const Plan& plan, const Payload& gradient, const void* rows,
                        const Values& weights, Stream stream, const Lineage& lineage = {});

  /// Finishes the deferred call, if there is one, and orders `stream` after all of the group's
  /// calls. Any other call does so first. A graph must capture both halves of a deferred call.
  void receive(Stream stream);
  /// Counts a call that the caller refused to make. Peers that made theirs get a MismatchError.
  void reject(Stream stream);
  /// Waits for this group's queued calls and for `stream`, and throws what they reported.
  void check(Stream stream);
  /// As `check`, but silent about an error that was already thrown. Later calls are refused, and
  /// replays of captured ones leave NaN for as long as this object lives.
  void close(Stream stream);
  /// Waits for the calls that are queued, and throws an error that nothing has thrown yet.
  void drain();
  /// The ranks that have been masked for timing out since this was last asked.
  std::vector<int> take_timeouts();
  /// Ends the group at its next wait. Any thread may call it at any time.
  void cancel();

  /// Zero unless a CUDA graph is capturing `stream`, and different for each capture.
  [[nodiscard]] std::uint64_t capture_id(Stream stream) const;
  /// Makes the graph that is capturing `stream` an owner of `resource`. It lets go on a thread of
  /// CUDA's, where the deleter must neither block nor call CUDA.
  void retain_in_graph(Stream stream, const std::shared_ptr<void>& resource) const;

  /// Lets peers read contiguous inputs in place. Each rank of the domain has its address of the
  /// memory in `addresses`. After a call has failed, a late peer may still read it, so it must
  /// outlive the peers' calls.
  void register_memory(std::span<void* const> addresses, std::int64_t num_bytes);
  void unregister_memory(const void* address);

  /// Declares that each rank of this local group has a thread, until that thread calls
  /// `leave_thread`. Their calls then meet on the host and launch as one grid, so that no rank's
  /// allocation or lazy load stalls behind another's waiting kernel. Call it on one rank.
  void enter_threads();
  void leave_thread();
  /// Whether this is an idle rank of a local group, with no fault but that some rank refused a
  /// call.
  [[nodiscard]] bool can_restart() const;
  /// Forgets refused calls. Call it on every rank, once all have finished `check` and can restart.
  void restart();

 private:
  explicit Group(std::unique_ptr<Rank> rank);

  std::unique_ptr<Rank> rank_;
};

}  // namespace fanfold
