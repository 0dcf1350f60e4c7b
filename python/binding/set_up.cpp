// Making groups, with Python's all-gather and, on the CPU, its transport.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "member.hpp"
#include "release.hpp"

namespace fanfold {
namespace {

/// Leaves a KeyboardInterrupt pending, for `without_gil` to raise.
bool python_was_interrupted() {
  const nb::gil_scoped_acquire gil;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

Bootstrap to_bootstrap(int rank, int num_ranks, nb::callable all_gather) {
  return {rank, num_ranks,
          [all_gather = std::move(all_gather)](std::span<const std::byte> mine,
                                               std::span<std::byte> all) {
            const nb::gil_scoped_acquire gil;
            const auto gathered =
                nb::cast<nb::bytes>(all_gather(nb::bytes(mine.data(), mine.size())));
            if (gathered.size() != all.size())
              throw MismatchError("ranks are at different steps of set-up");
            std::copy_n(static_cast<const std::byte*>(gathered.data()), all.size(), all.begin());
          }};
}

/// Hands the core's calls to an object like GlooTransport in _gloo.py. A KeyboardInterrupt in there
/// counts as a broken link, and is left pending.
class PythonTransport final : public Transport {
 public:
  explicit PythonTransport(nb::object target) : target_(std::move(target)) {}
  PythonTransport(const PythonTransport&) = delete;
  PythonTransport& operator=(const PythonTransport&) = delete;
  ~PythonTransport() override {
    const nb::gil_scoped_acquire gil;
    target_.reset();
  }

  void start(std::span<const Message> sends, std::span<const Message> receives) override {
    in_python([&] { target_.attr("start")(to_list(sends), to_list(receives)); });
  }
  Progress wait_briefly() override {
    std::optional<bool> succeeded = false;
    in_python([&] {
      if (!has_raised_) succeeded = nb::cast<std::optional<bool>>(target_.attr("wait_briefly")());
    });
    if (!succeeded) return Progress::kPending;
    return *succeeded ? Progress::kDone : Progress::kBroken;
  }
  bool has_lost(int peer) override {
    bool is_lost = false;
    in_python([&] { is_lost = nb::cast<bool>(target_.attr("has_lost")(peer)); });
    return is_lost;
  }
  void abort() override {
    in_python([&] { target_.attr("abort")(); });
  }

 private:
  static nb::list to_list(std::span<const Message> messages) {
    nb::list list;
    for (const auto& [peer, data, num_bytes] : messages) {
      const nb::object bytes =
          nb::steal(PyMemoryView_FromMemory(static_cast<char*>(data), num_bytes, PyBUF_WRITE));
      list.append(nb::make_tuple(peer, bytes));
    }
    return list;
  }

  template <class Action>
  void in_python(Action action) {
    const nb::gil_scoped_acquire gil;
    try {
      const nb::error_scope pending;
      action();
    } catch (nb::python_error& error) {
      has_raised_ = true;
      error.restore();
    }
  }

  nb::object target_;
  bool has_raised_ = false;
};

}  // namespace

void bind_set_up(nb::module_& module) {
  nb::class_<GroupOptions>(module, "Options")
      .def("__init__",
           [](GroupOptions* self, std::optional<int> gpu, std::optional<int> sms, double timeout,
              std::int64_t window_bytes, bool bulk_copies, std::optional<int> domain_size) {
             new (self) GroupOptions{.gpu = gpu,
                                     .sms = sms,
                                     .timeout = std::chrono::duration<double>(timeout),
                                     .window_bytes = window_bytes,
                                     .bulk_copies = bulk_copies,
                                     .interrupted = python_was_interrupted,
                                     .domain_size = domain_size};
           })
      .def("set_counters",
           [](GroupOptions& self, Address mask, Address waited_ns, Address rows_per_expert) {
             self.mask = pointer<std::int32_t>(mask);
             self.waited_ns = pointer<std::int64_t>(waited_ns);
             self.rows_per_expert = pointer<std::int64_t>(rows_per_expert);
           });
  module.def("check_options", &Group::check_options);

  nb::class_<Bootstrap>(module, "Bootstrap")
      .def("__init__", [](Bootstrap* self, int rank, int num_ranks, nb::callable all_gather) {
        new (self) Bootstrap(to_bootstrap(rank, num_ranks, std::move(all_gather)));
      });
  module.def("can_share", can_share);
  nb::class_<Domains>(module, "Domains")
      .def_ro("size", &Domains::size)
      .def_ro("reason", &Domains::reason)
      .def_ro("warning", &Domains::warning);
  // `fanfold info` runs it on a thread for each GPU.
  module.def("find_domains", find_domains, nb::call_guard<nb::gil_scoped_release>());
  module.def(
      "connect",
      [](const Bootstrap& bootstrap, GroupOptions options, const nb::object& transport,
         nb::object device, nb::object owned, nb::list warnings) {
        release_waiting();
        options.warn = [&](const std::string& text) { warnings.append(text); };
        if (!transport.is_none()) options.transport = std::make_shared<PythonTransport>(transport);
        return std::make_unique<Member>(Group(bootstrap, options), std::move(device),
                                        std::move(owned), options.mask != nullptr);
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
  module.def("local", [](int num_ranks, const GroupOptions& options, const nb::object& device,
                         const nb::object& owned) {
    release_waiting();
    nb::list members;
    for (Group& group : Group::local(num_ranks, options)) {
      members.append(
          std::make_unique<Member>(std::move(group), device, owned, options.mask != nullptr));
    }
    return members;
  });
  // This rank's bytes, which keep the peers' mapped too, and the peers' addresses of them.
  module.def("share_memory", [](const Bootstrap& bootstrap, int domain_size, std::optional<int> gpu,
                                std::size_t num_bytes) {
    auto* memory = new SharedMemory(
        share_memory(bootstrap, domain_size, gpu, static_cast<std::int64_t>(num_bytes)));
    const nb::capsule owner(memory, [](void* p) noexcept {
      release_later(std::shared_ptr<SharedMemory>(static_cast<SharedMemory*>(p)));
    });
    std::vector<Address> addresses(memory->addresses.size());
    std::ranges::transform(memory->addresses, addresses.begin(), std::bit_cast<Address, void*>);
    const int device = gpu ? nb::device::cuda::value : nb::device::cpu::value;
    return std::pair(
        nb::ndarray<nb::pytorch, std::uint8_t>(memory->mine, 1, &num_bytes, owner, nullptr,
                                               nb::dtype<std::uint8_t>(), device, gpu.value_or(0)),
        addresses);
  });
}

}  // namespace fanfold
