#include "internode/sendrecv/send_counts.hpp"

#include <algorithm>
#include <iterator>

namespace fanfold::net {

SendCounts::SendCounts(const Topology& topology, const protocol::PlanSummary& summary,
                       std::span<const protocol::Route> routes, int per_token)
    : serial_(summary.call),
      top_k_(summary.top_k),
      of_choices_(topology.num_domains()),
      distinct_(topology.num_domains()) {
  for (int i = 0; i < std::ssize(routes); ++i) {
    if (routes[i].rank < 0) continue;
    of_choices_[routes[i].rank / topology.domain_size].push_back(i / per_token);
  }
  for (int domain = 0; domain < topology.num_domains(); ++domain) {
    std::ranges::unique_copy(of_choices_[domain], std::back_inserter(distinct_[domain]));
  }
}

int SendCounts::entries(bool by_choice, int domain, std::int64_t first, std::int64_t end) const {
  const std::vector<std::int32_t>& all = tokens(by_choice)[domain];
  return static_cast<int>(std::ranges::lower_bound(all, end) -
                          std::ranges::lower_bound(all, first));
}

int SendCounts::most_entries(bool by_choice) const {
  std::size_t most = 0;
  for (const auto& all : tokens(by_choice)) most = std::max(most, all.size());
  return static_cast<int>(most);
}

int SendCounts::tokens_that_fit(bool by_choice, int entries) const {
  int fewest = INT32_MAX;
  for (const auto& all : tokens(by_choice)) {
    for (std::size_t i = entries; i < all.size(); ++i) {
      fewest = std::min(fewest, all[i] - all[i - entries]);
    }
  }
  return fewest;
}

}  // namespace fanfold::net
