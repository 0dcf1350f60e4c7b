#include "fanfold/group.hpp"

#include <algorithm>
#include <iostream>

#include "common/text.hpp"
#include "fanfold/errors.hpp"
#include "fanfold/shared_memory.hpp"
#include "host/checks.hpp"
#include "host/domains.hpp"
#include "host/plan_access.hpp"
#include "host/platform.hpp"
#include "host/profiling.hpp"
#include "host/rank.hpp"

namespace fanfold {
namespace {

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
  std::int32_t domain_size;
  bool on_gpu;
  bool masks;
  bool has_transport;

  bool operator==(const Introduction&) const = default;
};

/// Fails on all ranks unless all have sound options that suit each other.
void introduce(const Bootstrap& bootstrap, const GroupOptions& options) {
  check_topology({bootstrap.rank, bootstrap.num_ranks, 1});
  bootstrap.attempt([&] { check_group(bootstrap.num_ranks, options); });
  const Introduction mine{options.window_bytes, options.domain_size.value_or(0),
                          options.gpu.has_value(), options.mask != nullptr,
                          options.transport != nullptr};
  const std::vector<Introduction> all = bootstrap.gather(mine);
  const auto other = std::ranges::find_if(all, [&](const auto& theirs) { return theirs != mine; });
  if (other == all.end()) return;
  throw MismatchError(concat("ranks ", bootstrap.rank, " and ", other - all.begin(),
                             " disagree on the kind of device, masking, window_bytes, domain_size "
                             "or whether they bring a transport"));
}

/// `memory` owns the domain's windows, unless the caller does.
std::unique_ptr<Rank> join(const Bootstrap& bootstrap, const GroupOptions& options,
                           std::span<void* const> windows, std::shared_ptr<void> memory) {
  const Topology topology{bootstrap.rank, bootstrap.num_ranks, options.domain_size.value()};
  Backends backends;
  int sms = 0;
  bootstrap.attempt([&] {
    backends = make_backends(1, options);
    sms = choose_sms(*backends[0], options, topology.domain_size, 1);
  });
  const int most_sms = std::ranges::max(bootstrap.gather(sms));
  const Membership membership{
      topology, sms, {options.gpu.has_value(), most_sms, most_sms}, std::move(memory), false};
  std::optional<net::Links> links;
  if (topology.crosses())
    links = connect_domains(bootstrap, topology, backends[0]->status(), options);
  std::unique_ptr<Rank> rank;
  // Also keeps any rank from signalling a window that its owner has yet to clear.
  bootstrap.attempt([&] {
    rank = std::make_unique<Rank>(std::move(backends[0]), membership, windows, options,
                                  std::move(links));
  });
  return rank;
}

void warn(const Bootstrap& bootstrap, const GroupOptions& options, const std::string& text) {
  if (text.empty() || bootstrap.rank != 0) return;
  options.warn ? options.warn(text) : void(std::cerr << "fanfold: " << text << '\n');
}

GroupOptions in_domains_of(int domain_size, int num_ranks, GroupOptions options) {
  options.domain_size = domain_size;
  check_group(num_ranks, options);
  return options;
}

GroupOptions in_one_domain(int num_ranks, const GroupOptions& options) {
  require(options.domain_size.value_or(num_ranks) == num_ranks, "this group is one domain of ",
          num_ranks, " ranks, so it takes no other domain_size");
  return in_domains_of(num_ranks, num_ranks, options);
}

}  // namespace

Group::Group(const Bootstrap& bootstrap, const GroupOptions& options) {
  introduce(bootstrap, options);
  warn(bootstrap, options, check_gpu_use(bootstrap, options.gpu));
  const Domains domains = options.domain_size ? Domains{*options.domain_size, "", ""}
                                              : find_domains(bootstrap, options.gpu);
  const int size = domains.size;
  const GroupOptions settled = in_domains_of(size, bootstrap.num_ranks, options);
  const auto memory = std::make_shared<SharedMemory>(
      share_memory(bootstrap, size, options.gpu, options.window_bytes));
  warn(bootstrap, options, domains.warning.empty() ? memory->warning : domains.warning);
  std::vector<void*> windows(size);
  std::ranges::transform(memory->views, windows.begin(), &std::shared_ptr<void>::get);
  rank_ = join(bootstrap, settled, windows, memory);
}

Group::Group(const Bootstrap& bootstrap, std::span<void* const> windows,
             const GroupOptions& options) {
  const auto is_aligned = [](void* window) {
    return window != nullptr &&
           reinterpret_cast<std::uintptr_t>(window) % protocol::kLineBytes == 0;
  };
  introduce(bootstrap, options);
  bootstrap.attempt([&] {
    require(std::ssize(windows) == bootstrap.num_ranks && std::ranges::all_of(windows, is_aligned),
            "a group needs a window for each rank, aligned to ", protocol::kLineBytes, " bytes");
  });
  rank_ = join(bootstrap, in_one_domain(bootstrap.num_ranks, options), windows, nullptr);
}

