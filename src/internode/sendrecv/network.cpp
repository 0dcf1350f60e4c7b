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
      conference_(topology, links, status_),
      links_(std::move(links)),
      station_{topology, backend, protocol::Staging(window_bytes, topology),
               static_cast<std::byte*>(memory_.get()), *links_.rows} {}

bool Network::run(std::span<protocol::Launch> launches, const Manifest* manifest, Stream stream) {
  const Call& first = launches.front().call;
  const bool rejects = first.operation == Operation::kReject;
  const auto passes = launches.subspan(first.plans || rejects ? 1 : 0);
  bool is_sound = true;
  if (first.plans) is_sound = plan(first, stream);
  if (rejects) is_sound = agree(card_for(first, nullptr));
  if (!passes.empty()) is_sound = is_sound && exchange(passes, manifest, stream);
  for (const protocol::Launch& launch : launches) close(launch.call, stream);
  if (is_sound && !is_lost(status_)) return true;
  settle_failure(stream);
  return false;
}

bool Network::agree(const Card& card) {
  if (has_faulted(status_) || is_lost(status_)) return false;
  verdict_ = conference_.meet(card, ++serial_);
  if (conference_.straggler().waited_ns > straggler_.waited_ns) {
    straggler_ = conference_.straggler();
  }
  return verdict_.kind == FaultKind::kNone && !is_lost(status_);
}

bool Network::plan(const Call& call, Stream stream) {
  if (!agree(card_for(call, nullptr))) return false;
  protocol::Errand errand{};
  errand.topology = station_.topology;
  errand.serial = serial_;
  errand.censuses = protocol::Staging::censuses(station_.memory, call.plan.num_segments);
  const auto run_task = [&](Step step, int num_teams) {
    protocol::Task task{call, errand};
    task.errand.step = step;
    task.call.num_teams = num_teams;
    station_.backend.run_task(task, stream);
  };
  run_task(Step::kCount, call.plan.num_tiles);
  for (const Batch& hop : gathering(errand.topology, errand.censuses)) {
    if (hop.sends.empty()) continue;
    station_.start(hop, stream);
    station_.link.finish(stream, {});
  }
  run_task(Step::kLayOut, protocol::ceil_div(errand.topology.num_ranks, call.team_size));
  run_task(Step::kResolve, call.plan.num_tiles);
  return true;
}

bool Network::exchange(std::span<protocol::Launch> passes, const Manifest* manifest,
                       Stream stream) {
  // The first pass has the widest rows, so its cut suits them all.
  const Call& first = passes.front().call;
  if (!agree(card_for(first, manifest))) return false;
  Cut cut = cut_for(first, manifest);
  const Loads loads = loads_for(cut, manifest);
  if (is_lost(status_)) return false;
  for (const protocol::Launch& pass : passes) {
    cut.row_pitch = row_pitch_of(pass.call);
    Pipeline(station_, pass, cut, loads, ++serial_, &pass == &passes.back(), stream).run();
  }
  return true;
}

Card Network::card_for(const Call& call, const Manifest* manifest) const {
  Card card{};
  card.header = call.header;
  card.header.shared[protocol::kRejectionsField] = call.operation == Operation::kReject ? 1 : 0;
  // Only the device knows whether a rank has rows, and so values to send back.
  if (call.operation == Operation::kFold) card.header.lacks_values = false;
  card.num_rows = call.num_rows;
  card.waits_for_rows = call.reports_rows;
  // In an invariant sum the weights stay with their owner.
  card.has_values = call.choice_values != nullptr && !call.invariant;
  if (manifest == nullptr) return card;
  card.header.shared[protocol::kPlanField] = manifest->serial();
  card.most_entries = manifest->most_entries(call.invariant);
  card.piece_tokens = manifest->tokens_that_fit(
      call.invariant, station_.staging.most_entries(outline(call, manifest->top_k())));
  return card;
}

