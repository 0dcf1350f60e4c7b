#include <algorithm>
#include <array>

#include "fanfold/payload.hpp"

namespace fanfold {
namespace {

struct Description {
  std::string_view name;
  int num_bytes;
};

/// In the order of the enumeration.
constexpr auto kDTypes = std::to_array<Description>({{"bytes", 1},
                                                     {"bfloat16", 2},
                                                     {"float16", 2},
                                                     {"float32", 4},
                                                     {"float64", 8},
                                                     {"float8_e4m3fn", 1},
                                                     {"float8_e5m2", 1},
                                                     {"float8_e8m0fnu", 1},
                                                     {"float4_e2m1fn_x2", 1},
                                                     {"bool", 1},
                                                     {"int8", 1},
                                                     {"int16", 2},
                                                     {"int32", 4},
                                                     {"int64", 8},
                                                     {"uint8", 1},
                                                     {"uint16", 2},
                                                     {"uint32", 4},
                                                     {"uint64", 8},
                                                     {"complex64", 8},
                                                     {"complex128", 16},
                                                     {"complex32", 4},
                                                     {"float8_e4m3fnuz", 1},
                                                     {"float8_e5m2fnuz", 1}});
static_assert(kDTypes.size() == static_cast<std::size_t>(DType::kFloat8E5M2Fnuz) + 1);

}  // namespace

std::string_view dtype_name(DType dtype) {
  return kDTypes.at(static_cast<std::size_t>(dtype)).name;
}

int dtype_bytes(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).num_bytes; }

DType dtype_from_name(std::string_view name) {
  const auto* found = std::ranges::find(kDTypes, name, &Description::name);
  return found == kDTypes.end() ? DType::kBytes : static_cast<DType>(found - kDTypes.begin());
}

}  // namespace fanfold
