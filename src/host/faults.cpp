#include "host/faults.hpp"

#include <array>
#include <bit>
#include <string>
#include <vector>

#include "common/text.hpp"
#include "fanfold/errors.hpp"
#include "internode/sendrecv/link.hpp"
#include "protocol/core/call.hpp"

namespace fanfold {
namespace {

using protocol::Fault;
using protocol::FaultKind;

// A format field is | type id: 16 bits | dtype + 1: 8 bits | row bytes: 40 bits |.
constexpr int kTypeIdShift = 48;
constexpr int kDTypeShift = 40;

std::string describe_format(std::uint64_t field) {
  if (field == 0) return "no array";
  const auto dtype = static_cast<DType>((field >> kDTypeShift & 0xFF) - 1);
  const std::uint64_t row_bytes = field & ((std::uint64_t{1} << kDTypeShift) - 1);
  const std::uint64_t type_id = field >> kTypeIdShift;
  return concat(dtype_name(dtype), type_id == 0 ? "" : concat(" (type ", type_id, ")"),
                " rows of width ", row_bytes / dtype_bytes(dtype), " (", row_bytes, " bytes)");
}

std::string describe_lineage(std::uint64_t field) {
  const std::uint64_t number = field >> protocol::kLineageArrayBits;
  const std::uint64_t array = field & ((1U << protocol::kLineageArrayBits) - 1);
  if (array == 0)
    return number == 0 ? "a forward call" : concat("the forward call of layer ", number);
  return concat("the gradient of array ", array - 1, " of ",
                number == 0 ? "the dispatch that made the plan" : concat("call ", number));
}

std::string describe_operation(std::uint64_t field) {
  switch (static_cast<protocol::Operation>(field)) {
    case protocol::Operation::kPlan:
      return "dispatch with new routing";
    case protocol::Operation::kFanOut:
      return "dispatch with a plan";
    case protocol::Operation::kFold:
      return "combine";
    default:
      return "the backward pass of a weighted combine";
  }
}

std::string describe_quantisation(std::uint64_t field) {
  const std::string name =
      std::array{"none", "fp8", "fp8-pow2", "fp8-ue8m0", "mxfp8", "nvfp4"}.at(field & 0xFF);
  const auto global_scale = std::bit_cast<float>(static_cast<std::uint32_t>(field >> 32));
  return field >> 32 == 0 ? name : concat(name, " with a global scale of ", global_scale);
}

std::string rejected(int rank) {
  return concat("rank ", rank,
                " refused a call that other ranks made; its own error has the cause");
}

std::string describe_mismatch(const Fault& fault) {
  const int rank = fault.finder;
  const auto differ = [&](const auto& what, auto describe) {
    return concat("ranks disagree on ", what, ": rank ", rank, " has ", describe(fault.values[0]),
                  " and rank ", fault.peer, " has ", describe(fault.values[1]));
  };
  const auto number = [](std::uint64_t field) { return field; };
  switch (fault.detail) {
    case protocol::kRejectionsField:
      return rejected(fault.values[0] > fault.values[1] ? rank : fault.peer);
    case protocol::kOperationField:
      return differ("the operation", describe_operation);
    case protocol::kExpertsField:
      return differ("num_experts", number);
    case protocol::kPadMultipleField:
      return differ("pad_multiple", number);
    case protocol::kLayoutField:
      return differ("the layout", [](std::uint64_t layout) {
        return std::array{"expert", "token", "strided"}.at(layout);
      });
    case protocol::kPlacementField:
      return differ("the placement", [](std::uint64_t print) {
        return print == 0 ? "none" : concat("table ", std::hex, print);
      });
    case protocol::kLineageField:
      return differ(
          "the layer or the backward pass (all must run the same layers, and need gradients for "
          "the same tensors)",
          describe_lineage);
    case protocol::kRowRoutingField:
      return differ(
          "the routing's kind or top-k, which sizes the layout by token before a call with a "
          "capacity has heard from its peers",
          describe_format);
    case protocol::kInvariantField:
      return differ("invariant", [](std::uint64_t set) { return set != 0 ? "true" : "false"; });
    case protocol::kQuantisationField:
      return differ("the quantisation", describe_quantisation);
    case protocol::kRingPitchField:
      return differ("top-k, which an invariant sum of very wide rows needs them to share",
                    [](std::uint64_t bytes) { return concat("room for ", bytes, " bytes"); });
    case protocol::kPlanField:
      return differ("the plan", [](std::uint64_t call) { return concat("that of call ", call); });
    default:
      return differ(
          concat("the dtype or hidden size of array ", fault.detail - protocol::kFirstFormatField),
          describe_format);
  }
}

std::string describe_timeout(const Fault& fault, const Reporter& reporter) {
  std::string text = concat("rank ", fault.peer, " did not answer in time (the timeout on rank ",
                            reporter.topology.rank, " is ", reporter.timeout_seconds, " s)");
  std::string others;
  const int domain_size = reporter.topology.domain_size;
  for (int place = 0; place < domain_size; ++place) {
    const int peer = fault.finder / domain_size * domain_size + place;
    if (peer != fault.peer && (fault.values.at(place / 64) >> place % 64 & 1) != 0) {
      others += concat(others.empty() ? "; also silent: " : ", ", peer);
    }
  }
  return concat(text, others, "; it has stopped, or makes other calls, or needs a longer timeout",
                reporter.is_local ? "; local ranks need a thread each, as fanfold.run gives" : "");
}

/// The network does not always say which connection broke, but it was one to a neighbour.
std::vector<int> suspects_of(const Fault& fault, const Reporter& reporter) {
  if (fault.peer != protocol::kUnknownRank) return {fault.peer};
  if (!reporter.missing.empty()) return {reporter.missing.begin(), reporter.missing.end()};
  return net::neighbours_of(
      {fault.finder, reporter.topology.num_ranks, reporter.topology.domain_size});
}

std::string describe_unreachable(const Fault& fault, const Reporter& reporter) {
  const std::vector<int> suspects = suspects_of(fault, reporter);
  std::string ranks;
  for (const int peer : suspects) ranks += concat(ranks.empty() ? "" : ", ", peer);
  return concat(suspects.size() == 1 ? "rank " : "one of ranks ", ranks,
                " cannot be reached over the network from rank ", fault.finder,
                " (the timeout on rank ", reporter.topology.rank, " is ", reporter.timeout_seconds,
                " s); the link is down, or that rank or one that it waited for has stopped, makes "
                "other calls or needs a longer timeout");
}

}  // namespace

std::uint64_t format_field(RowFormat format) {
  return std::uint64_t{format.type_id} << kTypeIdShift |
         (static_cast<std::uint64_t>(format.dtype) + 1) << kDTypeShift |
         static_cast<std::uint64_t>(format.row_bytes);
}

void throw_fault(const Fault& fault, const Reporter& reporter) {
  switch (fault.kind) {
    case FaultKind::kMismatch:
      throw MismatchError(describe_mismatch(fault));
    case FaultKind::kRejected:
      throw MismatchError(rejected(fault.peer));
    case FaultKind::kMissingValues:
      throw MismatchError(
          concat("rank ", fault.peer, " passed no values, and another rank expects them"));
    case FaultKind::kBadId:
      throw RoutingError(concat("rank ", fault.peer, ", token ", fault.detail, " has expert id ",
                                static_cast<std::int64_t>(fault.values[0]), "; ids run from 0 to ",
                                fault.values[1] - 1, ", and -1 means no expert"));
    case FaultKind::kTooManyChoices:
      throw RoutingError(concat("rank ", fault.peer, ", token ", fault.detail, " chose more than ",
                                kMaxTopK, " experts, which is the limit"));
    case FaultKind::kBadScale:
      throw ScaleError(concat("rank ", fault.peer, " has a global_scale of ",
                              std::bit_cast<float>(static_cast<std::uint32_t>(fault.values[0])),
                              "; it must be positive and finite"));
    case FaultKind::kSplitCapture:
      throw MismatchError(concat("rank ", fault.peer,
                                 " captured the send of a deferred call without its receive; call "
                                 "receive before the capture ends"));
    case FaultKind::kOverflow:
      throw CapacityError(concat(
          "rank ", fault.peer, " needs ", fault.values[0],
          fault.detail != 0 ? " rows for one expert" : " rows", " but its capacity is ",
          fault.values[1],
          fault.values[1] == kMaxRows
              ? ", which is the limit; send fewer tokens in one call"
              : "; raise it, drop what does not fit, or leave it out to get the rows needed"));
    case FaultKind::kNotDirect:
      throw MismatchError(
          "in a group that masks, all ranks must use the same top-k and all or none pass weights, "
          "and every rank's batch must fit the window");
    case FaultKind::kTimeout:
      throw PeerTimeout(describe_timeout(fault, reporter));
    case FaultKind::kCancelled:
      throw PeerTimeout(concat("rank ", fault.peer, " was interrupted"));
    case FaultKind::kUnreachable:
      throw PeerTimeout(describe_unreachable(fault, reporter));
    case FaultKind::kOutOfStep:
      throw MismatchError(concat("ranks ", fault.finder, " and ", fault.peer,
                                 " are in different calls; across domains, all ranks must replay "
                                 "the graphs that they captured together"));
    case FaultKind::kOverlap:
    case FaultKind::kRelayed:
    case FaultKind::kNone:
      break;
  }
  throw MismatchError(concat("rank ", fault.peer, " ran two calls of one group at once; replay a ",
                             "graph only in stream order with the group's other calls"));
}

}  // namespace fanfold
