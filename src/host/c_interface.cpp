#include <algorithm>
#include <functional>
#include <string>

#include "common/text.hpp"
#include "fanfold/errors.hpp"
#include "host/c_handles.hpp"

namespace fanfold {
namespace {

static_assert(FANFOLD_BYTES == static_cast<int>(DType::kBytes) &&
              FANFOLD_BFLOAT16 == static_cast<int>(DType::kBFloat16) &&
              FANFOLD_FLOAT16 == static_cast<int>(DType::kFloat16) &&
              FANFOLD_FLOAT32 == static_cast<int>(DType::kFloat32));

thread_local std::string last_error;

template <class Kind>
bool is(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

fanfold_status status_of(const std::exception& error) {
  if (is<std::invalid_argument>(error)) return FANFOLD_INVALID_ARGUMENT;
  if (is<RoutingError>(error)) return FANFOLD_ROUTING_ERROR;
  if (is<MismatchError>(error)) return FANFOLD_MISMATCH_ERROR;
  if (is<CapacityError>(error)) return FANFOLD_CAPACITY_ERROR;
  return is<PeerTimeout>(error) ? FANFOLD_PEER_TIMEOUT : FANFOLD_ERROR;
}

template <class Action>
fanfold_status with_status(Action action) {
  try {
    action();
    return FANFOLD_OK;
  } catch (const std::exception& error) {
    last_error = error.what();
    return status_of(error);
  }
}

template <class T>
T& given(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is a null pointer");
  return *pointer;
}

/// Translates the arguments of a collective call, which counts as refused if they are wrong.
template <class Translate>
auto translated(fanfold_group* group, void* stream, Translate translate) {
  Group& ours = given(group, "the group");
  try {
    return translate();
  } catch (const std::invalid_argument&) {
    ours.reject(static_cast<Stream>(stream));
    throw;
  }
}

GroupOptions options_of(const fanfold_group_options& from) {
  require(from.size == 0 || from.size >= sizeof(from), "the options' size is ", from.size,
          "; it must be sizeof(fanfold_group_options)");
  const std::span bytes(reinterpret_cast<const char*>(&from), std::max(from.size, sizeof(from)));
  require(std::ranges::all_of(bytes.subspan(sizeof(from)), std::logical_not()),
          "the options set a field of a newer fanfold than this one");
  GroupOptions options;
  if (from.device != FANFOLD_CPU) options.gpu = from.device;
  if (from.sms != 0) options.sms = from.sms;
  if (from.timeout_seconds != 0)
    options.timeout = std::chrono::duration<double>(from.timeout_seconds);
  if (from.window_bytes != 0) options.window_bytes = from.window_bytes;
  if (from.domain_size != 0) options.domain_size = from.domain_size;
  return options;
}

std::pair<Routing, PlanOptions> planning_of(const fanfold_routing* routing) {
  const fanfold_routing& from = given(routing, "the routing");
  require(from.id_bytes == 4 || from.id_bytes == 8, "id_bytes is ", from.id_bytes,
          "; it must be 4 or 8");
  PlanOptions options;
  if (from.pad_multiple != 0) options.pad_multiple = from.pad_multiple;
  if (from.has_capacity != 0) options.capacity = from.capacity;
  return {{from.id_bytes == 4 ? RoutingKind::kInt32Ids : RoutingKind::kInt64Ids, from.ids,
           from.num_tokens, from.top_k, from.num_experts},
          options};
}

RowFormat format_of(const fanfold_plan* plan, int dtype, std::int64_t width) {
  given(plan, "the plan");
  require(dtype >= FANFOLD_BYTES && dtype <= FANFOLD_FLOAT32, "there is no dtype ", dtype);
  require(width >= 0 && width <= kMaxRowBytes, "the width is ", width, "; a row has up to ",
          kMaxRowBytes, " bytes");
  return {static_cast<DType>(dtype), width * dtype_bytes(static_cast<DType>(dtype))};
}

}  // namespace
}  // namespace fanfold

using namespace fanfold;

const char* fanfold_last_error() { return last_error.c_str(); }

fanfold_status fanfold_group_create(int rank, int num_ranks, fanfold_all_gather all_gather,
                                    void* context, const fanfold_group_options* options,
                                    fanfold_group** group) {
  return with_status([&] {
    fanfold_group*& result = given(group, "the place for the group") = nullptr;
    given(all_gather, "all_gather");
    const auto gather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
      if (const int code = all_gather(mine.data(), all.data(), mine.size(), context); code != 0) {
        throw Error(concat("the all-gather returned ", code));
      }
    };
    result =
        new fanfold_group{{{rank, num_ranks, gather}, options_of(given(options, "the options"))}};
  });
}

fanfold_status fanfold_group_check(fanfold_group* group, void* stream) {
  return with_status([&] { given(group, "the group").check(static_cast<Stream>(stream)); });
}

void fanfold_group_destroy(fanfold_group* group) { delete group; }

fanfold_status fanfold_plan_bytes(fanfold_group* group, const fanfold_routing* routing,
                                  int64_t* num_bytes) {
  return with_status([&] {
    // The planning that was to follow will not.
    translated(group, nullptr, [&] {
      const auto [ids, options] = planning_of(routing);
      given(num_bytes, "the place for the size") = group->plan_bytes(ids, options);
    });
  });
}

fanfold_status fanfold_plan_create(fanfold_group* group, const fanfold_routing* routing,
                                   void* storage, void* stream, fanfold_plan** plan) {
  return with_status([&] {
    const auto [ids, options] = translated(group, stream, [&] {
      given(plan, "the place for the plan") = nullptr;
      return planning_of(routing);
    });
    *plan = new fanfold_plan{group->plan(ids, options, storage, static_cast<Stream>(stream))};
  });
}

int64_t fanfold_plan_num_rows(const fanfold_plan* plan) {
  int64_t num_rows = -1;
  with_status([&] { num_rows = given(plan, "the plan").num_rows(); });
  return num_rows;
}

const int64_t* fanfold_plan_tokens_per_expert(const fanfold_plan* plan) {
  const int64_t* counts = nullptr;
  with_status([&] { counts = given(plan, "the plan").tokens_per_expert(); });
  return counts;
}

const int32_t* fanfold_plan_offsets(const fanfold_plan* plan) {
  const int32_t* offsets = nullptr;
  with_status([&] { offsets = given(plan, "the plan").offsets(); });
  return offsets;
}

void fanfold_plan_destroy(fanfold_plan* plan) { delete plan; }

fanfold_status fanfold_dispatch(fanfold_group* group, const fanfold_plan* plan, fanfold_dtype dtype,
                                int64_t width, const void* tokens, void* rows, void* stream) {
  return with_status([&] {
    const Payload payload{translated(group, stream, [&] { return format_of(plan, dtype, width); }),
                          tokens, rows};
    group->dispatch(*plan, {{&payload, 1}}, static_cast<Stream>(stream));
  });
}

fanfold_status fanfold_combine(fanfold_group* group, const fanfold_plan* plan, fanfold_dtype dtype,
                               int64_t width, const void* rows, const float* weights, void* tokens,
                               void* stream) {
  return with_status([&] {
    const Payload payload{translated(group, stream, [&] { return format_of(plan, dtype, width); }),
                          rows, tokens};
    group->combine(*plan, {payload, weights}, static_cast<Stream>(stream));
  });
}
