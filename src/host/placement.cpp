#include <algorithm>
#include <numeric>

#include "common/text.hpp"
#include "fanfold/limits.hpp"
#include "fanfold/plan.hpp"

namespace fanfold {

PlacementTable placement_table(std::span<const std::int64_t> slots, std::int64_t num_experts) {
  require(num_experts >= 1 && num_experts <= std::ssize(slots) && std::ssize(slots) <= kMaxExperts,
          "there are ", slots.size(), " slots for ", num_experts,
          " experts; every expert needs one, and ", kMaxExperts, " are the most");
  // Empty slots go to one more expert, which nobody chooses.
  const auto key_of = [&](std::int32_t slot) {
    return slots[slot] < 0 ? num_experts : slots[slot];
  };
  std::vector<std::int32_t> words(num_experts + 2);
  // FNV-1a, which gives the same on every machine.
  std::uint64_t fingerprint = 0xCBF29CE484222325;
  for (std::int32_t slot = 0; slot < std::ssize(slots); ++slot) {
    require(slots[slot] >= -1 && slots[slot] < num_experts, "slot ", slot, " holds expert ",
            slots[slot], "; experts run from 0 to ", num_experts - 1, ", and -1 means empty");
    ++words[key_of(slot) + 1];
    fingerprint = (fingerprint ^ static_cast<std::uint64_t>(key_of(slot))) * 0x100000001B3;
  }
  for (std::int64_t expert = 0; expert < num_experts; ++expert) {
    require(words[expert + 1] > 0, "expert ", expert, " has no slot");
  }
  std::partial_sum(words.begin(), words.end(), words.begin());

  std::vector<std::int32_t> by_expert(slots.size());
  std::iota(by_expert.begin(), by_expert.end(), 0);
  std::ranges::stable_sort(by_expert, {}, key_of);
  words.insert(words.end(), by_expert.begin(), by_expert.end());
  return {words, fingerprint};
}

}  // namespace fanfold
