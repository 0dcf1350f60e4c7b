#include "fanfold/group.hpp"

#include <algorithm>

#include "cpu/backend.hpp"
#include "fanfold/errors.hpp"
#include "runtime/checks.hpp"
#include "runtime/plan_access.hpp"
#include "runtime/rank.hpp"
#include "runtime/text.hpp"

#if FANFOLD_WITH_CUDA
#include "cuda/backend.hpp"
#endif

namespace fanfold {
namespace {

using Backends = std::vector<std::unique_ptr<protocol::Backend>>;

Backends make_backends(int count, const GroupOptions& options) {
  if (options.gpu) {
#if FANFOLD_WITH_CUDA
    return gpu::make_backends(count, options);
#else
    throw Error("this build of fanfold has no CUDA support; reinstall it with nvcc on the PATH");
#endif
  }
  const bool is_custom = options.overrides != nullptr && options.overrides->make_backend;
  Backends backends;
  for (int rank = 0; rank < count; ++rank) {
    backends.push_back(is_custom ? options.overrides->make_backend(rank)
                                 : std::make_unique<cpu::Backend>(options));
  }
  return backends;
}

/// `sharers` ranks run on the device. On a GPU they must all fit at once; threads can take turns.
int choose_sms(const protocol::Backend& backend, const GroupOptions& options, int num_ranks,
               int sharers) {
  constexpr int kMostThreads = 256;
  const protocol::Hardware hardware = backend.hardware();
  const int most = options.gpu ? hardware.num_sms / sharers : kMostThreads;
  require(most > 0, sharers, " ranks do not fit on a GPU with ", hardware.num_sms, " SMs");
  return std::min(options.sms.value_or(default_sms(hardware, num_ranks)), most);
}

/// What ranks tell each other as they form a group.
struct Introduction {
  std::int64_t window_bytes;
  std::int32_t sms;
  bool on_gpu;
  bool masks;
};

}  // namespace

Group::Group(const Bootstrap& bootstrap, std::span<void* const> windows,
             const GroupOptions& options) {
  const int num_ranks = bootstrap.num_ranks;
  check_group(num_ranks, options);
  require(bootstrap.rank >= 0 && bootstrap.rank < num_ranks, "there is no rank ", bootstrap.rank,
          " among ", num_ranks);
  const auto is_aligned = [](void* window) {
    return window != nullptr &&
           reinterpret_cast<std::uintptr_t>(window) % protocol::kLineBytes == 0;
  };
  require(std::ssize(windows) == num_ranks && std::ranges::all_of(windows, is_aligned),
          "a group needs a window for each rank, aligned to ", protocol::kLineBytes, " bytes");

  Backends backends = make_backends(1, options);
  const Introduction mine{options.window_bytes, choose_sms(*backends[0], options, num_ranks, 1),
                          options.gpu.has_value(), options.mask != nullptr};
  Membership membership{
      bootstrap.rank, num_ranks, mine.sms, {options.gpu.has_value(), 0, 0}, nullptr};
  for (int peer = 0; const Introduction& theirs : bootstrap.gather(mine)) {
    if (theirs.window_bytes != mine.window_bytes || theirs.on_gpu != mine.on_gpu ||
        theirs.masks != mine.masks) {
      throw MismatchError(concat("ranks ", bootstrap.rank, " and ", peer,
                                 " disagree on the kind of device, on masking or on window_bytes"));
    }
    membership.load.sms = membership.load.busy_sms = std::max(membership.load.sms, theirs.sms);
    ++peer;
  }
  rank_ = std::make_unique<Rank>(std::move(backends[0]), membership, windows, options);
  // No rank may signal a window that its owner has yet to clear.
  std::ignore = bootstrap.gather(char{});
}

std::vector<Group> Group::local(int num_ranks, const GroupOptions& options) {
  check_group(num_ranks, options);
  Backends backends = make_backends(num_ranks, options);
  const int sms = choose_sms(*backends[0], options, num_ranks, num_ranks);
  const auto pitch = protocol::round_up<std::int64_t>(options.window_bytes, protocol::kLineBytes);
  const std::shared_ptr<void> memory = backends[0]->allocate(pitch * num_ranks);
  std::vector<void*> windows(num_ranks);
  for (int rank = 0; rank < num_ranks; ++rank) {
    windows[rank] = static_cast<std::byte*>(memory.get()) + rank * pitch;
  }
  std::vector<Group> groups;
  groups.reserve(num_ranks);
  for (int rank = 0; rank < num_ranks; ++rank) {
    const Membership membership{
        rank, num_ranks, sms, {options.gpu.has_value(), sms, sms * num_ranks}, memory};
    GroupOptions own = options;
    const std::ptrdiff_t row = std::ptrdiff_t{rank} * num_ranks;
    if (own.mask != nullptr) own.mask += row;
    if (own.waited_ns != nullptr) own.waited_ns += row;
    groups.push_back(
        Group(std::make_unique<Rank>(std::move(backends[rank]), membership, windows, own)));
  }
  return groups;
}

void Group::check_options(int num_ranks, const GroupOptions& options) {
  check_group(num_ranks, options);
}

Group::Group(std::unique_ptr<Rank> rank) : rank_(std::move(rank)) {}
Group::Group(Group&& other) noexcept = default;
Group& Group::operator=(Group&& other) noexcept = default;
Group::~Group() = default;

int Group::rank() const { return rank_->membership().rank; }
int Group::num_ranks() const { return rank_->membership().num_ranks; }
int Group::sms() const { return rank_->membership().sms; }

std::int64_t Group::plan_bytes(const Routing& routing, const PlanOptions& options) const {
  const Plan plan = rank_->describe(routing, options, nullptr);
  return protocol::lay_out_plan(PlanAccess::shape(plan), nullptr).num_bytes;
}

Plan Group::plan(const Routing& routing, const PlanOptions& options, void* storage, Stream stream,
                 const Dispatch& next) {
  return rank_->plan(routing, options, storage, Exchange::of(next), false, stream);
}

Plan Group::adopt(const Routing& routing, const PlanOptions& options, void* storage) const {
  require(options.capacity.has_value(), "only a plan with a capacity can be adopted");
  return rank_->describe(routing, options, storage);
}

void Group::dispatch(const Plan& plan, const Dispatch& dispatch, Stream stream) {
  rank_->exchange(plan, Exchange::of(dispatch), stream);
}

Plan Group::dispatch(const Routing& routing, const PlanOptions& options, void* storage,
                     const Dispatch& dispatch, Stream stream) {
  return rank_->plan(routing, options, storage, Exchange::of(dispatch), true, stream);
}

void Group::combine(const Plan& plan, const Combine& combine, Stream stream) {
  rank_->exchange(plan, Exchange::of(combine), stream);
}

void Group::combine_backward(const Plan& plan, const Payload& gradient, const void* rows,
                             const Values& weights, Stream stream) {
  const Exchange exchange{.operation = protocol::Operation::kScale,
                          .payloads = {&gradient, 1},
                          .values = weights,
                          .forward_rows = rows};
  rank_->exchange(plan, exchange, stream);
}

std::vector<int> Group::take_timeouts() {
  std::vector<int> ranks;
  for (int peer = 0; peer < num_ranks(); ++peer) {
    const protocol::SystemAtomic<std::uint32_t> timed_out(
        rank_->backend().status().timed_out.at(peer));
    if (timed_out.load() == 0) continue;
    timed_out.store(0);
    ranks.push_back(peer);
  }
  return ranks;
}

void Group::receive(Stream stream) { rank_->receive(stream); }
void Group::reject(Stream stream) { rank_->reject(stream); }
void Group::check(Stream stream) { rank_->check(stream); }

void Group::close(Stream stream) { rank_->close(stream); }

void Group::cancel() {
  protocol::SystemAtomic<std::uint32_t>(rank_->backend().status().cancelled).store(1);
}

void Group::register_memory(std::span<void* const> addresses, std::int64_t num_bytes) {
  require(std::ssize(addresses) == num_ranks(), "registering takes an address for each rank");
  rank_->registry().add(rank(), addresses, num_bytes);
}

void Group::unregister_memory(const void* address) { rank_->registry().remove(address); }
void Group::enter_threads() { rank_->backend().enter_threads(); }
void Group::leave_thread() { rank_->backend().leave_thread(); }

}  // namespace fanfold
