// Functions of NVIDIA's libraries that are found at run time, so that fanfold loads without them.
#pragma once

#include <dlfcn.h>

#include <string>

#include "fanfold/errors.hpp"

namespace fanfold::gpu {

template <class Signature>
using Function = Signature*;

/// Stays loaded. If the process already has a library of that name, it is that one.
class Library {
 public:
  struct Symbol {
    void* address;

    template <class Signature>
    operator Function<Signature>() const {
      return reinterpret_cast<Function<Signature>>(address);
    }
  };

  /// `need` begins the error if the library or a function is missing.
  Library(const char* name, const char* need)
      : need_(need), handle_(found(dlopen(name, RTLD_NOW))) {}

  Symbol operator[](const char* function) const { return {found(dlsym(handle_, function))}; }
  /// Null if this version of the library lacks it.
  [[nodiscard]] Symbol if_any(const char* function) const { return {dlsym(handle_, function)}; }

 private:
  void* found(void* address) const {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread
    if (address == nullptr) throw Error(std::string(need_) + ": " + dlerror());
    return address;
  }

  const char* need_;
  void* handle_;
};

}  // namespace fanfold::gpu