Cut Network::cut_for(const Call& call, const Manifest* manifest) const {
  const auto most = [&](auto field) { return conference_.most(field); };
  Cut cut = outline(call, manifest != nullptr ? manifest->top_k()
                                              : most([](const Card& c) { return c.header.top_k; }));
  cut.sends_values = most([](const Card& c) { return c.has_values; });
  cut.returns_values = call.operation != Operation::kFanOut &&
                       most([](const Card& c) { return c.header.wants_values; });

  const int room = station_.staging.most_entries(cut);
  const int per_token = cut.by_choice ? cut.top_k : 1;
  const int fitting =
      manifest != nullptr ? -most([](const Card& c) { return -c.piece_tokens; }) : room / per_token;
  const int num_tokens = std::max(most([](const Card& c) { return c.header.num_tokens; }), 1);
  const int num_pieces =
      protocol::ceil_div(num_tokens, std::min(fitting, station_.staging.most_tokens(cut)));
  cut.num_tokens = protocol::ceil_div(num_tokens, num_pieces);
  cut.slot_entries = std::min(room, cut.num_tokens * per_token);
  if (manifest != nullptr) {
    cut.slot_entries =
        std::clamp(most([](const Card& c) { return c.most_entries; }), 1, cut.slot_entries);
  }
  return cut;
}

Loads Network::loads_for(const Cut& cut, const Manifest* manifest) {
  const Topology& topology = station_.topology;
  const int num_tokens = conference_.most([](const Card& c) { return c.header.num_tokens; });
  Loads loads;
  for (int place = 0; place < topology.domain_size; ++place) {
    loads.num_rows.at(place) = conference_.card(topology.first_in_domain() + place).num_rows;
  }
  for (std::int64_t first = 0; first < std::max(num_tokens, 1); first += cut.num_tokens) {
    // Without a manifest, a letter has room for all that its tokens could need.
    const auto bound = [&](int rank) {
      const protocol::Header& header = conference_.card(rank).header;
      const auto tokens = std::clamp<std::int64_t>(header.num_tokens - first, 0, cut.num_tokens);
      return static_cast<std::int32_t>(tokens * (cut.by_choice ? header.top_k : 1));
    };
    for (int domain = 0; domain < topology.num_domains(); ++domain) {
      loads.sent.push_back(manifest == nullptr ? bound(topology.rank)
                                               : manifest->entries(cut.by_choice, domain, first,
                                                                   first + cut.num_tokens));
      loads.received.push_back(bound(topology.on_rail(domain)));
    }
  }
  if (manifest != nullptr) conference_.exchange(loads);
  return loads;
}

void Network::close(const Call& call, Stream stream) {
  protocol::Task task{call, {}};
  task.call.num_teams = 1;
  task.errand.step = Step::kClose;
  task.errand.fault = verdict_;
  const Straggler straggler = std::exchange(straggler_, {});
  if (call.waited_ns != nullptr && !station_.backend.is_capturing(stream)) {
    task.errand.latest_peer = straggler.rank;
    task.errand.waited_ns = straggler.waited_ns;
  }
  station_.backend.run_task(task, stream);
}

void Network::settle_failure(Stream stream) {
  if (!station_.backend.is_capturing(stream)) {
    station_.backend.wait(stream);
  } else if (!has_faulted(status_)) {
    const protocol::Fault lost{
        FaultKind::kUnreachable, status_.lost_peer, 0, {}, station_.topology.rank};
    protocol::record_fault(status_, verdict_.kind == FaultKind::kNone ? lost : verdict_);
  }
  if (!is_lost(status_)) return;
  // Peers that saw the same must have sounded their alarms before they see this rank go too.
  std::this_thread::sleep_for(kGrace / 2);
  links_.control->abort();
  links_.rows->abort();
}

std::shared_ptr<const Manifest> Network::read_manifest(const protocol::PlanView& plan,
                                                       Stream stream) const {
  if (conference_.most([](const Card& card) { return !card.waits_for_rows; })) return nullptr;
  protocol::PlanSummary summary{};
  station_.backend.read(std::as_writable_bytes(std::span(&summary, 1)), plan.summary, stream);
  const int per_token = std::min(plan.stride, summary.top_k);
  std::vector<protocol::Route> routes(std::size_t{1} * plan.num_tokens * per_token);
  if (!routes.empty()) {
    station_.backend.read(std::as_writable_bytes(std::span(routes)), plan.routes, stream);
  }
  return std::make_shared<Manifest>(station_.topology, summary, routes, per_token);
}

}  // namespace fanfold::net
