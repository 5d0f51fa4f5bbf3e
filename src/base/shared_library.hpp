#pragma once

#include <dlfcn.h>

#include <string>

#include "base/error.hpp"

namespace gw {

/// A library loaded at run time, so that one build starts on machines without it.
/// It is never unloaded: the CUDA driver and UCX leave threads and hooks behind.
class SharedLibrary {
 public:
  explicit SharedLibrary(const char* name) : name_{name}, handle_{dlopen(name, RTLD_NOW)} {
    if (handle_ == nullptr) throw Error{GPUWIRE_ERR_UNSUPPORTED, dlerror()};
  }

  /// Leaves `function` null if the library lacks it.
  template <class Function>
  void bind_if_present(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
  }

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    bind_if_present(function, symbol);
    if (function == nullptr) {
      throw Error{GPUWIRE_ERR_UNSUPPORTED, name_, " is too old: it lacks ", symbol};
    }
  }

 private:
  const char* name_;
  void* handle_;
};

}  // namespace gw

// For tables of functions typed from the real header. A header may map a name to a versioned
// symbol (cuMemAlloc to cuMemAlloc_v2), so the name is expanded before it is quoted.
#define GW_QUOTE(name) #name
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declarator.
#define GW_DECLARE_FUNCTION(name) decltype(&::name) name = nullptr;
#define GW_BIND_FUNCTION(name) library.bind(name, GW_QUOTE(name));
