#include "internode/sendrecv/pipeline.hpp"

#include <algorithm>

namespace fanfold::net {

using protocol::Operation;
using protocol::Piece;
using protocol::Step;

void NetworkState::start(const Batch& batch, Stream stream) {
  bytes_sent += batch.crossing_bytes(topology);
  link.start(batch, stream);
}

Pipeline::Pipeline(NetworkState& state, const protocol::Launch& launch, const protocol::Cut& cut,
                   const Loads& loads, std::uint64_t serial, bool commits, Stream stream)
    : state_(state),
      launch_(launch),
      cut_(cut),
      loads_(loads),
      serial_(serial),
      stream_(stream),
      commits_(commits),
      folds_(launch.call.operation == Operation::kFold),
      replies_(launch.call.operation != Operation::kFanOut) {}

void Pipeline::run() {
  const int count = num_pieces();
  // Batches finish in the order of their starts: metadata n, replies n - 1, metadata n + 1.
  send(0);
  for (int index = 0; index < count; ++index) {
    if (index + 1 < count) send(index + 1);
    serve(index);
    if (replies_ && index > 0) collect(index - 1);
  }
  if (replies_) collect(count - 1);
}

void Pipeline::send(int index) {
  run_task(Step::kAddress, index);
  if (!folds_) run_task(Step::kPack, index);
  state_.start(messages(index, true), stream_);
}

void Pipeline::serve(int index) {
  state_.link.finish(stream_, {});
  run_task(Step::kAdmit, index);
  run_in_domain(index);
  if (!replies_) return;
  run_task(Step::kReply, index);
  state_.start(messages(index, false), stream_);
}

void Pipeline::collect(int index) {
  state_.link.finish(stream_, {});
  run_task(Step::kCollect, index);
  if (folds_) run_task(Step::kUnpack, index);
}

int Pipeline::num_pieces() const {
  return static_cast<int>(std::ssize(loads_.sent) / state_.topology.num_domains());
}

Piece Pipeline::piece(int index) const { return state_.staging.piece(state_.memory, cut_, index); }

void Pipeline::run_task(Step step, int index) {
  protocol::Task task{launch_.call, {}};
  protocol::StepArguments& arguments = task.arguments;
  arguments.step = step;
  arguments.topology = state_.topology;
  arguments.serial = serial_;
  arguments.piece = piece(index);
  arguments.piece_index = index;
  arguments.num_rows = loads_.num_rows;
  const int num_tokens = task.call.plan.num_tokens;
  arguments.first_token =
      static_cast<int>(std::min<std::int64_t>(std::int64_t{index} * cut_.num_tokens, num_tokens));
  arguments.num_tokens = std::min(cut_.num_tokens, num_tokens - arguments.first_token);
  if (step == Step::kCollect) task.call.num_teams = 1;
  state_.backend.run_task(task, stream_);
}

void Pipeline::run_in_domain(int index) {
  const Piece staged = piece(index);
  protocol::Launch launch = launch_;
  protocol::Call& call = launch.call;
  // A rank of the domain may be waiting out the network, and then has more to say than a timeout.
  call.timeout_ns += std::chrono::nanoseconds(kGrace).count();

  protocol::PlanView& plan = call.plan;
  plan.summary = staged.summary;
  plan.routes = staged.routes;
  plan.from_map = false;
  plan.num_tokens = call.header.num_tokens = state_.topology.num_domains() * cut_.slot_entries;
  plan.stride = plan.num_columns = cut_.entry_choices();
  // The first piece does all the zeroing.
  if (index > 0) {
    plan.pad_multiple = 1;
    call.zeroes_unused = false;
  }

  call.choice_values = cut_.sends_values ? staged.values : nullptr;
  call.returned_values = cut_.returns_values ? staged.returned : nullptr;
  if (folds_) call.header.wants_values = cut_.returns_values;
  // The owner has seen to these, or will.
  call.quantisation = Quantisation::kNone;
  call.num_addends = 0;
  call.invariant = call.adds_returned = false;

  for (protocol::Columns& columns : std::span(call.payloads).first(call.num_payloads)) {
    if (folds_) {
      columns.to = staged.rows;
      columns.to_pitch = cut_.row_pitch;
    } else {
      columns.from = staged.rows + columns.ring_offset;
      columns.from_pitch = cut_.row_pitch;
    }
  }
  call.lends = call.lends && folds_ && call.payloads[0].from_pitch == cut_.row_pitch;
  state_.backend.run({&launch, 1}, stream_);
}

Batch Pipeline::messages(int index, bool is_outbound) const {
  const Topology& topology = state_.topology;
  const Piece staged = piece(index);
  const auto add = [&](std::vector<Message>& list, int domain, int slot, std::int64_t entries) {
    const int peer = topology.on_rail(domain);
    list.push_back(is_outbound ? Message{peer, &staged.metadata(slot), cut_.metadata_bytes(entries)}
                               : Message{peer, &staged.reply(slot), cut_.reply_bytes(entries)});
    if (is_outbound != folds_ && entries * cut_.row_pitch > 0) {
      list.push_back({peer, staged.row(slot, 0), entries * cut_.row_pitch});
    }
  };
  Batch batch;
  // A fold's metadata matters only to its sender, which knows if its link was lost.
  batch.commits = commits_ && index == num_pieces() - 1 && !(is_outbound && folds_);
  for (int domain = 0; domain < topology.num_domains(); ++domain) {
    if (domain == topology.domain()) continue;
    const std::int64_t load = std::int64_t{index} * topology.num_domains() + domain;
    add(is_outbound ? batch.sends : batch.receives, domain, Piece::slot_to(topology, domain),
        loads_.sent[load]);
    add(is_outbound ? batch.receives : batch.sends, domain, domain, loads_.received[load]);
  }
  return batch;
}

}  // namespace fanfold::net