std::vector<Group> Group::local(int num_ranks, const GroupOptions& options) {
  Backends backends = make_backends(num_ranks, in_one_domain(num_ranks, options));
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
    const Membership membership{{rank, num_ranks, num_ranks},
                                sms,
                                {options.gpu.has_value(), sms, sms * num_ranks},
                                memory,
                                true};
    GroupOptions own = options;
    const std::ptrdiff_t row = std::ptrdiff_t{rank} * num_ranks;
    if (own.mask != nullptr) own.mask += row;
    if (own.waited_ns != nullptr) own.waited_ns += row;
    if (own.rows_per_expert != nullptr) own.rows_per_expert += std::ptrdiff_t{rank} * kMaxExperts;
    groups.push_back(Group(
        std::make_unique<Rank>(std::move(backends[rank]), membership, windows, own, std::nullopt)));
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

int Group::rank() const { return rank_->membership().topology.rank; }
int Group::num_ranks() const { return rank_->membership().topology.num_ranks; }
int Group::domain_size() const { return rank_->membership().topology.domain_size; }
int Group::most_segments() const { return rank_->most_segments(); }
std::int64_t Group::network_bytes() const { return rank_->network_bytes(); }
int Group::sms() const { return rank_->membership().sms; }

std::int64_t Group::plan_bytes(const Routing& routing, const PlanOptions& options) const {
  const Plan plan = rank_->describe(routing, options, nullptr);
  return protocol::lay_out_plan(PlanAccess::shape(plan), nullptr).num_bytes;
}

Plan Group::plan(const Routing& routing, const PlanOptions& options, void* storage, Stream stream,
                 const Dispatch& next) {
  const Range range("fanfold plan");
  return rank_->plan(routing, options, storage, Exchange::of(next), false, stream);
}

Plan Group::adopt(const Routing& routing, const PlanOptions& options, void* storage) const {
  require(options.capacity.has_value(), "only a plan with a capacity can be adopted");
  return rank_->describe(routing, options, storage);
}

void Group::dispatch(const Plan& plan, const Dispatch& dispatch, Stream stream) {
  const Range range("fanfold dispatch");
  rank_->exchange(plan, Exchange::of(dispatch), stream);
}

Plan Group::dispatch(const Routing& routing, const PlanOptions& options, void* storage,
                     const Dispatch& dispatch, Stream stream) {
  const Range range("fanfold plan and dispatch");
  return rank_->plan(routing, options, storage, Exchange::of(dispatch), true, stream);
}

void Group::combine(const Plan& plan, const Combine& combine, Stream stream) {
  const Range range("fanfold combine");
  rank_->exchange(plan, Exchange::of(combine), stream);
}

void Group::combine_backward(const Plan& plan, const Payload& gradient, const void* rows,
                             const Values& weights, Stream stream, const Lineage& lineage) {
  const Range range("fanfold combine backward");
  const Exchange exchange{.operation = protocol::Operation::kScale,
                          .payloads = {&gradient, 1},
                          .values = weights,
                          .zero_unused = true,
                          .forward_rows = rows,
                          .lineage = lineage};
  rank_->exchange(plan, exchange, stream);
}

std::vector<int> Group::take_timeouts() {
  std::vector<int> ranks;
  for (int peer = 0; peer < domain_size(); ++peer) {
    const protocol::SystemAtomic<std::uint32_t> timed_out(
        rank_->backend().status().timed_out.at(peer));
    if (timed_out.load() == 0) continue;
    timed_out.store(0);
    ranks.push_back(peer);
  }
  return ranks;
}

void Group::receive(Stream stream) {
  const Range range("fanfold receive");
  rank_->receive(stream);
}

void Group::reject(Stream stream) { rank_->reject(stream); }

void Group::check(Stream stream) {
  const Range range("fanfold check");
  rank_->check(stream);
}

void Group::close(Stream stream) { rank_->close(stream); }

void Group::drain() { rank_->drain(); }
bool Group::can_restart() const { return rank_->can_restart(); }
void Group::restart() { rank_->restart(); }

std::uint64_t Group::capture_id(Stream stream) const { return rank_->backend().capture_id(stream); }

void Group::retain_in_graph(Stream stream, const std::shared_ptr<void>& resource) const {
  require(capture_id(stream) != 0, "no graph is capturing this stream");
  rank_->backend().retain_in_graph(stream, resource);
}

void Group::cancel() {
  protocol::SystemAtomic<std::uint32_t>(rank_->backend().status().cancelled).store(1);
}

void Group::register_memory(std::span<void* const> addresses, std::int64_t num_bytes) {
  require(std::ssize(addresses) == domain_size(),
          "registering takes an address for each rank of the domain");
  rank_->registry().add(rank() % domain_size(), addresses, num_bytes);
}

void Group::unregister_memory(const void* address) { rank_->registry().remove(address); }
void Group::enter_threads() { rank_->backend().enter_threads(); }
void Group::leave_thread() { rank_->backend().leave_thread(); }

}  // namespace fanfold
