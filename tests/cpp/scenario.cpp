#include "scenario.hpp"

#include <array>
#include <map>
#include <random>

#include "common/text.hpp"

namespace fanfold::tests {
namespace {

float value_of(int step, int owner, int token, int column) {
  return static_cast<float>((step * 7919 + owner * 613 + token * 31 + column) % 251 - 125);
}

float weight_of(int choice) { return static_cast<float>(choice % 3 + 1); }

bool has_bit(std::uint32_t bits, int rank) { return (bits >> rank % 32 & 1) != 0; }

}  // namespace

Scenario::Scenario(unsigned seed, const ScenarioSize& size) : inputs_(size.ranks) {
  std::mt19937 random(seed);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto some_ranks = [&] {
    return std::array<std::uint32_t, 3>{0, ~0U, static_cast<std::uint32_t>(random())}.at(below(3));
  };
  for (int step = 0; step < size.steps; ++step) {
    const int known = static_cast<int>(routings_.size());
    const int routing = below(2) == 0 ? known : below(known + 1);
    steps_.push_back({routing, 1 + below(size.most_width), below(4) > 0, below(2) == 0,
                      below(4) == 0, below(4) == 0, some_ranks(), some_ranks(),
                      size.lends ? some_ranks() : 0});
    if (routing < known) continue;

    Routed& routed = routings_.emplace_back(
        Routed{1 + below(4), size.ranks * (1 + below(2)), 1 + below(3), {}, {}, {}});
    const bool all_small = below(3) == 0;
    for (int rank = 0; rank < size.ranks; ++rank) {
      const int most = all_small || below(3) == 0 ? 3 : size.most_tokens;
      auto& ids =
          routed.ids.emplace_back(routed.num_tokens.emplace_back(below(most)) * routed.top_k);
      for (std::int32_t& id : ids) id = below(routed.num_experts + 1) - 1;
    }
    routed.sources.resize(size.ranks);
    for (int expert = 0; expert < routed.num_experts; ++expert) {
      std::vector<Source>& rows = routed.sources[expert / (routed.num_experts / size.ranks)];
      for (int owner = 0; owner < size.ranks; ++owner) {
        for (int i = 0; i < std::ssize(routed.ids[owner]); ++i) {
          if (routed.ids[owner][i] == expert) rows.push_back({owner, i / routed.top_k});
        }
      }
      while (rows.size() % routed.pad_multiple != 0) rows.push_back({-1, 0});
    }
  }
}

class Scenario::Player {
 public:
  Player(const Scenario& scenario, Group& group)
      : scenario_(scenario), group_(group), rank_(group.rank()) {}

  std::string play(int index) {
    const Step& step = scenario_.steps_[index];
    const Routed& routed = scenario_.routings_[step.routing];
    Array<float> x(std::size_t{1} * routed.num_tokens[rank_] * step.width);
    for (int i = 0; i < std::ssize(x); ++i)
      x[i] = value_of(index, rank_, i / step.width, i % step.width);
    Array<float> expected;
    for (const Source& source : routed.sources[rank_]) {
      for (int column = 0; column < step.width; ++column) {
        expected.push_back(source.owner < 0 ? 0
                                            : value_of(index, source.owner, source.token, column));
      }
    }
    if (dispatch(step, x, expected.size()) != expected) return "dispatch";
    if (!step.combines) return "";

    Array<float> weights(routed.ids[rank_].size() + 1);
    Array<float> sums(x.size());
    Array<float> dots(weights.size() - 1);
    for (int choice = 0; choice < std::ssize(dots); ++choice) {
      weights[choice] = step.weighted ? weight_of(choice) : 1;
      for (int column = 0; column < step.width && routed.ids[rank_][choice] >= 0; ++column) {
        const int i = choice / routed.top_k * step.width + column;
        sums[i] += weights[choice] * x[i];
        dots[choice] += x[i];
      }
    }
    if (combine(step, expected, weights, sums.size()) != sums) return "combine";
    if (step.differentiates && weight_gradients(step, expected, weights, x.size()) != dots)
      return "backward";
    return "";
  }

