// A wrong argument that one rank can see alone is a std::invalid_argument. All else is an Error.
#pragma once

#include <stdexcept>

namespace fanfold {

/// Thrown as itself when the platform fails: no usable GPU, no shared memory, a closed group.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Each error below reaches every rank and ends the group.

/// A token names an expert that does not exist.
class RoutingError : public Error {
 public:
  using Error::Error;
};

/// Ranks disagree about a call.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank receives more rows than it has room for.
class CapacityError : public Error {
 public:
  using Error::Error;
};

/// A global scale that lies on the device is not positive and finite.
class ScaleError : public Error {
 public:
  using Error::Error;
};

/// A rank stopped taking part.
class PeerTimeout : public Error {
 public:
  using Error::Error;
};

}  // namespace fanfold
