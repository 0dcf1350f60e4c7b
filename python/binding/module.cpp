// The module `fanfold._core`.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "fanfold/yardstick.hpp"
#include "moves.hpp"
#include "plan.hpp"

namespace fanfold {
namespace {

template <class T>
nb::handle bind_error(nb::module_& module, const char* name, nb::handle base, const char* doc) {
  nb::exception<T> type(module, name, base);
  type.attr("__doc__") = doc;
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::handle base =
      bind_error<Error>(module, "Error", PyExc_RuntimeError, "The base of fanfold's errors.");
  bind_error<RoutingError>(module, "RoutingError", base, "A token names no real expert.");
  bind_error<MismatchError>(module, "MismatchError", base, "Ranks disagree about a call.");
  bind_error<CapacityError>(module, "CapacityError", base, "A rank has no room for its rows.");
  bind_error<ScaleError>(module, "ScaleError", nb::make_tuple(base, nb::handle(PyExc_ValueError)),
                         "A global scale on the GPU is not positive and finite.");
  bind_error<PeerTimeout>(module, "PeerTimeout", base, "A rank stopped taking part.");
}

void copy_addresses_on_one_sm([[maybe_unused]] Address to, [[maybe_unused]] Address from,
                              [[maybe_unused]] std::int64_t num_bytes,
                              [[maybe_unused]] Address stream) {
#if FANFOLD_WITH_CUDA
  copy_on_one_sm(pointer(to), pointer(from), num_bytes, pointer<CUstream_st>(stream));
#else
  throw Error("this build of fanfold has no CUDA support");
#endif
}

void bind_arguments(nb::module_& module) {
  module.def("integer", to_integer, nb::arg("name"), nb::arg("value").none(), nb::arg("bits") = 64);
  nb::class_<TensorOutline>(module, "TensorOutline").def(nb::init<Shape, nb::object, nb::object>());
}

void bind_plan(nb::module_& module) {
  const nb::class_<NativePlan> plan(module, "Plan");
  module.def("placement_table",
             [](const std::vector<std::int64_t>& slots, std::int64_t num_experts) {
               const PlacementTable table = placement_table(slots, num_experts);
               return std::pair(table.words, static_cast<std::int64_t>(table.fingerprint));
             });
  module.def(
      "describe_storage", [](const nb::tuple& fields, int domain_size, std::int64_t window_bytes) {
        const PlanSpec spec = PlanSpec::from_python(fields);
        return std::pair(
            most_plan_bytes(spec.routing, spec.options, spec.num_ranks, domain_size, window_bytes),
            field_offsets(spec));
      });
  module.def(
      "window_bytes_for", [](int num_ranks, std::int64_t num_tokens, std::int64_t top_k,
                             std::int64_t num_experts, std::int64_t row_bytes, bool masking) {
        return window_bytes_for({num_ranks, num_tokens, top_k, num_experts, row_bytes, masking});
      });
}

void bind_moves(nb::class_<Member>& member) {
  // Nothing is refused before the call itself sees it, and so counts it.
  constexpr auto kAny = nb::arg().none();
  member.def("dispatch", dispatch, nb::arg(), kAny, nb::arg(), kAny, nb::arg(), kAny, nb::arg())
      .def("combine", combine, kAny, kAny, kAny, kAny, nb::arg(), kAny, kAny, kAny, nb::arg())
      .def("combine_backward", combine_backward)
      .def("check_dispatch", check_dispatch, nb::arg(), kAny, nb::arg(), kAny, nb::arg())
      .def("check_combine", check_combine, kAny, kAny, kAny, kAny, nb::arg())
      .def("plan_again", plan_again);
}

void bind_group(nb::module_& module) {
  nb::class_<Member> member(module, "Group", nb::is_weak_referenceable());
  member.def_prop_ro("number", &Member::number)
      .def_prop_ro("rank", &Member::rank)
      .def_prop_ro("num_ranks", &Member::num_ranks)
      .def_prop_ro("is_open", &Member::is_open)
      .def_prop_ro("is_in_run", &Member::is_in_run)
      .def_prop_ro("can_restart", [](const Member& self) { return self.group().can_restart(); })
      .def_prop_ro("num_refused", &Member::num_refused)
      .def_prop_ro("domain_size", [](const Member& self) { return self.group().domain_size(); })
      .def_prop_ro("network_bytes", [](const Member& self) { return self.group().network_bytes(); })
      .def_prop_ro("most_segments", [](const Member& self) { return self.group().most_segments(); })
      .def_prop_ro("sms", [](const Member& self) { return self.group().sms(); })
      .def("receive", &Member::receive)
      .def("reject", &Member::reject)
      .def("check", &Member::check)
      .def("close", &Member::close)
      .def("cancel", &Member::cancel)
      .def("restart", [](const Member& self) { self.group().restart(); })
      .def("enter_threads", &Member::enter_threads)
      .def("leave_thread", &Member::leave_thread)
      .def("register_memory",
           [](const Member& self, const std::vector<Address>& addresses, std::int64_t num_bytes) {
             std::vector<void*> pointers(addresses.size());
             std::ranges::transform(addresses, pointers.begin(), pointer<>);
             self.group().register_memory(pointers, num_bytes);
           })
      .def("unregister_memory", [](const Member& self, Address address) {
        self.group().unregister_memory(pointer(address));
      });
  bind_moves(member);
  module.def("end_all", &Member::end_all);
}

}  // namespace
}  // namespace fanfold

NB_MODULE(_core, module) {
  // Groups may well live until the interpreter exits.
  nanobind::set_leak_warnings(false);
  module.attr("BUILT_WITH_CUDA") = FANFOLD_WITH_CUDA != 0;
  module.attr("CUDA_ARCHITECTURES") = FANFOLD_CUDA_ARCHITECTURES;
  module.attr("MAX_EXPERTS") = fanfold::kMaxExperts;
  module.def("copy_on_one_sm", fanfold::copy_addresses_on_one_sm);
  module.attr("MIN_WINDOW_BYTES") = fanfold::kMinWindowBytes;
  module.attr("DEFAULT_WINDOW_BYTES") = fanfold::kDefaultWindowBytes;
  fanfold::bind_errors(module);
  fanfold::bind_arguments(module);
  fanfold::bind_set_up(module);
  fanfold::bind_plan(module);
  fanfold::bind_group(module);
}
