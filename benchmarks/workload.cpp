#include "workload.hpp"

#include <algorithm>
#include <cstring>
#include <future>
#include <numeric>
#include <random>
#include <set>

#include "backend/cpu/floats.hpp"
#include "backend/cuda/runtime.hpp"
#include "common/portable.hpp"

namespace fanfold::benchmarks {
namespace {

using gpu::check;

constexpr int kPadMultiple = 32;
/// Tokens repeat after this many, which keeps the host's copy small.
constexpr int kDistinctTokens = 61;
constexpr int kMostQueuedRanks = 32;

template <class T>
std::shared_ptr<void> upload(const std::vector<T>& values) {
  auto memory = gpu::allocate_device_memory(values.size() * sizeof(T));
  check(cudaMemcpy(memory.get(), values.data(), values.size() * sizeof(T), cudaMemcpyDefault),
        "copy");
  return memory;
}

template <class Handle, class Create>
std::shared_ptr<Handle> make_handle(Create create, cudaError_t (*destroy)(Handle*)) {
  Handle* handle = nullptr;
  check(create(&handle), "make a handle");
  return {handle, destroy};
}

std::shared_ptr<CUevent_st> make_event() {
  return make_handle([](cudaEvent_t* event) { return cudaEventCreate(event); }, cudaEventDestroy);
}

std::shared_ptr<CUgraphExec_st> capture(Stream stream, const std::function<void()>& action) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "begin a capture");
  action();
  const auto graph = make_handle(
      [&](cudaGraph_t* made) { return cudaStreamEndCapture(stream, made); }, cudaGraphDestroy);
  auto ready =
      make_handle([&](cudaGraphExec_t* made) { return cudaGraphInstantiate(made, graph.get()); },
                  cudaGraphExecDestroy);
  check(cudaGraphUpload(ready.get(), stream), "upload a graph");
  return ready;
}

void check_status(fanfold_status status) {
  if (status != FANFOLD_OK) throw Error(fanfold_last_error());
}

Routing routing_of(const Workload& workload, int rank) {
  const Shape& shape = workload.shape();
  return {RoutingKind::kInt64Ids, workload.arrays(rank).ids.get(), shape.tokens, shape.top_k,
          shape.experts};
}

}  // namespace

Workload::Workload(const Shape& shape) : shape_(shape), arrays_(shape.ranks) {
  std::mt19937 random(shape.experts);
  std::vector<std::int64_t> order(shape.experts);
  std::vector<std::int64_t> loads(shape.experts);
  std::iota(order.begin(), order.end(), 0);
  std::vector<float> waits(shape.experts);
  for (Arrays& arrays : arrays_) {
    std::vector<std::int64_t>& ids = arrays.host_ids;
    // The experts whose random waits are shortest are distinct, and likely as their shares are.
    for (int token = 0; token < shape.tokens; ++token) {
      for (int expert = 0; expert < shape.experts; ++expert) {
        const float share = shape.shares.empty() ? 1 : shape.shares.at(expert);
        waits[expert] = std::exponential_distribution<float>()(random) / share;
      }
      std::ranges::partial_sort(order, order.begin() + shape.top_k, {},
                                [&](auto e) { return waits[e]; });
      for (int k = 0; k < shape.top_k; ++k) ++loads[ids.emplace_back(order[k])];
    }
    arrays.ids = upload(ids);
    arrays.weights = upload(std::vector<float>(ids.size(), 0.3F));
    arrays.weight_gradients = upload(std::vector<float>(ids.size()));
  }
  for (int expert = 0; expert < shape.experts; ++expert) {
    arrays_[expert / (shape.experts / shape.ranks)].num_rows +=
        protocol::round_up<std::int64_t>(loads[expert], kPadMultiple);
  }

  const std::int64_t row_bytes = format().row_bytes;
  for (int rank = 0; Arrays& arrays : arrays_) {
    std::vector<std::byte> tokens;
    for (int i = 0; i < kDistinctTokens; ++i)
      std::ranges::copy(token(rank, i, 1), back_inserter(tokens));
    const auto pattern = upload(tokens);
    arrays.x = gpu::allocate_device_memory(shape.tokens * row_bytes);
    for (int i = 0; i < shape.tokens; i += kDistinctTokens) {
      check(cudaMemcpy(static_cast<std::byte*>(arrays.x.get()) + i * row_bytes, pattern.get(),
                       std::min(kDistinctTokens, shape.tokens - i) * row_bytes, cudaMemcpyDefault),
            "copy");
    }
    arrays.y = gpu::allocate_device_memory(shape.tokens * row_bytes);
    arrays.rows = gpu::allocate_device_memory(arrays.num_rows * row_bytes);
    if (shape.tokens * row_bytes * shape.top_k * shape.ranks < std::int64_t{24} << 30) {
      arrays.row_gradients = gpu::allocate_device_memory(arrays.num_rows * row_bytes);
    }
    arrays.stream = gpu::make_stream();
    ++rank;
  }
}

