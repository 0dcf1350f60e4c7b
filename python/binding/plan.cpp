#include "plan.hpp"

#include <nanobind/stl/optional.h>

#include <array>

#include "protocol/plan/plan_view.hpp"

namespace fanfold {
namespace {

constexpr std::array kLayouts{"expert", "token", "strided"};
constexpr std::array kOverflows{"raise", "drop"};

// The order of a dispatch's options, each of which is None unless it was given.
constexpr int kNumExperts = 0;
constexpr int kPadMultiple = 1;
constexpr int kCapacity = 2;
constexpr int kOnOverflow = 3;
constexpr int kLayout = 4;
constexpr int kPlacement = 5;
// The fields of PlacementTable in plan.py.
constexpr int kWords = 0;
constexpr int kTableRanks = 1;
constexpr int kTableSlots = 2;
constexpr int kTableExperts = 3;
constexpr int kFingerprint = 4;

std::optional<std::int64_t> integer_option(const char* name, nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(to_integer(name, value));
}

/// Null if none was given.
nb::tuple placement_of(const nb::tuple& given) {
  const nb::handle placement = given[kPlacement];
  if (placement.is_none()) return nb::borrow<nb::tuple>(nb::handle());
  require_type(placement.type().is(package().table_class), "placement must be a Placement, not ",
               name_of_type(placement));
  return nb::borrow<nb::tuple>(placement);
}

/// `options`, changed by those that were given.
PlanOptions with_given(PlanOptions options, const nb::tuple& given) {
  options.pad_multiple =
      integer_option("pad_multiple", given[kPadMultiple]).value_or(options.pad_multiple);
  if (const auto capacity = integer_option("capacity", given[kCapacity]))
    options.capacity = capacity;
  if (const nb::handle value = given[kOnOverflow]; !value.is_none()) {
    options.on_overflow = static_cast<Overflow>(to_choice("on_overflow", value, kOverflows));
  }
  if (const nb::handle value = given[kLayout]; !value.is_none()) {
    options.layout = static_cast<Layout>(to_choice("layout", value, kLayouts));
  }
  if (const nb::tuple placement = placement_of(given); placement.is_valid()) {
    options.placement = {
        nullptr, nb::cast<std::int64_t>(placement[kTableSlots]),
        static_cast<std::uint64_t>(nb::cast<std::int64_t>(placement[kFingerprint]))};
  }
  return options;
}

RoutingKind kind_of(const Tensor& ids) {
  const ElementType& type = ids.type();
  if (type.dtype == DType::kBool) return RoutingKind::kMap;
  if (type.dtype == DType::kInt32) return RoutingKind::kInt32Ids;
  if (type.is_floating_point || type.is_complex || type.dtype == DType::kBytes) {
    require_type(false, "topk_ids must hold integers or booleans, not ",
                 nb::str(type.object).c_str());
  }
  return RoutingKind::kInt64Ids;
}

/// Null until a call has used a plan that compiled code made.
NativePlan* native_of(nb::handle plan) {
  const nb::object native = plan.attr(package().native);
  return native.is_none() ? nullptr : nb::inst_ptr<NativePlan>(native);
}

}  // namespace

PlanSpec PlanSpec::of_options(const Member& member, const Tensor& ids, const nb::tuple& given) {
  const Shape& shape = ids.shape();
  if (shape.size() != 2) {
    throw std::invalid_argument(
        concat("topk_ids has shape ", to_text(shape), "; it must be [tokens, top-k]"));
  }
  const RoutingKind kind = kind_of(ids);
  std::optional<std::int64_t> num_experts = integer_option("num_experts", given[kNumExperts]);
  if (const nb::tuple placement = placement_of(given); placement.is_valid()) {
    const Tensor words("the placement", placement[kWords], member.device());
    const auto ranks = nb::cast<int>(placement[kTableRanks]);
    const auto experts = nb::cast<std::int64_t>(placement[kTableExperts]);
    require(ranks == member.num_ranks() && num_experts.value_or(experts) == experts,
            "the placement is for ", experts, " experts on ", ranks, " ranks");
    num_experts = experts;
  }
  require_type(num_experts || kind == RoutingKind::kMap,
               "dispatch needs num_experts along with expert ids");
  return {member.number(),
          member.rank(),
          member.num_ranks(),
          {kind, nullptr, shape[0], shape[1], num_experts.value_or(shape[1])},
          with_given({}, given)};
}

PlanSpec PlanSpec::of_plan(const Member& member, nb::handle plan) {
  if (!plan.type().is(package().plan_class))
    require_type(false, "plan must be a Plan, not ", name_of_type(plan));
  const NativePlan* native = native_of(plan);
  const PlanSpec spec = native != nullptr ? native->spec : from_python(plan.attr("_spec"));
  require(spec.group == member.number(), "the plan was made by another group or another rank");
  return spec;
}

PlanSpec PlanSpec::from_python(const nb::tuple& fields) {
  const auto at = [&](std::size_t index) { return nb::cast<std::int64_t>(fields[index]); };
  return {at(0),
          static_cast<int>(at(1)),
          static_cast<int>(at(2)),
          {static_cast<RoutingKind>(at(3)), nullptr, at(4), at(5), at(6)},
          {at(8),
           nb::cast<std::optional<std::int64_t>>(fields[9]),
           static_cast<Overflow>(at(10)),
           static_cast<Layout>(at(7)),
           {nullptr, at(11), static_cast<std::uint64_t>(at(12))}}};
}

nb::object PlanSpec::to_python() const {
  const nb::tuple fields = nb::make_tuple(
      group, rank, num_ranks, static_cast<int>(routing.kind), routing.num_tokens,
      routing.num_columns, routing.num_experts, static_cast<int>(options.layout),
      options.pad_multiple, options.capacity, static_cast<int>(options.on_overflow),
      options.placement.num_slots, static_cast<std::int64_t>(options.placement.fingerprint));
  // As a named tuple's own constructor would, without running Python.
  static const nb::handle make =
      nb::object(nb::handle(reinterpret_cast<PyObject*>(&PyTuple_Type)).attr("__new__")).release();
  return make(package().spec_class, fields);
}

void PlanSpec::require_unchanged(const nb::tuple& given) const {
  const PlanOptions now = with_given(options, given);
  const auto require_same = [&](const char* name, int option, bool is_same, const auto& fixed) {
    if (is_same) return;
    throw std::invalid_argument(concat(name, " is ", nb::repr(given[option]).c_str(),
                                       ", but the plan was made with ",
                                       nb::repr(nb::cast(fixed)).c_str()));
  };
  require_same("num_experts", kNumExperts,
               integer_option("num_experts", given[kNumExperts]).value_or(routing.num_experts) ==
                   routing.num_experts,
               routing.num_experts);
  require_same("pad_multiple", kPadMultiple, now.pad_multiple == options.pad_multiple,
               options.pad_multiple);
  require_same("capacity", kCapacity, now.capacity == options.capacity, options.capacity);
  require_same("on_overflow", kOnOverflow, now.on_overflow == options.on_overflow,
               kOverflows.at(static_cast<std::size_t>(options.on_overflow)));
  require_same("layout", kLayout, now.layout == options.layout,
               kLayouts.at(static_cast<std::size_t>(options.layout)));
  require(now.placement.fingerprint == options.placement.fingerprint,
          "the plan was made with another placement");
}

std::int64_t PlanSpec::num_segments() const {
  if (options.layout == Layout::kByToken) return 1;
  return (options.placement.num_slots != 0 ? options.placement.num_slots : routing.num_experts) /
         num_ranks;
}

Shape PlanSpec::row_shape(std::int64_t num_rows) const {
  if (options.layout == Layout::kStrided) return {num_segments(), options.capacity.value_or(0)};
  return {options.capacity.value_or(num_rows)};
}

nb::object table_of(const nb::tuple& options) {
  const nb::tuple placement = placement_of(options);
  return placement.is_valid() ? nb::object(placement[kWords]) : nb::none();
}

Shape row_shape_of(nb::handle plan) {
  if (const NativePlan* native = native_of(plan))
    return native->spec.row_shape(native->plan.num_rows());
  return PlanSpec::from_python(plan.attr("_spec")).row_shape(0);
}

const std::int32_t* admit_table(Call& call, const nb::object& table) {
  if (table.is_none()) return nullptr;
  call.hold(table);
  // Inductor's own graphs read a copy, which they must be free to drop.
  if (call.capture() != 0 && nb::hasattr(table, "fanfold_placement")) call.retain(table);
  return pointer<std::int32_t>(address_of(table));
}

const Plan& admit_plan(Call& call, const Member& member, nb::handle plan, bool is_compiled) {
  if (native_of(plan) == nullptr) {
    PlanSpec spec = PlanSpec::of_plan(member, plan);
    nb::object storage = plan.attr("_storage");
    nb::object table = plan.attr("_table");
    if (!table.is_none()) spec.options.placement.table = pointer<std::int32_t>(address_of(table));
    const Plan adopted =
        call.group().adopt(spec.routing, spec.options, pointer(address_of(storage)));
    plan.attr(package().native) =
        NativePlan{spec, adopted, std::move(storage), std::move(table), std::nullopt, 0};
  }
  const NativePlan& native = *native_of(plan);
  native.stream == call.stream() ? call.hold_own(native.storage) : call.hold(native.storage);
  // Storage from the same capture lies in the graph's own pool, and compiled code manages its own.
  if (native.capture != call.capture() && !is_compiled) call.retain(native.storage);
  admit_table(call, native.table);
  return native.plan;
}

nb::tuple field_offsets(const PlanSpec& spec) {
  const protocol::PlanStorage storage =
      protocol::lay_out_plan({spec.routing, spec.options, spec.rank, spec.num_ranks, 0}, nullptr);
  return nb::make_tuple(storage.kept_rows_at, storage.offsets_at,
                        offsetof(protocol::PlanSummary, num_dropped));
}

nb::object wrap_plan(NativePlan made) {
  const PlanSpec& spec = made.spec;
  nb::object plan =
      package().plan_class(spec.to_python(), made.storage, made.table, field_offsets(spec),
                           to_tuple(spec.row_shape(made.plan.num_rows())));
  plan.attr(package().native) = std::move(made);
  return plan;
}

}  // namespace fanfold
