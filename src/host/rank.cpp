#include "host/rank.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "common/text.hpp"
#include "fanfold/errors.hpp"
#include "host/checks.hpp"
#include "host/faults.hpp"
#include "host/plan_access.hpp"
#include "protocol/core/faults.hpp"

namespace fanfold {
namespace {

using protocol::Phase;
using protocol::Window;

std::uint64_t next_group_id() {
  static std::atomic<std::uint64_t> made{0};
  return ++made;
}

}  // namespace

Rank::Rank(std::unique_ptr<protocol::Backend> backend, Membership membership,
           std::span<void* const> windows, const GroupOptions& options,
           std::optional<net::Links> links)
    : membership_(std::move(membership)),
      backend_(std::move(backend)),
      windows_(windows.begin(), windows.end()),
      launcher_(membership_, options, window(), backend_->status()),
      timeout_seconds_(options.timeout.count()),
      id_(next_group_id()) {
  clear_window(options.overrides != nullptr ? options.overrides->calls_made : 0);
  if (links)
    network_.emplace(membership_.topology, *backend_, std::move(*links), options.window_bytes);
}

Window* Rank::window() const {
  return static_cast<Window*>(windows_[membership_.topology.place()]);
}

void Rank::clear_window(std::uint64_t calls_made) {
  const auto empty = std::make_unique<Window>();
  std::ranges::transform(windows_, empty->peers.begin(),
                         [](void* peer) { return static_cast<Window*>(peer); });
  empty->state.calls = calls_made;
  backend_->write(window(), std::as_bytes(std::span(empty.get(), 1)));
}

void Rank::disable_launches() {
  const std::uint32_t failed = 1;
  backend_->write(&window()->state.failed, std::as_bytes(std::span(&failed, 1)));
}

Plan Rank::describe(const Routing& routing, const PlanOptions& options, void* storage) const {
  check_planning(routing, options, membership_.topology.num_ranks);
  require(reinterpret_cast<std::uintptr_t>(storage) % 16 == 0,
          "a plan's storage must be aligned to 16 bytes");
  return PlanAccess::make(id_, launcher_.shape_of(routing, options), storage);
}

template <class Prepare>
void Rank::make_call(bool defers, Stream stream, Prepare prepare) {
  throw_if_failed();
  run_deferred(stream);
  if (has_split_capture_) throw_fault_if_any();
  try {
    prepare();
  } catch (const std::invalid_argument&) {
    launches_.clear();
    run_rejection(stream);
    throw;
  }
  if (!defers) return run(stream);
  deferred_in_capture_ = backend_->capture_id(stream);
  // A call through the ring has nothing that it could send without its peers.
  protocol::Launch& launch = launches_.front();
  if (!launch.call.tries_direct) return;
  launch.call.phase = Phase::kSend;
  launch.call.launch = ++num_launches_;
  protocol::Launch send = launch;
  launch.call.phase = Phase::kReceive;
  backend_->run({&send, 1}, stream);
}

Plan Rank::plan(const Routing& routing, const PlanOptions& options, void* storage,
                const Exchange& exchange, bool exchanges, Stream stream) {
  const std::scoped_lock lock(mutex_);
  std::optional<Plan> made;
  make_call(exchanges && exchange.defer, stream, [&] {
    const Plan& plan = made.emplace(describe(routing, options, storage));
    require(storage != nullptr &&
                (routing.data != nullptr || routing.num_tokens * routing.num_columns == 0),
            "the routing or the plan's storage is a null pointer");
    require((options.placement.table == nullptr) == (options.placement.num_slots == 0),
            "a placement needs both its table and its number of slots");
    require(options.capacity || !(exchanges || exchange.defer), "this dispatch needs a capacity");
    require(options.capacity || !backend_->is_capturing(stream),
            "a dispatch without a capacity waits for its row count, so a CUDA graph cannot capture "
            "it; pass a capacity");
    exchanges ? check_exchange(exchange, plan, options.layout)
              : check_formats(exchange, options.layout);
    launcher_.add_planning(launches_, plan, exchange);
    if (exchanges) launcher_.add_exchange(launches_, plan, exchange);
  });
  Plan& plan = made.value();
  if (options.layout != Layout::kByToken)
    most_segments_ = std::max(most_segments_, plan.num_segments());
  if (!options.capacity) {
    backend_->wait(stream);
    throw_if_failed();
    PlanAccess::set_sizes(plan, backend_->status().num_rows, backend_->status().max_top_k);
    if (network_)
      PlanAccess::send_counts(plan) = network_->read_send_counts(PlanAccess::view(plan), stream);
  }
  return plan;
}

void Rank::exchange(const Plan& plan, const Exchange& exchange, Stream stream) {
  const std::scoped_lock lock(mutex_);
  make_call(exchange.defer, stream, [&] {
    require(PlanAccess::group_id(plan) == id_,
            "the plan was made by another group or another rank");
    check_exchange(exchange, plan, PlanAccess::shape(plan).options.layout);
    launcher_.add_exchange(launches_, plan, exchange);
    send_counts_ = PlanAccess::send_counts(plan);
  });
}

void Rank::receive(Stream stream) {
  const std::scoped_lock lock(mutex_);
  // Even in a group that has failed, where it leaves NaN in the outputs.
  run_deferred(stream);
  if (has_split_capture_) throw_fault_if_any();
  backend_->join(stream);
}

void Rank::reject(Stream stream) {
  throw_if_forked();
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return;
  try {
    run_deferred(stream);
  } catch (const Error&) {
    // The caller has an error of its own to raise, and the next call will throw this one.
    has_thrown_ = false;
  } catch (const std::invalid_argument&) {
    // The deferred call stays pending until the capture has ended.
    return;
  }
  run_rejection(stream);
}

void Rank::check(Stream stream) {
  const std::scoped_lock lock(mutex_);
  wait(stream);
  throw_if_failed();
}

void Rank::close(Stream stream) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_ || !process_.is_current()) return;
  wait(stream);
  is_closed_ = true;
  if (membership_.load.on_gpu) disable_launches();
  if (!has_thrown_) throw_fault_if_any();
}

