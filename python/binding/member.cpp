#include "member.hpp"

#include <chrono>
#include <set>
#include <utility>

#include "call.hpp"
#include "release.hpp"

namespace fanfold {
namespace {

/// How long a call of another thread gets to finish before closing cancels it.
constexpr std::chrono::seconds kClosingPatience{1};

/// Guarded by the GIL.
std::set<Member*>& all_members() {
  static auto& members = *new std::set<Member*>;
  return members;
}

std::int64_t next_number() {
  static std::int64_t made = 0;
  return ++made;
}

}  // namespace

Resources::Resources(Group made, nb::object used)
    : owned(std::move(used)), group(std::make_unique<Group>(std::move(made))) {}

Resources::~Resources() {
  report_uncollected();
  const nb::gil_scoped_release released;
  group.reset();
}

void Resources::report_uncollected() const {
  const nb::error_scope pending;
  try {
    const nb::gil_scoped_release released;
    group->drain();
  } catch (const Error& error) {
    PySys_FormatStderr("fanfold: rank %d ended with an error that no call had raised: %s\n",
                       group->rank(), error.what());
  }
}

Member::Member(Group group, nb::object device, nb::object owned, bool masks)
    : resources_(make_released_later<Resources>(std::move(group), std::move(owned))),
      device_(std::move(device)),
      number_(next_number()),
      rank_(resources_->group->rank()),
      num_ranks_(resources_->group->num_ranks()),
      masks_(masks) {
  const nb::object internals = torch().module.attr("_C");
  if (const nb::object index = device_.attr("index"); !index.is_none()) {
    gpu_ = nb::cast<int>(index);
    raw_stream_ = internals.attr("_cuda_getCurrentRawStream");
    current_gpu_ = internals.attr("_cuda_getDevice");
    empty_strided_ = internals.attr("_dynamo").attr("guards").attr("_empty_strided_cuda");
  }
  all_members().insert(this);
}

Member::~Member() {
  all_members().erase(this);
  in_run_.reset();
  resources_.reset();
  release_waiting();
}

Group& Member::group() const {
  if (!is_open()) throw Error("the group is closed");
  return *resources_->group;
}

void Member::receive() {
  Call::serve(*this, [](Call& call) { call.receive(); });
}

void Member::reject() {
  if (is_open()) Call::serve(*this, [](Call& call) { call.reject(); });
}

void Member::check() {
  Call::serve(*this, [](Call& call) { call.run(&Group::check); });
}

void Member::cancel() const {
  if (is_open()) group().cancel();
}

void Member::enter_threads() {
  if (rank_ == 0) group().enter_threads();
  in_run_ = resources_;
}

void Member::leave_thread() {
  if (const auto resources = std::exchange(in_run_, nullptr)) resources->group->leave_thread();
}

void Member::close() {
  if (caller_ == PyThread_get_thread_ident()) {
    closes_after_call_ = true;
    return cancel();
  }
  bool is_idle = false;
  without_gil([&] { is_idle = std::unique_lock(mutex_, kClosingPatience).owns_lock(); });
  if (!is_idle) cancel();
  if (!is_open()) return;
  try {
    Call::serve(*this, [](Call& call) { call.run(&Group::close); });
  } catch (const Error&) {
    resources_.reset();
    release_waiting();
    throw;
  }
  resources_.reset();
  release_waiting();
}

std::vector<unsigned long> Member::end_all() {
  begin_exit();
  Call::admit_only_this_thread();
  std::vector<unsigned long> threads;
  // Other threads run during the waits below, and may drop members.
  std::vector<nb::object> members;
  for (Member* member : all_members()) {
    members.push_back(nb::find(member));
    if (member->caller_ == 0) continue;
    threads.push_back(member->caller_);
    member->cancel();
  }
  for (const nb::object& object : members) {
    auto& member = nb::cast<Member&>(object);
    without_gil([&] { const std::scoped_lock lock(member.mutex_); });
    const std::shared_ptr<Resources> resources = member.resources_;
    if (resources == nullptr) continue;
    // The host does not see a graph's replays, which are most likely on the current stream.
    if (member.latest_capture_ != 0) {
      torch().module.attr("cuda").attr("current_stream")(member.device_).attr("synchronize")();
    }
    resources->report_uncollected();
  }
  return threads;
}

}  // namespace fanfold
