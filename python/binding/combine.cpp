#include <nanobind/stl/optional.h>

#include "arguments.hpp"
#include "plan.hpp"

namespace fanfold {
namespace {

/// The checked arguments of a combine.
struct CombineRequest {
  CombineRequest(const Member& member, const char* name, nb::handle given_rows, nb::handle plan,
                 nb::handle given_weights, nb::handle given_values, const nb::list& given_addends)
      : spec(PlanSpec::of_plan(member, plan)),
        row_shape(row_shape_of(plan)),
        rows(name, given_rows, member.device()) {
    rows.require_leading(name, row_shape, "rows in the plan");
    const DType dtype = rows.type().dtype;
    if (dtype != DType::kBFloat16 && dtype != DType::kFloat16 && dtype != DType::kFloat32) {
      require_type(false, name, " is ", nb::str(rows.type().object).c_str(),
                   "; combine sums bfloat16, float16 and float32");
    }
    sum_shape = rows.with_leading({spec.routing.num_tokens}, row_shape.size());
    require(given_addends.size() <= kMaxAddends, "combine takes at most ", kMaxAddends,
            " addends, not ", given_addends.size());
    for (const nb::handle addend : given_addends)
      addends.push_back(like_the_sums("addend", addend, member));
    weights = check_numbers("weights", given_weights, member, spec.routing_shape());
    values = check_numbers("values", given_values, member, row_shape);
  }

  [[nodiscard]] Tensor like_the_sums(const char* name, nb::handle value,
                                     const Member& member) const {
    Tensor tensor(name, value, member.device());
    if (&tensor.type() != &rows.type()) {
      require_type(false, name, " is ", nb::str(tensor.type().object).c_str(),
                   ", but the rows are ", nb::str(rows.type().object).c_str());
    }
    tensor.require_shape(name, sum_shape);
    return tensor;
  }

  PlanSpec spec;
  Shape row_shape;
  Tensor rows;
  Shape sum_shape;
  std::vector<Tensor> addends;
  std::optional<Tensor> weights;
  std::optional<Tensor> values;
};

}  // namespace

Mode::Mode(const nb::tuple& fields)
    : zeroes(nb::cast<bool>(fields[0])),
      is_tracked(nb::cast<bool>(fields[1])),
      forward(fields[2]),
      array(nb::cast<std::optional<int>>(fields[3])),
      storage_bytes(nb::cast<std::optional<std::int64_t>>(fields[4])) {}

void check_combine(const Member& member, nb::handle rows, nb::handle plan, nb::handle weights,
                   nb::handle values, const nb::list& addends) {
  const CombineRequest request(member, "out", rows, plan, weights, values, addends);
}

nb::tuple combine(Member& member, nb::handle rows, nb::handle plan, nb::handle weights,
                  nb::handle values, const nb::list& addends, nb::handle invariant, nb::handle into,
                  nb::handle defer, const nb::tuple& given_mode) {
  nb::object sums = nb::borrow(into);
  nb::object returned = nb::none();
  nb::object number = nb::none();
  Call::make(member, [&](Call& call) {
    const Mode mode(given_mode);
    const CombineRequest request(member, mode.array ? "the gradient of a dispatched array" : "out",
                                 rows, plan, weights, values, addends);
    std::optional<Tensor> output;
    if (!into.is_none()) {
      output = request.like_the_sums("into", into, member);
      require(output->is_contiguous() && !output->has_lazy_values() && !mode.is_tracked,
              "into must be contiguous, and no input may need a gradient");
      call.hold(output->object());
    }

    const Plan& admitted = admit_plan(call, member, plan, mode.storage_bytes.has_value());
    Combine arguments{.payload = call.admit_rows(request.rows, request.row_shape.size()),
                      .weights = admit_numbers(call, request.weights),
                      .values = {admit_numbers(call, request.values)},
                      .invariant = is_true(invariant),
                      .defer = is_true(defer),
                      .lineage = admit_lineage(call, mode, number)};
    for (std::size_t i = 0; i < request.addends.size(); ++i) {
      arguments.addends.at(i) =
          present<void>(call.admit_dense(request.addends[i], request.rows.type().object).address());
    }
    if (!output) sums = call.allocate(request.rows.type().object, request.sum_shape);
    arguments.payload.to = pointer(output ? output->address() : address_of(sums));
    if (request.values) {
      returned = call.allocate(torch().float32, request.spec.routing_shape());
      arguments.values.to = present<float>(address_of(returned));
    }

    call.launch(arguments.defer, [&] { call.group().combine(admitted, arguments, call.stream()); });
    // So that autograd notices if it had saved the old values.
    if (output) torch().increment_version(output->object());
  });
  return nb::make_tuple(sums, returned, number);
}

nb::tuple combine_backward(Member& member, nb::handle gradient, nb::handle plan, nb::handle rows,
                           nb::handle weights, const nb::tuple& given_mode) {
  nb::object row_gradient;
  nb::object weight_gradient;
  Call::make(member, [&](Call& call) {
    const Mode mode(given_mode);
    const CombineRequest forward(member, "out", rows, plan, weights, nb::none(), nb::list());
    const Tensor incoming = forward.like_the_sums("the gradient of a combine", gradient, member);

    const Plan& admitted = admit_plan(call, member, plan, mode.storage_bytes.has_value());
    Payload payload = call.admit_rows(incoming, 1);
    const void* forward_rows =
        present<void>(call.admit_dense(forward.rows, forward.rows.type().object).address());
    row_gradient = call.allocate(incoming.type().object, forward.rows.shape());
    weight_gradient = call.allocate(torch().float32, forward.spec.routing_shape());
    payload.to = pointer(address_of(row_gradient));
    const Values values{admit_numbers(call, forward.weights),
                        present<float>(address_of(weight_gradient))};
    nb::object unused;
    const Lineage lineage = admit_lineage(call, mode, unused);

    call.launch(false, [&] {
      call.group().combine_backward(admitted, payload, forward_rows, values, call.stream(),
                                    lineage);
    });
  });
  return nb::make_tuple(row_gradient, weight_gradient);
}

}  // namespace fanfold
