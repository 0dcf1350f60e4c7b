#include "host/launcher.hpp"

#include <algorithm>

#include "common/text.hpp"
#include "host/columns.hpp"
#include "host/faults.hpp"
#include "host/plan_access.hpp"
#include "protocol/core/worker.hpp"

namespace fanfold {
namespace {

using protocol::Call;
using protocol::Launch;
using protocol::Operation;
using protocol::Path;

constexpr int kMaxDirectTopK = protocol::kMaxSparseRun - kMaxAddends;

void require_direct(const Call& call, bool is_direct) {
  require(call.mask == nullptr || is_direct,
          "in a group that masks, a batch must fit the window and have a top-k of 1 to ",
          kMaxDirectTopK, "; ask window_bytes_for how large a window it needs");
}

bool choices_fit(const protocol::Areas& areas, std::int64_t num_tokens, std::int64_t top_k,
                 std::int64_t num_segments) {
  return top_k >= 1 && top_k <= kMaxDirectTopK && num_tokens * top_k <= areas.max_choices() &&
         num_segments <= areas.max_segments();
}

void take_direct_path(Call& call, Path path) {
  call.tries_direct = true;
  call.team_size = kDirectWarps;
  call.header.path = path;
  call.header.stride = static_cast<std::uint8_t>(call.plan.stride);
}

/// A direct fan-out that does the planning too.
Launch fuse(const Call& planning, Launch fan_out) {
  Call& call = fan_out.call;
  const protocol::Header own = call.header;
  call.operation = Operation::kPlan;
  call.plans = true;
  call.row_routing_field = own.shared[protocol::kRowRoutingField];
  call.header = planning.header;
  call.header.path = Path::kDirectFused;
  call.header.pushed = own.pushed;
  call.header.wants_values = own.wants_values;
  call.header.lacks_values = own.lacks_values;
  return fan_out;
}

void describe_formats(protocol::Header& header, std::span<const Payload> payloads, bool plans) {
  int field = protocol::kFirstFormatField;
  for (const Payload& payload : payloads) {
    RowFormat format = payload.format;
    if (payload.follows_top_k && plans) format.row_bytes = 0;
    header.shared.at(payload.follows_top_k ? protocol::kRowRoutingField : field++) =
        format_field(format);
  }
}

}  // namespace

std::int64_t window_bytes_for(const BatchSize& batch) {
  constexpr std::int64_t kStep = 2 << 20;
  // Each array is padded within a row of the window.
  const auto row_bytes = protocol::round_up<std::int64_t>(batch.row_bytes, protocol::kLineBytes);
  const std::int64_t token_bytes = batch.num_tokens * row_bytes;
  require(batch.num_ranks >= 1 && batch.num_ranks <= kMaxRanks && batch.num_tokens >= 0 &&
              batch.num_tokens <= kMaxRows && batch.row_bytes >= 0 &&
              batch.row_bytes <= kMaxRowBytes,
          "the batch has a size that is negative or past a limit");
  for (std::int64_t size = kStep; size <= kMaxWindowBytes; size += kStep) {
    const protocol::Areas areas(size, batch.num_ranks);
    if (choices_fit(areas, batch.num_tokens, batch.top_k, batch.num_experts) &&
        token_bytes <= std::min(areas.outbox_bytes(), areas.share_bytes()) &&
        token_bytes * batch.top_k <= areas.partials_bytes(batch.masking) &&
        row_bytes <= protocol::widest_ring_row(
                         areas.ring_bytes(),
                         std::max<int>(batch.num_ranks, static_cast<int>(batch.top_k)))) {
      return size;
    }
  }
  throw std::invalid_argument(concat("no window takes this batch in one piece: the limits are top-",
                                     kMaxDirectTopK, ", ", protocol::kMaxDirectChoices,
                                     " choices, ", protocol::kMaxDirectSegments, " experts and ",
                                     kMaxWindowBytes, " bytes"));
}

Launcher::Launcher(const Membership& membership, const GroupOptions& options,
                   protocol::Window* window, protocol::Status& status)
    : topology_(membership.topology),
      staging_(options.window_bytes, topology_),
      load_(membership.load),
      overrides_(options.overrides) {
  common_.rank = topology_.place();
  common_.num_ranks = topology_.domain_size;
  common_.first_rank = topology_.first_in_domain();
  common_.num_teams = membership.sms;
  common_.window = window;
  common_.areas = {options.window_bytes, topology_.domain_size};
  common_.status = &status;
  common_.mask = options.mask;
  common_.rows_per_expert = options.rows_per_expert;
  if (options.waited_ns != nullptr) common_.waited_ns = options.waited_ns + common_.first_rank;
  common_.timeout_ns =
      std::chrono::duration_cast<std::chrono::nanoseconds>(options.timeout).count();
  common_.bulk_copies = options.bulk_copies;
}

protocol::PlanShape Launcher::shape_of(const Routing& routing, const PlanOptions& options) const {
  protocol::PlanShape shape{
      routing, options, topology_.rank, topology_.num_ranks, 0, topology_.crosses()};
  const protocol::PlanView view = protocol::lay_out_plan(shape, nullptr).view;
  const protocol::Areas& areas = common_.areas;
  if (!shape.crosses && choices_fit(areas, view.num_tokens, view.stride, view.num_segments)) {
    shape.direct_choices = areas.max_choices();
  }
  require(protocol::ring_holds_lists(areas.ring_bytes(), view.stride),
          "the window is too small for up to ", view.stride, " choices per token");
  require_direct(common_, shape.direct_choices > 0);
  require(common_.mask == nullptr || options.on_overflow == Overflow::kRaise,
          "a group that masks cannot drop rows, since its ranks may see different loads");
  return shape;
}

void Launcher::add_rejection(Launches& launches) const {
  Call& call = launches.emplace_back(Launch{common_, {}}).call;
  call.operation = Operation::kReject;
  call.num_teams = 1;
}

Launch& Launcher::add(Launches& launches, Operation operation, const Plan& plan,
                      const Exchange& exchange) const {
  const protocol::PlanShape shape = PlanAccess::shape(plan);
  const Routing& routing = shape.routing;
  const PlanOptions& options = shape.options;
  Launch& launch = launches.emplace_back();
  Call& call = launch.call = common_;
  call.operation = operation;
  call.plan = PlanAccess::view(plan);
  call.routing_kind = routing.kind;
  call.routing = routing.data;
  call.num_experts = static_cast<std::int32_t>(routing.num_experts);
  if (options.layout == Layout::kByToken) call.rows_per_expert = nullptr;
  call.global_scale = exchange.quantise.global_scale;
  call.forward_number = exchange.lineage.forward;

  protocol::Header& header = call.header;
  header.num_tokens = call.plan.num_tokens;
  // By token, even a rank without tokens receives rows as wide as top-k.
  const bool has_top_k = call.plan.num_tokens > 0 || options.layout == Layout::kByToken;
  header.top_k = has_top_k ? call.plan.stride : 0;
  header.capacity = static_cast<std::int32_t>(options.capacity.value_or(kMaxRows));
  header.drops = options.capacity && options.on_overflow == Overflow::kDrop;
  header.wants_values = exchange.values.to != nullptr;
  header.lacks_values = exchange.values.from == nullptr && (exchange.folds() || header.top_k > 0);
  header.shared[protocol::kOperationField] = static_cast<std::uint64_t>(operation);
  header.shared[protocol::kExpertsField] = routing.num_experts;
  header.shared[protocol::kPadMultipleField] = options.pad_multiple;
  header.shared[protocol::kLayoutField] = static_cast<std::uint64_t>(options.layout);
  header.shared[protocol::kPlacementField] = options.placement.fingerprint;
  header.shared[protocol::kInvariantField] = exchange.invariant ? 1 : 0;
  header.shared[protocol::kQuantisationField] =
      static_cast<std::uint64_t>(exchange.quantise.format);
  header.shared[protocol::kLineageField] = exchange.lineage.array.value_or(-1) + 1;
  describe_formats(header, exchange.payloads, operation == Operation::kPlan);
  return launch;
}

void Launcher::add_planning(Launches& launches, const Plan& plan, const Exchange& next) const {
  constexpr int kChoicesPerTeam = 2048;
  Call& call = add(launches, Operation::kPlan, plan, next).call;
  call.plans = true;
  // A peer that waits for its row count brings its values only in the next call.
  call.header.wants_values = call.header.lacks_values = false;
  call.reports_rows = !PlanAccess::shape(plan).options.capacity;
  if (call.plan.direct_choices == 0) {
    call.num_teams = call.plan.num_tiles;
    call.team_size = kPlanningWarps;
    return;
  }
  take_direct_path(call, Path::kDirect);
  const int kept = call.num_ranks * call.plan.num_tokens * call.plan.stride;
  call.num_teams = std::clamp(kept / kChoicesPerTeam, 1, call.num_teams);
}

void Launcher::describe_rows(Call& call, const Plan& plan, const Exchange& exchange) const {
  Tuning tuning = tuning_for(load_, exchange.operation, exchange.quantises());
  if (overrides_ != nullptr && overrides_->retune) overrides_->retune(exchange.operation, tuning);
  call.team_size = tuning.warps;
  call.cutting = tuning.cutting;

  const RowFormat format = exchange.payloads.front().format;
  call.dtype = format.dtype;
  call.num_rows = static_cast<std::int32_t>(plan.num_rows());
  call.column_rows =
      call.plan.layout == Layout::kStrided
          ? call.header.capacity
          : static_cast<std::int32_t>(protocol::round_up<std::int64_t>(plan.num_rows(), 4));
  call.quantisation = exchange.quantise.format;
  call.num_elements = static_cast<std::int32_t>(format.row_bytes / 2);
  call.invariant = exchange.invariant;
  call.zeroes_unused = exchange.zero_unused && PlanAccess::shape(plan).options.capacity;
  call.number_out = exchange.lineage.number;
  call.choice_values = exchange.folds() ? exchange.weights : exchange.values.from;
  call.row_values = exchange.folds() ? exchange.values.from : nullptr;
  (exchange.operation == Operation::kFanOut ? call.delivered_values : call.returned_values) =
      exchange.values.to;
}

void Launcher::choose_path(Call& call, const Exchange& exchange) {
  const protocol::Areas& areas = call.areas;
  const bool masks = call.mask != nullptr;
  const bool must_send = masks || exchange.defer;
  const std::int64_t token_bytes = std::int64_t{call.plan.num_tokens} * call.ring_pitch;
  if (exchange.folds()) {
    call.direct_limit = areas.partials_bytes(masks);
    if (!must_send) call.direct_limit = std::min(call.direct_limit, kDirectPartialBytes);
    if (token_bytes * call.plan.stride > call.direct_limit) return;
    const bool servers_weight = exchange.weights != nullptr && !exchange.invariant;
    return take_direct_path(call, servers_weight ? Path::kDirectWeighted : Path::kDirect);
  }
  // Servers pull, which moves fewer bytes, unless the tokens must be on their way without them.
  const bool fits_outbox = token_bytes <= areas.outbox_bytes();
  call.header.pushed =
      must_send && token_bytes <= areas.share_bytes() && (fits_outbox || !exchange.quantises());
  if (call.header.pushed ||
      (!masks && fits_outbox && (must_send || token_bytes <= kDirectTokenBytes))) {
    take_direct_path(call, Path::kDirect);
  }
}

std::int64_t Launcher::widest_row(int rows_per_token) const {
  // Across domains each row of an invariant sum is a token of its own.
  const int slot_rows = std::max(common_.num_ranks, topology_.crosses() ? 1 : rows_per_token);
  const std::int64_t widest = protocol::widest_ring_row(common_.areas.ring_bytes(), slot_rows);
  require(widest > 0, "the window is too small for ", slot_rows, " rows per token");
  return topology_.crosses() ? std::min(widest, staging_.widest_row(rows_per_token)) : widest;
}

void Launcher::add_exchange(Launches& launches, const Plan& plan, const Exchange& exchange) const {
  const std::size_t first = launches.size();
  const protocol::PlanView view = PlanAccess::view(plan);
  const std::int64_t widest = widest_row(exchange.invariant ? std::max(view.stride, 1) : 1);
  const std::int64_t input_rows = exchange.folds() ? plan.num_rows() : plan.num_tokens();

  for (ColumnCutter cutter(exchange, widest); !cutter.is_done();) {
    Launch& launch = add(launches, exchange.operation, plan, exchange);
    Call& call = launch.call;
    describe_rows(call, plan, exchange);
    const auto at_column = [&](const void* array) {
      return static_cast<const std::byte*>(array) + cutter.taken();
    };
    if (exchange.forward_rows != nullptr) call.forward_rows = at_column(exchange.forward_rows);
    call.adds_returned = exchange.operation == Operation::kScale && cutter.taken() > 0;
    for (const void* addend : exchange.addends) {
      if (addend != nullptr) call.addends.at(call.num_addends++) = at_column(addend);
    }
    cutter.take(call);
    call.header.shared[protocol::kRingPitchField] = call.ring_pitch;

    const protocol::Columns& input = call.payloads[0];
    call.lends =
        input_rows > 0 && input.num_bytes > 0 && input.from_pitch == input.to_pitch &&
        !exchange.quantises() &&
        registry_.translate(input.from, (input_rows - 1) * input.from_pitch + input.num_bytes,
                            launch.lent_as);
  }

  const bool is_whole = launches.size() == first + 1;
  const auto scatters = [](const Payload& payload) {
    return payload.to_layout != WordLayout::kRows;
  };
  require(is_whole || !(exchange.quantises() || std::ranges::any_of(exchange.payloads, scatters)),
          "rows to quantise or to scatter may have ", widest, " bytes in this window");
  Call& call = launches.back().call;
  if (is_whole && view.direct_choices > 0 && exchange.operation != Operation::kScale) {
    choose_path(call, exchange);
  }
  require(call.mask == nullptr || exchange.operation != Operation::kScale,
          "a group that masks has no backward pass for a weighted combine");
  require_direct(call, call.tries_direct);
  if (first == 1 && call.tries_direct)
    launches.front() = fuse(launches.front().call, launches.back());
}

}  // namespace fanfold
