#include "backend/cpu/backend.hpp"

#include <sched.h>
#include <sys/mman.h>

#include <cstring>
#include <new>
#include <thread>
#include <vector>

#include "backend/cpu/team.hpp"
#include "backend/cpu/worker.hpp"

namespace fanfold::cpu {
namespace {

/// A thread costs about as much to start as moving this much.
constexpr std::int64_t kBytesPerThread = 1 << 19;

/// Calls `take_part(team)` on as many threads as moving `rows` is worth.
template <class TakePart>
void share_among_threads(protocol::Call& call, std::int64_t rows, TakePart take_part) {
  call.num_teams = static_cast<int>(
      protocol::bounded<std::int64_t>(rows * call.ring_pitch / kBytesPerThread, 1, call.num_teams));
  std::vector<std::jthread> helpers;
  for (int team = 1; team < call.num_teams; ++team) helpers.emplace_back(take_part, team);
  take_part(0);
}

/// Outputs are mostly fresh memory, and faulting it in by small pages costs more than filling it.
void prefer_huge_pages(const protocol::Call& call) {
  constexpr std::size_t kHugePage = 2 << 20;
  const std::size_t rows =
      call.operation == protocol::Operation::kFold ? call.plan.num_tokens : call.num_rows;
  for (const protocol::Columns& columns : std::span(call.payloads).first(call.num_payloads)) {
    void* begin = columns.to;
    std::size_t size = rows * columns.to_pitch;
    if (call.plan.layout != Layout::kStrided && columns.num_bytes == columns.to_pitch &&
        std::align(kHugePage, kHugePage, begin, size) != nullptr) {
      madvise(begin, size / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
  }
}

}  // namespace

protocol::Hardware Backend::hardware() const {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  return {.num_sms = std::max(CPU_COUNT(&allowed), 1), .compute_capability = 0};
}

std::shared_ptr<void> allocate_lines(std::int64_t num_bytes) {
  static constexpr std::align_val_t kAlignment{protocol::kLineBytes};
  return {operator new(num_bytes, kAlignment),
          [](void* data) { operator delete(data, kAlignment); }};
}

void Backend::write(void* to, std::span<const std::byte> bytes) {
  std::memcpy(to, bytes.data(), bytes.size());
}

void Backend::read(std::span<std::byte> bytes, const void* from, Stream /*stream*/) {
  std::memcpy(bytes.data(), from, bytes.size());
}

void Backend::run(std::span<protocol::Launch> launches, Stream /*stream*/) {
  for (protocol::Launch& launch : launches) run_one(launch);
}

void Backend::run_one(protocol::Launch& launch) {
  protocol::Call& call = launch.call;
  call.team_size = 1;
  const auto take_part = [&launch](int team) {
    Worker worker(launch.call);
    run_team(worker, launch, team);
  };
  Worker::interrupted = interrupted_;
  if (call.plans && !call.tries_direct) return take_part(0);
  prefer_huge_pages(call);
  share_among_threads(call, std::int64_t{call.num_rows} + call.plan.num_tokens, take_part);
}

void Backend::run_task(protocol::Task& task, Stream /*stream*/) {
  protocol::Call& call = task.call;
  const protocol::StepArguments& arguments = task.arguments;
  call.team_size = 1;
  const auto take_part = [&task](int team) {
    Worker worker(task.call);
    run_team(worker, task, team);
  };
  if (!moves_rows(arguments.step)) return take_part(0);
  if (arguments.step == protocol::Step::kUnpack && arguments.piece_index == 0)
    prefer_huge_pages(call);
  share_among_threads(
      call, std::int64_t{arguments.topology.num_domains()} * arguments.piece.cut.slot_entries,
      take_part);
}

}  // namespace fanfold::cpu
