#include "runtime/rank.hpp"

#include <algorithm>
#include <atomic>

#include "fanfold/errors.hpp"
#include "runtime/checks.hpp"
#include "runtime/faults.hpp"
#include "runtime/text.hpp"

namespace fanfold {
namespace {

using protocol::Call;
using protocol::Launch;
using protocol::Operation;
using protocol::Window;

std::uint64_t next_group_id() {
  static std::atomic<std::uint64_t> made{0};
  return ++made;
}

/// Hands out the columns of a call's payloads, as many at a time as a row of the ring holds.
class ColumnCutter {
 public:
  ColumnCutter(std::span<const Payload> payloads, std::int64_t widest_row)
      : payloads_(payloads), widest_row_(widest_row) {}

  [[nodiscard]] bool is_done() const { return payloads_.empty(); }

  /// Fills in the next launch's columns.
  void take(Call& call) {
    std::int64_t used = 0;
    for (call.num_payloads = 0; !is_done() && used < widest_row_; ++call.num_payloads) {
      const Payload& payload = payloads_.front();
      const std::int64_t row_bytes = payload.format.row_bytes;
      const std::int64_t num_bytes = std::min(row_bytes - taken_, widest_row_ - used);
      call.payloads.at(call.num_payloads) = {
          .from = payload.from == nullptr ? nullptr : static_cast<const std::byte*>(payload.from) + taken_,
          .to = payload.to == nullptr ? nullptr : static_cast<std::byte*>(payload.to) + taken_,
          .from_pitch = payload.from_pitch.value_or(row_bytes),
          .to_pitch = static_cast<std::int32_t>(row_bytes),
          .num_bytes = static_cast<std::int32_t>(num_bytes),
          .ring_offset = static_cast<std::int32_t>(used)};
      used += protocol::round_up<std::int64_t>(num_bytes, 16);
      taken_ += num_bytes;
      if (taken_ == row_bytes) {
        payloads_ = payloads_.subspan(1);
        taken_ = 0;
      }
    }
    const std::int64_t alignment = used > protocol::kLineBytes ? protocol::kLineBytes : 16;
    call.ring_pitch = static_cast<std::int32_t>(protocol::round_up(used, alignment));
  }

  /// Bytes of each row of the current payload that earlier launches moved.
  [[nodiscard]] std::int64_t taken() const { return taken_; }

