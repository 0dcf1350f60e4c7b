// Any call that moves rows, in one form.
#pragma once

#include <span>

#include "fanfold/payload.hpp"
#include "protocol/core/call.hpp"

namespace fanfold {

struct Exchange {
  protocol::Operation operation;
  std::span<const Payload> payloads;
  Values values = {};
  Quantise quantise = {};
  const float* weights = nullptr;
  std::array<const void*, kMaxAddends> addends = {};
  bool invariant = false;
  bool defer = false;
  bool zero_unused = false;
  const void* forward_rows = nullptr;
  Lineage lineage = {};

  static Exchange of(const Dispatch& call) {
    return {.operation = protocol::Operation::kFanOut,
            .payloads = call.payloads,
            .values = call.values,
            .quantise = call.quantise,
            .defer = call.defer,
            .zero_unused = call.zero_unused,
            .lineage = call.lineage};
  }

  static Exchange of(const Combine& call) {
    return {.operation = protocol::Operation::kFold,
            .payloads = {&call.payload, 1},
            .values = call.values,
            .weights = call.weights,
            .addends = call.addends,
            .invariant = call.invariant,
            .defer = call.defer,
            .lineage = call.lineage};
  }

  [[nodiscard]] bool folds() const { return operation == protocol::Operation::kFold; }
  [[nodiscard]] bool quantises() const { return quantise.format != Quantisation::kNone; }
};

}  // namespace fanfold
