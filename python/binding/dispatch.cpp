#include <array>

#include "arguments.hpp"
#include "common/quantising.hpp"
#include "host/checks.hpp"
#include "plan.hpp"
#include "protocol/core/output.hpp"

namespace fanfold {
namespace {

constexpr std::array<const char*, 6> kFormats{nullptr,     "fp8",   "fp8-pow2",
                                              "fp8-ue8m0", "mxfp8", "nvfp4"};
constexpr std::array kScaleLayouts{"rows", "columns", "swizzled"};

void require_valid(double global_scale) {
  require(protocol::is_valid_global_scale(static_cast<float>(global_scale)), "global_scale is ",
          global_scale, "; it must be positive and finite as a float32");
}

/// The checked arguments of a dispatch.
struct DispatchRequest {
  DispatchRequest(const Member& member, const nb::list& given_arrays, nb::handle route,
                  const nb::tuple& options, nb::handle given_values, const nb::tuple& quantising) {
    if (route.type().is(package().plan_class)) {
      spec = PlanSpec::of_plan(member, route);
      spec.require_unchanged(options);
    } else {
      spec = PlanSpec::of_options(member, ids.emplace("topk_ids", route, member.device()), options);
      check_planning(spec.routing, spec.options, member.num_ranks());
    }
    require(nb::len(given_arrays) > 0, "x is an empty tuple");
    arrays.reserve(given_arrays.size());
    for (const nb::handle array : given_arrays) {
      arrays.emplace_back("x", array, member.device())
          .require_leading("x", {spec.routing.num_tokens}, "tokens in the routing");
    }
    values = check_numbers("values", given_values, member, spec.routing_shape());
    format = static_cast<Quantisation>(to_choice("quantise", quantising[0], kFormats));
    scale_layout = static_cast<WordLayout>(to_choice("scale_layout", quantising[1], kScaleLayouts));
    check_scales();
    check_global_scale(member, quantising[2]);
  }

  [[nodiscard]] bool quantises() const { return format != Quantisation::kNone; }

  void check_scales() const {
    const Tensor& first = arrays.front();
    if (quantises() && (first.type().dtype != DType::kBFloat16 || first.shape().size() != 2)) {
      require_type(false, "quantise takes bfloat16 [tokens, hidden], not ",
                   nb::str(first.type().object).c_str(), " ", to_text(first.shape()));
    }
    if (scale_layout == WordLayout::kRows) return;
    const bool in_columns = scale_layout == WordLayout::kColumns;
    require(quantises() || (in_columns && arrays.size() > 1 && arrays[1].shape().size() == 2),
            "without quantise, scale_layout may be \"columns\", for a second array of scales");
    const bool are_words = quantises()
                               ? format != Quantisation::kMxFp8 && format != Quantisation::kNvFp4
                               : arrays[1].type().num_bytes == 4;
    require(are_words == in_columns, "scale_layout=\"",
            kScaleLayouts.at(static_cast<std::size_t>(scale_layout)),
            "\" does not suit scales of this type");
    require(in_columns || spec.options.layout != Layout::kStrided ||
                spec.options.capacity.value_or(0) % protocol::kTileRows == 0,
            "swizzled scales need a capacity that is a multiple of ", protocol::kTileRows);
  }

  void check_global_scale(const Member& member, nb::handle value) {
    require((format == Quantisation::kNvFp4) != value.is_none(),
            "\"nvfp4\" needs a global_scale, and no other format takes one");
    if (value.is_none()) return;
    if (nb::isinstance(value, nb::module_::import_("numbers").attr("Real"))) {
      scale_number = nb::cast<double>(nb::float_(value));
      return require_valid(scale_number);
    }
    const Tensor& scale = scale_tensor.emplace("global_scale", value, member.device());
    require_type(!scale.type().is_complex, "global_scale must be real");
    if (scale.row_format(0).row_bytes != scale.type().num_bytes) {
      throw std::invalid_argument(
          concat("global_scale has shape ", to_text(scale.shape()), "; it must be one number"));
    }
  }

