// The C++ interface for the Python package, on addresses. Tensors stay on the Python side.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "fanfold/yardstick.hpp"
#include "member.hpp"

namespace fanfold {
namespace {

/// Type, row bytes, input, the input's pitch, output, the output's layout.
using PayloadTuple = std::tuple<int, std::int64_t, Address, std::int64_t, Address, int>;
/// Format, scales, their layout, the global scale.
using QuantiseTuple = std::tuple<int, Address, int, Address>;
/// The fields of PlanSpec in plan.py.
using SpecTuple = std::tuple<int, std::int64_t, std::int64_t, std::int64_t, int, std::int64_t,
                             std::optional<std::int64_t>, bool, std::int64_t, std::int64_t>;
/// A spec, and the addresses of the routing, the placement table and the storage.
using PlanningTuple = std::tuple<SpecTuple, Address, Address, Address>;

std::vector<void*> pointers(const std::vector<Address>& addresses) {
  std::vector<void*> result(addresses.size());
  std::ranges::transform(addresses, result.begin(), pointer<>);
  return result;
}

Payload to_payload(const PayloadTuple& tuple) {
  const auto [dtype, row_bytes, from, pitch, to, layout] = tuple;
  return {{static_cast<DType>(dtype), row_bytes},
          pointer(from),
          pointer(to),
          pitch,
          static_cast<WordLayout>(layout)};
}

std::vector<Payload> to_payloads(const std::vector<PayloadTuple>& tuples) {
  std::vector<Payload> payloads(tuples.size());
  std::ranges::transform(tuples, payloads.begin(), to_payload);
  return payloads;
}

Quantise to_quantise(const QuantiseTuple& tuple) {
  const auto [format, scales, layout, global_scale] = tuple;
  return {static_cast<Quantisation>(format), pointer(scales), static_cast<WordLayout>(layout),
          pointer<float>(global_scale)};
}

struct Planning {
  Routing routing;
  PlanOptions options;
  void* storage;
};

Planning to_planning(const PlanningTuple& tuple) {
  const auto& [spec, data, table, storage] = tuple;
  const auto& [kind, tokens, columns, experts, layout, pad_multiple, capacity, drops, slots,
               print] = spec;
  return {{static_cast<RoutingKind>(kind), pointer(data), tokens, columns, experts},
          {pad_multiple,
           capacity,
           drops ? Overflow::kDrop : Overflow::kRaise,
           static_cast<Layout>(layout),
           {pointer<std::int32_t>(table), slots, static_cast<std::uint64_t>(print)}},
          pointer(storage)};
}

Values to_values(Address from, Address to) { return {pointer<float>(from), pointer<float>(to)}; }

template <void (Group::*kMethod)(Stream)>
void call_on_stream(const Member& member, Address stream) {
  member.call([&](Group& group) { (group.*kMethod)(pointer<CUstream_st>(stream)); });
}

template <class T>
nb::handle bind_error(nb::module_& module, const char* name, nb::handle base, const char* doc) {
  nb::exception<T> type(module, name, base);
  type.attr("__module__") = "fanfold";
  type.attr("__doc__") = doc;
  return type;
}

void bind_errors(nb::module_& module) {
  const nb::handle base =
      bind_error<Error>(module, "Error", PyExc_RuntimeError, "The base of fanfold's errors.");
  bind_error<RoutingError>(module, "RoutingError", base, "A token names no real expert.");
  bind_error<MismatchError>(module, "MismatchError", base, "Ranks disagree about a call.");
  bind_error<CapacityError>(module, "CapacityError", base, "A rank has no room for its rows.");
  bind_error<PeerTimeout>(module, "PeerTimeout", base, "A rank stopped taking part.");
}

void bind_plan(nb::module_& module) {
  module.def("placement_table",
             [](const std::vector<std::int64_t>& slots, std::int64_t num_experts) {
               const PlacementTable table = placement_table(slots, num_experts);
               return std::pair(table.words, static_cast<std::int64_t>(table.fingerprint));
             });
  module.def("most_plan_bytes",
             [](const SpecTuple& spec, int num_ranks, int domain_size, std::int64_t window_bytes) {
               const Planning planning = to_planning({spec, 0, 0, 0});
               return most_plan_bytes(planning.routing, planning.options, num_ranks, domain_size,
                                      window_bytes);
             });
  module.def(
      "window_bytes_for", [](int num_ranks, std::int64_t num_tokens, std::int64_t top_k,
                             std::int64_t num_experts, std::int64_t row_bytes, bool masking) {
        return window_bytes_for({num_ranks, num_tokens, top_k, num_experts, row_bytes, masking});
      });
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("num_rows", &Plan::num_rows)
      .def_prop_ro(
          "tokens_per_expert",
          [](const Plan& plan) { return std::bit_cast<Address>(plan.tokens_per_expert()); })
      .def_prop_ro("offsets",
                   [](const Plan& plan) { return std::bit_cast<Address>(plan.offsets()); })
      .def_prop_ro("num_dropped",
                   [](const Plan& plan) { return std::bit_cast<Address>(plan.num_dropped()); });
}

void bind_planning(nb::class_<Member>& member) {
  member.def("plan_bytes", [](const Member& self, const PlanningTuple& tuple) {
    const auto [routing, options, storage] = to_planning(tuple);
    return self.group().plan_bytes(routing, options);
  });
  member.def("adopt", [](const Member& self, const PlanningTuple& tuple) {
    const auto [routing, options, storage] = to_planning(tuple);
    return self.group().adopt(routing, options, storage);
  });
  // With `dispatches` false, the rest only describes the dispatch that will follow.
  member.def("plan", [](const Member& self, const PlanningTuple& tuple, bool dispatches,
                        const std::vector<PayloadTuple>& tuples, Address from, Address to,
                        const QuantiseTuple& quantise, bool defer, Address handle) {
    const Planning planning = to_planning(tuple);
    const std::vector<Payload> payloads = to_payloads(tuples);
    const Dispatch dispatch{payloads, to_values(from, to), to_quantise(quantise), defer};
    auto* stream = pointer<CUstream_st>(handle);
    std::optional<Plan> plan;
    self.call([&](Group& group) {
      const auto& [routing, options, storage] = planning;
      plan = dispatches ? group.dispatch(routing, options, storage, dispatch, stream)
                        : group.plan(routing, options, storage, stream, dispatch);
    });
    return plan;
  });
}

void bind_calls(nb::class_<Member>& member) {
  member.def("dispatch", [](const Member& self, const Plan& plan,
                            const std::vector<PayloadTuple>& tuples, Address from, Address to,
                            const QuantiseTuple& quantise, bool defer, Address stream) {
    const std::vector<Payload> payloads = to_payloads(tuples);
    self.call([&](Group& group) {
      group.dispatch(plan, {payloads, to_values(from, to), to_quantise(quantise), defer},
                     pointer<CUstream_st>(stream));
    });
  });
  member.def("combine", [](const Member& self, const Plan& plan, const PayloadTuple& payload,
                           const std::array<Address, 5>& addresses, bool invariant, bool defer,
                           Address stream) {
    const auto [weights, from, to, addend, second_addend] = addresses;
    const Combine combine{to_payload(payload), pointer<float>(weights),
                          to_values(from, to), {pointer(addend), pointer(second_addend)},
                          invariant,           defer};
    self.call([&](Group& group) { group.combine(plan, combine, pointer<CUstream_st>(stream)); });
  });
  member.def("combine_backward",
             [](const Member& self, const Plan& plan, const PayloadTuple& payload, Address rows,
                Address from, Address to, Address stream) {
               self.call([&](Group& group) {
                 group.combine_backward(plan, to_payload(payload), pointer(rows),
                                        to_values(from, to), pointer<CUstream_st>(stream));
               });
             });
}

void bind_group(nb::module_& module) {
  nb::class_<Member> member(module, "Group", nb::is_weak_referenceable());
  member.def_prop_ro("rank", [](const Member& self) { return self.group().rank(); })
      .def_prop_ro("num_ranks", [](const Member& self) { return self.group().num_ranks(); })
      .def_prop_ro("domain_size", [](const Member& self) { return self.group().domain_size(); })
      .def_prop_ro("network_bytes", [](const Member& self) { return self.group().network_bytes(); })
      .def_prop_ro("most_segments", [](const Member& self) { return self.group().most_segments(); })
      .def_prop_ro("sms", [](const Member& self) { return self.group().sms(); })
      .def("receive", call_on_stream<&Group::receive>)
      .def("take_timeouts", [](const Member& self) { return self.group().take_timeouts(); })
      .def("reject", call_on_stream<&Group::reject>)
      .def("check", call_on_stream<&Group::check>)
      .def("close", call_on_stream<&Group::close>)
      .def("cancel", [](const Member& self) { self.group().cancel(); })
      .def("enter_threads", [](const Member& self) { self.group().enter_threads(); })
      .def("leave_thread", [](const Member& self) { self.group().leave_thread(); })
      .def("register_memory",
           [](const Member& self, const std::vector<Address>& addresses, std::int64_t num_bytes) {
             self.group().register_memory(pointers(addresses), num_bytes);
           })
      .def("unregister_memory", [](const Member& self, Address address) {
        self.group().unregister_memory(pointer(address));
      });
  bind_planning(member);
  bind_calls(member);
}

}  // namespace
}  // namespace fanfold

