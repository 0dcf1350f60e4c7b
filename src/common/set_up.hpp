// Collective steps of set-up that may fail without ending it.
#pragma once

#include <functional>
#include <string>

#include "fanfold/bootstrap.hpp"

namespace fanfold {

/// The text of the first rank that has one.
std::string first_complaint(const Bootstrap& bootstrap, const std::string& mine);

/// Runs steps that fail on all ranks or none, and gives the cause. If the all-gather itself fails,
/// the ranks are out of step, and it throws.
std::string failure_of(const Bootstrap& bootstrap,
                       const std::function<void(const Bootstrap&)>& steps);

}  // namespace fanfold