  PlanSpec spec{};
  /// Unless there is a plan already.
  std::optional<Tensor> ids;
  std::vector<Tensor> arrays;
  std::optional<Tensor> values;
  Quantisation format;
  WordLayout scale_layout;
  std::optional<Tensor> scale_tensor;
  double scale_number = 0;
};

/// Admits a request's tensors, makes its outputs and launches it.
class Dispatcher {
 public:
  Dispatcher(Call& call, const DispatchRequest& request, const Mode& mode, bool defers)
      : call_(call), request_(request) {
    arguments_.defer = defers;
    arguments_.zero_unused = mode.zeroes;
    payloads_.reserve(request.arrays.size() + 1);
    for (const Tensor& array : request.arrays) {
      const bool is_quantised = payloads_.empty() && request.quantises();
      const bool is_scattered = payloads_.size() == 1 && !request.quantises() &&
                                request.scale_layout != WordLayout::kRows;
      const int word_bytes = is_scattered ? 4 : 1;
      payloads_.push_back(call.admit_rows(array, 1, is_quantised ? 16 : word_bytes));
      if (is_scattered) payloads_.back().to_layout = request.scale_layout;
    }
    arguments_.values.from = admit_numbers(call, request.values);
    arguments_.quantise.format = request.format;
    if (request.quantises()) arguments_.quantise.scale_layout = request.scale_layout;
    if (request.format == Quantisation::kNvFp4) admit_global_scale();
  }

  void on_plan(const Member& member, nb::handle given, const Mode& mode) {
    plan_ = nb::borrow(given);
    const Plan& plan = admit_plan(call_, member, given, mode.storage_bytes.has_value());
    arguments_.lineage = admit_lineage(call_, mode, number_);
    allocate_outputs(row_shape_of(given));
    call_.launch(arguments_.defer, [&] { group().dispatch(plan, arguments(), call_.stream()); });
  }

  void with_planning(const Tensor& given_ids, const nb::object& table, const Mode& mode) {
    PlanSpec spec = request_.spec;
    const PlanOptions& options = spec.options;
    require(options.capacity || !arguments_.defer, "defer needs a capacity or a plan");
    Tensor ids = admit_ids(given_ids);
    spec.routing.data = pointer(ids.address());
    spec.options.placement.table = admit_table(call_, table);
    // The plan itself records this call's number.
    Mode unnumbered = mode;
    unnumbered.is_tracked = false;
    arguments_.lineage = admit_lineage(call_, unnumbered, number_);
    const nb::object storage = allocate_storage(spec, mode);
    void* const address = pointer(address_of(storage));
    const bool is_by_token = options.layout == Layout::kByToken;
    if (is_by_token) add_row_routing(ids);

    std::optional<Plan> plan;
    if (!options.capacity) {
      const auto make_plan = [&] {
        plan = group().plan(spec.routing, options, address, call_.stream(), arguments());
      };
      call_.launch(false, make_plan, false);
      if (is_by_token) widen_row_routing(plan.value().max_top_k().value());
    }
    allocate_outputs(spec.row_shape(plan ? plan->num_rows() : 0));
    call_.launch(arguments_.defer, [&] {
      if (plan) return group().dispatch(*plan, arguments(), call_.stream());
      plan = group().dispatch(spec.routing, options, address, arguments(), call_.stream());
    });
    plan_ = wrap_plan({spec, plan.value(), storage, table, call_.stream(), call_.capture()});
    if (is_by_token) plan_.attr("_row_routing") = received_routing_;
  }

  [[nodiscard]] nb::tuple results() const {
    return nb::make_tuple(outputs_, plan_, number_, global_scale_);
  }

 private:
  [[nodiscard]] Group& group() const { return call_.group(); }

  const Dispatch& arguments() {
    arguments_.payloads = payloads_;
    return arguments_;
  }

  /// The rows keep their scale, so it is a copy even of a tensor that the kernel could read.
  void admit_global_scale() {
    const OutsideInferenceMode outside;
    global_scale_ = call_.allocate(torch().float32, {});
    if (const auto& tensor = request_.scale_tensor) {
      call_.hold(tensor->object());
      global_scale_.attr("copy_")(tensor->object().attr("detach")().attr("reshape")(nb::tuple()));
      // On a GPU the kernel checks it, so that nothing waits.
      if (nb::cast<bool>(global_scale_.attr("is_cpu")))
        require_valid(nb::cast<double>(global_scale_.attr("item")()));
    } else {
      global_scale_.attr("fill_")(request_.scale_number);
    }
    arguments_.quantise.global_scale = pointer<float>(address_of(global_scale_));
  }

  Tensor admit_ids(const Tensor& ids) {
    const bool is_wide = request_.spec.routing.kind == RoutingKind::kInt64Ids;
    Tensor admitted = call_.admit_dense(ids, is_wide ? torch().int64 : ids.type().object);
    if (ids.type().dtype == DType::kUInt64) {
      // The largest would otherwise become -1, and pass for no expert.
      const nb::object& copy = admitted.object();
      copy.attr("masked_fill_")(copy.attr("lt")(0), INT64_MAX);
    }
    return admitted;
  }

  nb::object allocate_storage(const PlanSpec& spec, const Mode& mode) {
    const OutsideInferenceMode outside;
    const std::int64_t needed = group().plan_bytes(spec.routing, spec.options);
    if (needed > mode.storage_bytes.value_or(needed))
      throw Error("a compiled plan has outgrown its storage");
    return call_.allocate(torch().uint8, {mode.storage_bytes.value_or(needed)});
  }