NB_MODULE(_core, module) {
  // Groups may well live until the interpreter exits.
  nanobind::set_leak_warnings(false);
  module.attr("BUILT_WITH_CUDA") = FANFOLD_WITH_CUDA != 0;
  module.attr("CUDA_ARCHITECTURES") = FANFOLD_CUDA_ARCHITECTURES;
  module.attr("MAX_EXPERTS") = fanfold::kMaxExperts;
#if FANFOLD_WITH_CUDA
  module.def("copy_on_one_sm", [](fanfold::Address to, fanfold::Address from,
                                  std::int64_t num_bytes, fanfold::Address stream) {
    using fanfold::pointer;
    fanfold::copy_on_one_sm(pointer(to), pointer(from), num_bytes, pointer<CUstream_st>(stream));
  });
#endif
  module.attr("MIN_WINDOW_BYTES") = fanfold::kMinWindowBytes;
  module.attr("DEFAULT_WINDOW_BYTES") = fanfold::kDefaultWindowBytes;
  module.def("dtype_code", [](std::string_view name) {
    return static_cast<int>(fanfold::dtype_from_name(name));
  });
  fanfold::bind_errors(module);
  fanfold::bind_set_up(module);
  fanfold::bind_plan(module);
  fanfold::bind_group(module);
}