 private:
  static RowFormat format_of(const Step& step) {
    return {DType::kFloat32, std::int64_t{4} * step.width};
  }

  /// Makes a call on a copy of `given`, and spoils the copy as soon as the call lets go of it.
  template <class Call>
  Array<float> move(const Step& step, const Array<float>& given, std::size_t size, Call call) {
    Array<float>& input = scenario_.inputs_[rank_] = given;
    Array<float> output(size, -1000);
    const bool lends = has_bit(step.lends, rank_) && !input.empty();
    if (lends)
      group_.register_memory(std::vector<void*>(group_.domain_size(), input.data()),
                             std::ssize(input) * 4);
    call(Payload{format_of(step), input.data(), output.data()});
    group_.receive(nullptr);
    group_.check(nullptr);
    if (lends) group_.unregister_memory(input.data());
    std::ranges::fill(input, -2000);
    return output;
  }

  Array<float> dispatch(const Step& step, const Array<float>& x, std::size_t size) {
    const Routed& routed = scenario_.routings_[step.routing];
    return move(step, x, size, [&](const Payload& payload) {
      const Dispatch call{.payloads = {&payload, 1}, .defer = has_bit(step.defers, rank_)};
      if (plans_.contains(step.routing))
        return group_.dispatch(plans_.at(step.routing), call, nullptr);

      const Routing routing{RoutingKind::kInt32Ids, routed.ids[rank_].data(),
                            routed.num_tokens[rank_], routed.top_k, routed.num_experts};
      PlanOptions options{.pad_multiple = routed.pad_multiple};
      void* storage =
          storages_.emplace_back(group_.plan_bytes(routing, options), std::byte{0xFF}).data();
      if (has_bit(step.waits, rank_)) {
        plans_.emplace(step.routing,
                       group_.plan(routing, options, storage, nullptr, {call.payloads}));
        return group_.dispatch(plans_.at(step.routing), call, nullptr);
      }
      options.capacity = std::ssize(routed.sources[rank_]);
      plans_.emplace(step.routing, group_.dispatch(routing, options, storage, call, nullptr));
    });
  }

  Array<float> combine(const Step& step, const Array<float>& rows, const Array<float>& weights,
                       std::size_t size) {
    return move(step, rows, size, [&](const Payload& payload) {
      const Combine call{.payload = payload,
                         .weights = step.weighted ? weights.data() : nullptr,
                         .invariant = step.invariant,
                         .defer = has_bit(step.defers, rank_)};
      group_.combine(plans_.at(step.routing), call, nullptr);
    });
  }

  /// For a gradient of all ones.
  Array<float> weight_gradients(const Step& step, const Array<float>& rows,
                                const Array<float>& weights, std::size_t size) {
    Array<float> gradients(weights.size(), -1000);
    move(step, Array<float>(size, 1), rows.size(), [&](const Payload& payload) {
      group_.combine_backward(plans_.at(step.routing), payload, rows.data(),
                              {weights.data(), gradients.data()}, nullptr);
    });
    gradients.pop_back();
    return gradients;
  }

  const Scenario& scenario_;
  Group& group_;
  int rank_;
  std::map<int, Plan> plans_;
  std::vector<Array<std::byte>> storages_;
};

std::string Scenario::play(Group& group) const {
  Player player(*this, group);
  std::string first;
  // It plays to the end, so that no peer is left waiting.
  for (int step = 0; step < std::ssize(steps_); ++step) {
    const std::string wrong = player.play(step);
    if (first.empty() && !wrong.empty())
      first = concat("step ", step, ": a wrong ", wrong, " on rank ", group.rank());
  }
  return first;
}

}  // namespace fanfold::tests