  /// By token, the routing travels as one more array, so that servers know what each row chose.
  void add_row_routing(const Tensor& ids) {
    const bool is_narrow = ids.type().dtype == DType::kInt32;
    row_routing_ = is_narrow ? call_.admit_dense(ids, torch().int64) : ids;
    payloads_.push_back({.format = row_routing_->row_format(1),
                         .from = pointer(row_routing_->address()),
                         .follows_top_k = true});
  }

  void widen_row_routing(int top_k) {
    const Tensor& ids = row_routing_.value();
    const std::int64_t missing = top_k - ids.shape()[1];
    if (missing <= 0 || ids.type().dtype == DType::kBool) return;
    const Tensor wide(
        torch().module.attr("constant_pad_nd")(ids.object(), nb::make_tuple(0, missing), -1));
    call_.hold_own(wide.object());
    payloads_.pop_back();
    add_row_routing(wide);
  }

  void allocate_outputs(const Shape& row_shape) {
    const nb::object& quantised = package().quantised;
    const char* layout = kScaleLayouts.at(static_cast<std::size_t>(request_.scale_layout));
    nb::object scales;
    for (std::size_t i = 0; i < request_.arrays.size(); ++i) {
      const Tensor& array = request_.arrays[i];
      nb::object output;
      if (i == 0 && request_.quantises()) {
        const nb::object both = quantised.attr("empty_rows")(
            array.object(), to_tuple(row_shape),
            kFormats.at(static_cast<std::size_t>(request_.format)), layout);
        call_.hold_own(output = both[0]);
        call_.hold_own(scales = both[1]);
        arguments_.quantise.scales = present<void>(address_of(scales));
      } else if (payloads_[i].to_layout != WordLayout::kRows) {
        output = quantised.attr("empty_scales")(array.object(), to_tuple(row_shape),
                                                array.shape()[1], array.type().object, layout);
        call_.hold_own(output);
      } else {
        output = call_.allocate(array.type().object, array.with_leading(row_shape, 1));
      }
      payloads_[i].to = pointer(address_of(output));
      outputs_.append(output);
    }
    if (request_.values) {
      const nb::object values = call_.allocate(torch().float32, row_shape);
      arguments_.values.to = present<float>(address_of(values));
      outputs_.append(values);
    }
    if (scales.is_valid()) outputs_.append(scales);
    if (row_routing_) {
      received_routing_ =
          call_.allocate(row_routing_->type().object, row_routing_->with_leading(row_shape, 1));
      payloads_.back().to = pointer(address_of(received_routing_));
    }
  }

  Call& call_;
  const DispatchRequest& request_;
  std::vector<Payload> payloads_;
  Dispatch arguments_;
  std::optional<Tensor> row_routing_;
  nb::object received_routing_;
  nb::list outputs_;
  nb::object plan_;
  nb::object number_ = nb::none();
  nb::object global_scale_ = nb::none();
};

}  // namespace

void check_dispatch(const Member& member, const nb::list& arrays, nb::handle route,
                    const nb::tuple& options, nb::handle values, const nb::tuple& quantising) {
  const DispatchRequest request(member, arrays, route, options, values, quantising);
}

void plan_again(Member& member, nb::handle ids, nb::handle plan) {
  Call::make(member, [&](Call& call) {
    PlanSpec spec = PlanSpec::of_plan(member, plan);
    const Tensor routing("topk_ids", ids, member.device());
    routing.require_shape("topk_ids", spec.routing_shape());
    spec.routing.kind = RoutingKind::kInt64Ids;
    spec.routing.data = pointer(call.admit_dense(routing, torch().int64).address());
    void* storage = pointer(address_of(
        call.allocate(torch().uint8, {call.group().plan_bytes(spec.routing, spec.options)})));
    call.launch(false,
                [&] { call.group().plan(spec.routing, spec.options, storage, call.stream()); });
  });
}

nb::tuple dispatch(Member& member, const nb::list& arrays, nb::handle route,
                   const nb::tuple& options, nb::handle values, const nb::tuple& quantising,
                   nb::handle defer, const nb::tuple& given_mode) {
  nb::tuple results;
  Call::make(member, [&](Call& call) {
    const Mode mode(given_mode);
    const DispatchRequest request(member, arrays, route, options, values, quantising);
    Dispatcher dispatcher(call, request, mode, is_true(defer));
    if (request.ids) {
      dispatcher.with_planning(*request.ids, table_of(options), mode);
    } else {
      dispatcher.on_plan(member, route, mode);
    }
    results = dispatcher.results();
  });
  return results;
}

}  // namespace fanfold
