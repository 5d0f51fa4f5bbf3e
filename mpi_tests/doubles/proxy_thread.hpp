#pragma once

#include <pthread.h>

#include <array>
#include <string_view>

namespace emulated {

inline bool is_proxy_thread() {
  thread_local const bool is = [] {
    std::array<char, 16> name{};
    return pthread_getname_np(pthread_self(), name.data(), name.size()) == 0 &&
           std::string_view{name.data()} == "gpuwire-proxy";
  }();
  return is;
}

}  // namespace emulated
