// A round trip through the C++ interface, with all ranks in this process, on the CPU.
#include <array>
#include <cstdlib>
#include <fanfold/fanfold.hpp>
#include <future>
#include <iostream>
#include <vector>

namespace {

bool round_trip(fanfold::Group& group) {
  // Two tokens of three elements, with two choices each among four experts.
  const std::array<float, 6> x{1, 2, 3, 4, 5, 6};
  const std::array<std::int32_t, 4> ids{0, 3, 2, -1};
  const std::array<float, 4> weights{0.5, 0.5, 2, 0};
  const fanfold::RowFormat format{fanfold::DType::kFloat32, 3 * sizeof(float)};

  const fanfold::Routing routing{fanfold::RoutingKind::kInt32Ids, ids.data(), 2, 2, 4};
  std::vector<std::byte> storage(group.plan_bytes(routing, {}));
  const fanfold::Plan plan = group.plan(routing, {}, storage.data(), nullptr);

  std::vector<float> rows(3 * plan.num_rows());
  const std::array payloads{fanfold::Payload{format, x.data(), rows.data()}};
  group.dispatch(plan, {payloads}, nullptr);

  std::array<float, 6> y{};
  group.combine(plan, {{format, rows.data(), y.data()}, weights.data()}, nullptr);
  return y == std::array<float, 6>{1, 2, 3, 8, 10, 12};
}

}  // namespace

int main() {
  std::vector<fanfold::Group> groups = fanfold::Group::local(2, {});
  auto other = std::async(std::launch::async, round_trip, std::ref(groups[1]));
  const bool is_exact = round_trip(groups[0]) && other.get();
  std::cout << (is_exact ? "the round trip is exact\n" : "the round trip is WRONG\n");
  return is_exact ? EXIT_SUCCESS : EXIT_FAILURE;
}