 private:
  std::span<const Payload> payloads_;
  std::int64_t widest_row_;
  std::int64_t taken_ = 0;
};

}  // namespace

Rank::Rank(std::unique_ptr<protocol::Backend> backend, Membership membership,
           std::span<void* const> windows, const GroupOptions& options)
    : membership_(std::move(membership)),
      backend_(std::move(backend)),
      window_(static_cast<Window*>(windows[membership_.rank])),
      options_(options),
      id_(next_group_id()) {
  const auto window = std::make_unique<Window>();
  std::ranges::transform(windows, window->peers.begin(),
                         [](void* peer) { return static_cast<Window*>(peer); });
  if (options.overrides != nullptr) window->state.calls = options.overrides->calls_made;
  backend_->write(window_, std::as_bytes(std::span(window.get(), 1)));
}

protocol::PlanView Rank::view_of(const Plan& plan) {
  return protocol::lay_out_plan(plan.routing_, plan.options_, plan.num_ranks_, plan.storage_).view;
}

template <class Checks>
void Rank::admit(Stream stream, Checks checks) {
  throw_if_failed();
  try {
    checks();
  } catch (const std::invalid_argument&) {
    run_rejection(stream);
    throw;
  }
}

Plan Rank::plan(const Routing& routing, const PlanOptions& options, void* storage, Stream stream,
                std::span<const RowFormat> formats) {
  const std::scoped_lock lock(mutex_);
  Plan plan;
  plan.group_id_ = id_;
  plan.num_ranks_ = membership_.num_ranks;
  plan.routing_ = routing;
  plan.options_ = options;
  plan.storage_ = storage;
  admit(stream, [&] {
    check_routing(routing, membership_.num_ranks);
    check_plan_options(options);
    check_formats(formats);
    require(storage != nullptr && reinterpret_cast<std::uintptr_t>(storage) % 16 == 0,
            "a plan's storage must be aligned to 16 bytes");
    const int top_k = view_of(plan).stride;
    require(protocol::ring_holds_lists(Window::ring_bytes(options_.window_bytes), top_k),
            "a window of ", options_.window_bytes, " bytes is too small for up to ", top_k,
            " choices per token");
    require(options.capacity || !backend_->is_capturing(stream),
            "a dispatch without a capacity waits for its row count, so a CUDA graph cannot capture "
            "it; pass a capacity");
  });

  Launch launch = new_launch(Operation::kPlan);
  Call& call = launch.call;
  call.plan = view_of(plan);
  call.num_teams = call.plan.num_tiles;
  call.team_size = kPlanningWarps;
  call.routing_kind = routing.kind;
  call.routing = routing.data;
  call.num_experts = static_cast<std::int32_t>(routing.num_experts);
  call.num_rows = static_cast<std::int32_t>(options.capacity.value_or(kMaxRows));
  call.drops = options.capacity && options.on_overflow == Overflow::kDrop;
  call.reports_rows = !options.capacity;
  call.header.num_tokens = call.plan.num_tokens;
  call.header.top_k = call.plan.num_tokens > 0 ? call.plan.stride : 0;
  call.header.shared[protocol::kExpertsField] = routing.num_experts;
  call.header.shared[protocol::kPadMultipleField] = options.pad_multiple;
  call.header.shared[protocol::kLayoutField] = static_cast<std::uint64_t>(options.layout);
  std::ranges::transform(formats, &call.header.shared[protocol::kFirstFormatField], format_field);
  run(launch, stream);

  if (!options.capacity) {
    backend_->wait(stream);
    throw_if_failed();
  }
  plan.num_rows_ = options.capacity ? *options.capacity : backend_->status().num_rows;
  return plan;
}

void Rank::check_exchange(const Plan& plan, const Exchange& exchange) const {
  require(plan.group_id_ == id_, "the plan was made by another group or another rank");
  require(!exchange.payloads.empty() && std::ssize(exchange.payloads) <= kMaxPayloads,
          "a call moves 1 to ", kMaxPayloads, " arrays, not ", exchange.payloads.size());
  const bool folds = exchange.operation == Operation::kFold;
  for (const Payload& payload : exchange.payloads) {
    check_payload(payload, folds ? plan.num_rows() : plan.num_tokens(),
                  folds ? plan.num_tokens() : plan.num_rows());
    if (exchange.operation != Operation::kFanOut) check_summable(payload);
  }
  const bool per_choice = exchange.weights != nullptr || exchange.values.from != nullptr ||
                          exchange.values.to != nullptr;
  require(!per_choice || plan.options_.layout == Layout::kByExpert,
          "weights and values need a row per choice, which the layout by token does not have");
  if (exchange.operation == Operation::kScale) {
    const Payload& gradient = exchange.payloads.front();
    const Payload rows{gradient.format, exchange.forward_rows, gradient.to};
    check_payload(rows, plan.num_rows(), plan.num_rows());
    check_summable(rows);
  }
}

Launch Rank::describe(const Plan& plan, const Exchange& exchange) const {
  Launch launch = new_launch(exchange.operation);
  Call& call = launch.call;
  call.plan = view_of(plan);
  call.num_rows = static_cast<std::int32_t>(plan.num_rows());
  call.dtype = exchange.payloads.front().format.dtype;
  call.ring_bytes = static_cast<std::int32_t>(Window::ring_bytes(options_.window_bytes));

  Tuning tuning = tuning_for(options_.gpu.has_value(), exchange.operation, membership_.max_sms);
  if (options_.overrides != nullptr && options_.overrides->retune) {
    options_.overrides->retune(exchange.operation, tuning);
  }
  call.num_teams = membership_.sms;
  call.team_size = tuning.warps;
  call.cutting = tuning.cutting;
  call.experiment = tuning.experiment;

  const Values& values = exchange.values;
  const bool folds = exchange.operation == Operation::kFold;
  const std::int64_t to_send = folds ? plan.num_rows() : plan.num_tokens() * call.plan.stride;
  call.choice_values = folds ? exchange.weights : values.from;
  call.row_values = folds ? values.from : nullptr;
  (exchange.operation == Operation::kFanOut ? call.delivered_values : call.returned_values) =
      values.to;
  call.header.wants_values = values.to != nullptr;
  call.header.lacks_values = values.from == nullptr && to_send > 0;
  call.header.num_tokens = call.plan.num_tokens;
  std::ranges::transform(exchange.payloads, &call.header.shared[protocol::kFirstFormatField],
                         [](const Payload& payload) { return format_field(payload.format); });
  return launch;
}

void Rank::exchange(const Plan& plan, const Exchange& exchange, Stream stream) {
  const std::scoped_lock lock(mutex_);
  admit(stream, [&] { check_exchange(plan, exchange); });
  Launch launch = describe(plan, exchange);
  Call& call = launch.call;
  const std::int64_t input_rows =
      exchange.operation == Operation::kFold ? plan.num_rows() : plan.num_tokens();

  ColumnCutter cutter(exchange.payloads,
                      protocol::widest_ring_row(call.ring_bytes, membership_.num_ranks));
  while (!cutter.is_done()) {
    if (exchange.forward_rows != nullptr) {
      call.forward_rows = static_cast<const std::byte*>(exchange.forward_rows) + cutter.taken();
      call.adds_returned = cutter.taken() > 0;
    }
    cutter.take(call);
    const protocol::Columns& first = call.payloads[0];
    call.lends = input_rows > 0 && first.num_bytes > 0 && first.from_pitch == first.to_pitch &&
                 registry_.translate(first.from, (input_rows - 1) * first.from_pitch + first.num_bytes,
                                     launch.lent_as);
    run(launch, stream);
  }
}

void Rank::reject(Stream stream) {
  const std::scoped_lock lock(mutex_);
  if (!is_closed_) run_rejection(stream);
}

void Rank::check(Stream stream) {
  const std::scoped_lock lock(mutex_);
  wait(stream);
  throw_if_failed();
}

void Rank::close(Stream stream) {
  const std::scoped_lock lock(mutex_);
  if (is_closed_) return;
  wait(stream);
  const bool is_news = !has_thrown_;
  is_closed_ = true;
  if (is_news) throw_fault_if_any();
}

void Rank::wait(Stream stream) {
  require(!backend_->is_capturing(stream), "this call waits, so a CUDA graph cannot capture it");
  backend_->wait(stream);
}

Launch Rank::new_launch(Operation operation) const {
  Launch launch{};
  Call& call = launch.call;
  call.operation = operation;
  call.rank = membership_.rank;
  call.num_ranks = membership_.num_ranks;
  call.num_teams = 1;
  call.window = window_;
  call.status = &backend_->status();
  call.timeout_ns = std::chrono::duration_cast<std::chrono::nanoseconds>(options_.timeout).count();
  call.bulk_copies = options_.bulk_copies;
  call.header.shared[protocol::kOperationField] = static_cast<std::uint64_t>(operation);
  call.header.bad_token = -1;
  return launch;
}

void Rank::run(Launch& launch, Stream stream) {
  launch.call.launch = ++launches_;
  backend_->run(launch, stream);
  // On a GPU the launch may or may not have failed by now. Its error belongs to a later call.
  if (!options_.gpu) throw_if_failed();
}

void Rank::run_rejection(Stream stream) {
  Launch launch = new_launch(Operation::kReject);
  backend_->run(launch, stream);
}

void Rank::throw_if_failed() {
  if (is_closed_) throw Error("the group is closed");
  throw_fault_if_any();
}

void Rank::throw_fault_if_any() {
  protocol::Status& status = backend_->status();
  if (protocol::SystemAtomic<std::uint32_t>(status.faulted).load(protocol::kAcquire) == 0) return;
  has_thrown_ = true;
  throw_fault(status.fault, {.rank = membership_.rank,
                             .num_ranks = membership_.num_ranks,
                             .timeout_seconds = options_.timeout.count(),
                             .is_local = membership_.local_windows != nullptr});
}

}  // namespace fanfold