RowFormat Workload::format() const {
  return {shape_.dtype, std::int64_t{shape_.hidden} * dtype_bytes(shape_.dtype)};
}

std::vector<std::byte> Workload::token(int rank, int index, int factor) const {
  std::minstd_rand random(rank * kDistinctTokens + index % kDistinctTokens + 1);
  std::vector<std::byte> bytes(format().row_bytes);
  const auto write = [&]<class T>(T /*format*/) {
    for (int i = 0; i < shape_.hidden; ++i) {
      // Small integers, so that every sum is exact.
      const auto bits =
          T::narrow(static_cast<float>((static_cast<int>(random() % 15) - 7) * factor));
      std::memcpy(&bytes[i * sizeof(bits)], &bits, sizeof(bits));
    }
  };
  if (shape_.dtype == DType::kBFloat16) write(cpu::BFloat16{});
  if (shape_.dtype == DType::kFloat16) write(cpu::Float16{});
  if (shape_.dtype == DType::kFloat32) write(cpu::Float32{});
  return bytes;
}

Session::Session(const Workload& workload, const GroupOptions& options, Layout layout,
                 bool registered)
    : workload_(workload), layout_(layout), plans_(workload.shape().ranks) {
  for (Group& group : Group::local(workload.shape().ranks, options))
    groups_.push_back({std::move(group)});
  for (Group& group : groups_) {
    const Workload::Arrays& arrays = workload.arrays(group.rank());
    storages_.push_back(gpu::allocate_device_memory(
        group.plan_bytes(routing_of(workload, group.rank()), options_of(group.rank()))));
    const std::int64_t row_bytes = workload.format().row_bytes;
    check(cudaMemset(arrays.y.get(), 0xFF, workload.shape().tokens * row_bytes), "clear");
    if (!registered) continue;
    group.register_memory(std::vector(groups_.size(), arrays.x.get()),
                          workload.shape().tokens * row_bytes);
    group.register_memory(std::vector(groups_.size(), arrays.rows.get()),
                          arrays.num_rows * row_bytes);
  }
  check(cudaDeviceSynchronize(), "set up");
}

PlanOptions Session::options_of(int rank) const {
  const bool by_token = layout_ == Layout::kByToken;
  return {by_token ? 1 : kPadMultiple, workload_.arrays(rank).num_rows, Overflow::kRaise, layout_};
}

void Session::make(const std::string& call, int rank) {
  const Workload::Arrays& arrays = workload_.arrays(rank);
  fanfold_group& group = groups_[rank];
  Stream stream = arrays.stream.get();
  const RowFormat format = workload_.format();
  auto* weights = static_cast<float*>(arrays.weights.get());
  const std::array tokens{Payload{format, arrays.x.get(), arrays.rows.get()}};
  const Routing routing = routing_of(workload_, rank);
  const PlanOptions options = options_of(rank);
  if (call == "plan") {
    plans_[rank] = {group.plan(routing, options, storages_[rank].get(), stream)};
    return;
  }
  if (call == "fused" || call == "round-trip") {
    plans_[rank] = {group.dispatch(routing, options, storages_[rank].get(), {tokens}, stream)};
    if (call == "fused") return;
  }
  const fanfold_plan& plan = plans_[rank].value();
  const int hidden = workload_.shape().hidden;
  const auto c_dtype = static_cast<fanfold_dtype>(format.dtype);
  if (call == "dispatch") {
    group.dispatch(plan, {tokens}, stream);
  } else if (call == "c-dispatch") {
    check_status(fanfold_dispatch(&group, &plan, c_dtype, hidden, arrays.x.get(), arrays.rows.get(),
                                  stream));
  } else if (call == "c-combine" || call == "c-weighted") {
    check_status(fanfold_combine(&group, &plan, c_dtype, hidden, arrays.rows.get(),
                                 call == "c-weighted" ? weights : nullptr, arrays.y.get(), stream));
  } else if (call == "with-scales") {
    const RowFormat scales{DType::kFloat32, protocol::ceil_div(hidden, 128) * std::int64_t{4}};
    const std::array payloads{
        Payload{{DType::kFloat8E4M3, hidden}, arrays.x.get(), arrays.rows.get()},
        Payload{scales, arrays.y.get(), arrays.row_gradients.get()}};
    group.dispatch(plan, {payloads}, stream);
  } else if (call == "quantised" || call == "quantised-columns") {
    const WordLayout layout = call == "quantised" ? WordLayout::kRows : WordLayout::kColumns;
    group.dispatch(
        plan, {tokens, {}, {Quantisation::kBlockFp8, arrays.row_gradients.get(), layout}}, stream);
  } else if (call == "combine" || call == "weighted" || call == "round-trip") {
    group.combine(
        plan, {{format, arrays.rows.get(), arrays.y.get()}, call == "weighted" ? weights : nullptr},
        stream);
  } else if (call == "backward") {
    group.combine_backward(plan, {format, arrays.x.get(), arrays.row_gradients.get()},
                           arrays.rows.get(),
                           {weights, static_cast<float*>(arrays.weight_gradients.get())}, stream);
  } else {
    throw std::invalid_argument("there is no call named " + call);
  }
}