void Rank::drain() {
  const std::scoped_lock lock(mutex_);
  backend_->drain();
  if (!has_thrown_) throw_fault_if_any();
}

bool Rank::can_restart() const {
  using enum protocol::FaultKind;
  const protocol::Fault& fault = backend_->status().fault;
  const bool is_refusal = fault.kind == kRejected ||
                          (fault.kind == kMismatch && fault.detail == protocol::kRejectionsField);
  return membership_.is_local && launches_.empty() && !is_closed_ &&
         (fault.kind == kNone || is_refusal);
}

void Rank::restart() {
  const std::scoped_lock lock(mutex_);
  require(can_restart(),
          "only an idle local group with no other fault than a refused call can restart");
  // Later calls get new numbers, so that plans stay distinct.
  clear_window(++num_restarts_ << 32);
  backend_->status() = {};
  has_thrown_ = false;
}

void Rank::run(Stream stream) {
  for (protocol::Launch& launch : launches_) launch.call.launch = ++num_launches_;
  bool has_waited = false;
  try {
    has_waited = launch(launches_, stream);
  } catch (...) {
    launches_.clear();
    throw;
  }
  launches_.clear();
  if (has_waited) throw_if_failed();
}

bool Rank::launch(std::span<protocol::Launch> launches, Stream stream) {
  if (!network_) {
    if (launches.front().call.is_fused()) {
      launches = launches.subspan(backend_->run_fused(launches.front(), stream) ? 2 : 1);
    }
    if (!launches.empty()) backend_->run(launches, stream);
  } else if (!network_->run(launches, std::exchange(send_counts_, nullptr).get(), stream)) {
    return true;
  }
  // On a GPU the launches may or may not have failed by now. Their error belongs to a later call.
  return !membership_.load.on_gpu;
}

void Rank::run_deferred(Stream stream) {
  if (launches_.empty()) return;
  throw_if_forked();
  if (backend_->capture_id(stream) == deferred_in_capture_) return run(stream);
  require(
      deferred_in_capture_ != 0,
      "a CUDA graph cannot capture the receive of a call that was sent outside it; call receive "
      "before the capture");
  // Replays of that graph would send and never receive, so the group must end.
  launches_.clear();
  disable_launches();
  const int rank = membership_.topology.rank;
  protocol::record_fault(backend_->status(), {protocol::FaultKind::kSplitCapture, rank});
  has_split_capture_ = true;
}

void Rank::run_rejection(Stream stream) {
  Launches rejection;
  launcher_.add_rejection(rejection);
  launch(rejection, stream);
}

void Rank::wait(Stream stream) {
  throw_if_forked();
  require(!backend_->is_capturing(stream), "this call waits, so a CUDA graph cannot capture it");
  run_deferred(stream);
  backend_->wait(stream);
}

void Rank::throw_if_forked() const {
  if (process_.is_current() || membership_.is_local) return;
  throw Error("the group belongs to the process that this one was forked from");
}

void Rank::throw_if_failed() {
  throw_if_forked();
  if (is_closed_) throw Error("the group is closed");
  throw_fault_if_any();
}

void Rank::throw_fault_if_any() {
  protocol::Status& status = backend_->status();
  if (protocol::SystemAtomic<std::uint32_t>(status.faulted).load(protocol::kAcquire) == 0) return;
  has_thrown_ = true;
  throw_fault(status.fault, {membership_.topology, timeout_seconds_, membership_.is_local,
                             network_ ? network_->missing() : std::span<const int>()});
}

}  // namespace fanfold
