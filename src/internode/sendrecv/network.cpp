#include "internode/sendrecv/network.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "protocol/core/faults.hpp"

namespace fanfold::net {
namespace {

using protocol::Call;
using protocol::Cut;
using protocol::FaultKind;
using protocol::Operation;
using protocol::Step;

/// As in the ring, without the padding to whole lines.
int row_pitch_of(const Call& call) {
  const protocol::Columns& last = call.payloads.at(call.num_payloads - 1);
  return last.ring_offset + protocol::round_up(last.num_bytes, 16);
}

/// What one rank knows of the cut by itself.
Cut outline(const Call& call, int top_k) {
  Cut cut{};
  cut.top_k = std::max(top_k, 1);
  cut.row_pitch = row_pitch_of(call);
  cut.by_choice = call.invariant;
  return cut;
}

}  // namespace

Network::Network(const Topology& topology, protocol::Backend& backend, Links links,
                 std::int64_t window_bytes)
    : status_(backend.status()),
      memory_(backend.allocate(protocol::Staging(window_bytes, topology).num_bytes())),
      handshake_(topology, links, status_),
      links_(std::move(links)),
      state_{topology, backend, protocol::Staging(window_bytes, topology),
             static_cast<std::byte*>(memory_.get()), *links_.rows} {}

bool Network::run(std::span<protocol::Launch> launches, const SendCounts* send_counts,
                  Stream stream) {
  const Call& first = launches.front().call;
  const bool rejects = first.operation == Operation::kReject;
  const auto passes = launches.subspan(first.plans || rejects ? 1 : 0);
  bool is_sound = true;
  if (first.plans) is_sound = plan(first, stream);
  if (rejects) is_sound = agree(describe(first, nullptr));
  if (!passes.empty()) is_sound = is_sound && exchange(passes, send_counts, stream);
  for (const protocol::Launch& launch : launches) close(launch.call, stream);
  if (is_sound && !is_lost(status_)) return true;
  settle_failure(stream);
  return false;
}

bool Network::agree(const CallDescriptor& descriptor) {
  if (has_faulted(status_) || is_lost(status_)) return false;
  first_error_ = handshake_.meet(descriptor, ++serial_);
  if (handshake_.straggler().waited_ns > straggler_.waited_ns) {
    straggler_ = handshake_.straggler();
  }
  return first_error_.kind == FaultKind::kNone && !is_lost(status_);
}

bool Network::plan(const Call& call, Stream stream) {
  if (!agree(describe(call, nullptr))) return false;
  protocol::StepArguments arguments{};
  arguments.topology = state_.topology;
  arguments.serial = serial_;
  arguments.gathered_counts =
      protocol::Staging::gathered_counts(state_.memory, call.plan.num_segments);
  const auto run_task = [&](Step step, int num_teams) {
    protocol::Task task{call, arguments};
    task.arguments.step = step;
    task.call.num_teams = num_teams;
    state_.backend.run_task(task, stream);
  };
  run_task(Step::kCount, call.plan.num_tiles);
  for (const Batch& hop : gathering(arguments.topology, arguments.gathered_counts)) {
    if (hop.sends.empty()) continue;
    state_.start(hop, stream);
    state_.link.finish(stream, {});
  }
  run_task(Step::kLayOut, protocol::ceil_div(arguments.topology.num_ranks, call.team_size));
  run_task(Step::kResolve, call.plan.num_tiles);
  return true;
}

bool Network::exchange(std::span<protocol::Launch> passes, const SendCounts* send_counts,
                       Stream stream) {
  // The first pass has the widest rows, so its cut suits them all.
  const Call& first = passes.front().call;
  if (!agree(describe(first, send_counts))) return false;
  Cut cut = cut_for(first, send_counts);
  const Loads loads = loads_for(cut, send_counts);
  if (is_lost(status_)) return false;
  for (const protocol::Launch& pass : passes) {
    cut.row_pitch = row_pitch_of(pass.call);
    Pipeline(state_, pass, cut, loads, ++serial_, &pass == &passes.back(), stream).run();
  }
  return true;
}

CallDescriptor Network::describe(const Call& call, const SendCounts* send_counts) const {
  CallDescriptor descriptor{};
  descriptor.header = call.header;
  descriptor.header.shared[protocol::kRejectionsField] =
      call.operation == Operation::kReject ? 1 : 0;
  // Only the device knows whether a rank has rows, and so values to send back.
  if (call.operation == Operation::kFold) descriptor.header.lacks_values = false;
  descriptor.num_rows = call.num_rows;
  descriptor.waits_for_rows = call.reports_rows;
  // In an invariant sum the weights stay with their owner.
  descriptor.has_values = call.choice_values != nullptr && !call.invariant;
  if (send_counts == nullptr) return descriptor;
  descriptor.header.shared[protocol::kPlanField] = send_counts->serial();
  descriptor.most_entries = send_counts->most_entries(call.invariant);
  descriptor.piece_tokens = send_counts->tokens_that_fit(
      call.invariant, state_.staging.most_entries(outline(call, send_counts->top_k())));
  return descriptor;
}

Cut Network::cut_for(const Call& call, const SendCounts* send_counts) const {
  const auto most = [&](auto field) { return handshake_.most(field); };
  Cut cut = outline(call, send_counts != nullptr
                              ? send_counts->top_k()
                              : most([](const CallDescriptor& c) { return c.header.top_k; }));
  cut.sends_values = most([](const CallDescriptor& c) { return c.has_values; });
  cut.returns_values = call.operation != Operation::kFanOut &&
                       most([](const CallDescriptor& c) { return c.header.wants_values; });

  const int room = state_.staging.most_entries(cut);
  const int per_token = cut.by_choice ? cut.top_k : 1;
  const int fitting = send_counts != nullptr
                          ? -most([](const CallDescriptor& c) { return -c.piece_tokens; })
                          : room / per_token;
  const int num_tokens =
      std::max(most([](const CallDescriptor& c) { return c.header.num_tokens; }), 1);
  const int num_pieces =
      protocol::ceil_div(num_tokens, std::min(fitting, state_.staging.most_tokens(cut)));
  cut.num_tokens = protocol::ceil_div(num_tokens, num_pieces);
  cut.slot_entries = std::min(room, cut.num_tokens * per_token);
  if (send_counts != nullptr) {
    cut.slot_entries = std::clamp(most([](const CallDescriptor& c) { return c.most_entries; }), 1,
                                  cut.slot_entries);
  }
  return cut;
}

Loads Network::loads_for(const Cut& cut, const SendCounts* send_counts) {
  const Topology& topology = state_.topology;
  const int num_tokens =
      handshake_.most([](const CallDescriptor& c) { return c.header.num_tokens; });
  Loads loads;
  for (int place = 0; place < topology.domain_size; ++place) {
    loads.num_rows.at(place) = handshake_.descriptor(topology.first_in_domain() + place).num_rows;
  }
  for (std::int64_t first = 0; first < std::max(num_tokens, 1); first += cut.num_tokens) {
    // Without send counts, the metadata has room for all that its tokens could need.
    const auto bound = [&](int rank) {
      const protocol::Header& header = handshake_.descriptor(rank).header;
      const auto tokens = std::clamp<std::int64_t>(header.num_tokens - first, 0, cut.num_tokens);
      return static_cast<std::int32_t>(tokens * (cut.by_choice ? header.top_k : 1));
    };
    for (int domain = 0; domain < topology.num_domains(); ++domain) {
      loads.sent.push_back(
          send_counts == nullptr
              ? bound(topology.rank)
              : send_counts->entries(cut.by_choice, domain, first, first + cut.num_tokens));
      loads.received.push_back(bound(topology.on_rail(domain)));
    }
  }
  if (send_counts != nullptr) handshake_.exchange(loads);
  return loads;
}

void Network::close(const Call& call, Stream stream) {
  protocol::Task task{call, {}};
  task.call.num_teams = 1;
  task.arguments.step = Step::kClose;
  task.arguments.fault = first_error_;
  const Straggler straggler = std::exchange(straggler_, {});
  if (call.waited_ns != nullptr && !state_.backend.is_capturing(stream)) {
    task.arguments.latest_peer = straggler.rank;
    task.arguments.waited_ns = straggler.waited_ns;
  }
  state_.backend.run_task(task, stream);
}

void Network::settle_failure(Stream stream) {
  if (!state_.backend.is_capturing(stream)) {
    state_.backend.wait(stream);
  } else if (!has_faulted(status_)) {
    const protocol::Fault lost{
        FaultKind::kUnreachable, status_.lost_peer, 0, {}, state_.topology.rank};
    protocol::record_fault(status_, first_error_.kind == FaultKind::kNone ? lost : first_error_);
  }
  if (!is_lost(status_)) return;
  // Peers that saw the same must have sounded their alarms before they see this rank go too.
  std::this_thread::sleep_for(kGrace / 2);
  links_.control->abort();
  links_.rows->abort();
}

std::shared_ptr<const SendCounts> Network::read_send_counts(const protocol::PlanView& plan,
                                                            Stream stream) const {
  if (handshake_.most([](const CallDescriptor& descriptor) { return !descriptor.waits_for_rows; }))
    return nullptr;
  protocol::PlanSummary summary{};
  state_.backend.read(std::as_writable_bytes(std::span(&summary, 1)), plan.summary, stream);
  const int per_token = std::min(plan.stride, summary.top_k);
  std::vector<protocol::Route> routes(std::size_t{1} * plan.num_tokens * per_token);
  if (!routes.empty()) {
    state_.backend.read(std::as_writable_bytes(std::span(routes)), plan.routes, stream);
  }
  return std::make_shared<SendCounts>(state_.topology, summary, routes, per_token);
}

}  // namespace fanfold::net