void Session::on_all_ranks(const std::function<void(int)>& action) {
  const auto policy =
      groups_.size() > kMostQueuedRanks ? std::launch::async : std::launch::deferred;
  std::vector<std::future<void>> ranks;
  ranks.reserve(groups_.size());
  for (const Group& group : groups_) ranks.push_back(std::async(policy, action, group.rank()));
  for (auto& rank : ranks) rank.get();
}

void Session::finish() {
  for (Group& group : groups_) group.check(workload_.arrays(group.rank()).stream.get());
}

int Session::rows_of(int rank, int token) const {
  const Shape& shape = workload_.shape();
  if (layout_ != Layout::kByToken) return shape.top_k;
  std::set<std::int64_t> servers;
  for (int k = 0; k < shape.top_k; ++k) {
    servers.insert(workload_.arrays(rank).host_ids[token * shape.top_k + k] /
                   (shape.experts / shape.ranks));
  }
  return static_cast<int>(servers.size());
}

void Session::verify() {
  for (const char* call : {"fused", "combine"}) {
    on_all_ranks([&](int rank) { make(call, rank); });
  }
  finish();
  const Shape& shape = workload_.shape();
  std::vector<std::byte> found(workload_.format().row_bytes);
  for (int rank = 0; rank < shape.ranks; ++rank) {
    for (const int index : {0, shape.tokens / 3, shape.tokens - 1}) {
      const auto* y = static_cast<const std::byte*>(workload_.arrays(rank).y.get());
      check(cudaMemcpy(found.data(), y + index * found.size(), found.size(), cudaMemcpyDefault),
            "copy");
      if (found != workload_.token(rank, index, rows_of(rank, index)))
        throw Error("a round trip is wrong");
    }
  }
}

double Session::microseconds(const std::string& call, int trials, bool in_graph) {
  const Shape& shape = workload_.shape();
  const bool is_short = call == "plan" || shape.tokens * workload_.format().row_bytes < 8 << 20;
  const int repeats = is_short ? 20 : 2;
  const auto stream_of = [&](int rank) { return workload_.arrays(rank).stream.get(); };
  const auto make_all = [&](int rank) {
    for (int i = 0; i < repeats; ++i) make(call, rank);
  };
  std::vector<std::shared_ptr<CUgraphExec_st>> graphs;
  std::vector<std::array<std::shared_ptr<CUevent_st>, 2>> events;
  for (int rank = 0; rank < shape.ranks; ++rank) {
    if (in_graph && shape.ranks <= kMostQueuedRanks)
      graphs.push_back(capture(stream_of(rank), [&] { make_all(rank); }));
    events.push_back({make_event(), make_event()});
  }

  std::vector<double> times;
  for (int trial = 0; trial < trials; ++trial) {
    // The first pass lines the ranks up.
    for (int pass = 0; pass < 2; ++pass) {
      on_all_ranks([&](int rank) {
        graphs.empty() ? make_all(rank)
                       : check(cudaGraphLaunch(graphs[rank].get(), stream_of(rank)), "replay");
        check(cudaEventRecord(events[rank][pass].get(), stream_of(rank)), "record");
      });
    }
    finish();
    float slowest = 0;
    for (const auto& [start, end] : events) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "read a clock");
      slowest = std::max(slowest, milliseconds);
    }
    times.push_back(slowest * 1e3 / repeats);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace fanfold::benchmarks
