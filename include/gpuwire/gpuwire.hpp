// gpuwire for C++: owners for the handles of gpuwire.h, and exceptions for its result codes.
#ifndef GPUWIRE_GPUWIRE_HPP
#define GPUWIRE_GPUWIRE_HPP

#include <gpuwire/gpuwire.h>

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

namespace gpuwire {

using Status = gpuwire_status;
using Route = gpuwire_route;

class Error : public std::runtime_error {
 public:
  explicit Error(gpuwire_result result)
      : std::runtime_error{gpuwire_last_error()}, result_{result} {}
  gpuwire_result result() const noexcept { return result_; }

 private:
  gpuwire_result result_;
};

namespace detail {

inline void check(gpuwire_result result) {
  if (result != GPUWIRE_SUCCESS) throw Error{result};
}

/// A destructor cannot throw, so it prints its failure.
inline void report(gpuwire_result result) noexcept {
  if (result != GPUWIRE_SUCCESS) std::fprintf(stderr, "gpuwire: %s\n", gpuwire_last_error());
}

template <class Object, gpuwire_result (*destroy)(Object*)>
struct Destroy {
  void operator()(Object* handle) const noexcept { report(destroy(handle)); }
};

template <class Object, gpuwire_result (*destroy)(Object*)>
using Owner = std::unique_ptr<Object, Destroy<Object, destroy>>;

/// Calls a function whose last parameter points to its result.
template <class Result, class Function, class... Arguments>
Result get(Function function, Arguments... arguments) {
  Result result{};
  check(function(arguments..., &result));
  return result;
}

struct ReleaseBuffer {
  gpuwire_context context;
  gpuwire_result (*release)(gpuwire_context, void*);
  void operator()(void* buffer) const noexcept { report(release(context, buffer)); }
};

}  // namespace detail

/// Owns memory from Context::alloc. Must not outlive the context.
using Memory = std::unique_ptr<void, detail::ReleaseBuffer>;
/// Owns a registration, not the memory. Must outlive neither the memory nor the context.
using Registration = std::unique_ptr<void, detail::ReleaseBuffer>;

/// A transfer in flight. The destructor waits for it. Must not outlive the context.
class Request {
 public:
  Request() = default;
  explicit Request(gpuwire_request handle) noexcept : handle_{handle} {}

  /// Once this returns true, `status` is filled in.
  bool test(Status* status = nullptr) {
    gpuwire_request handle = release();
    int done = 0;
    const gpuwire_result result = gpuwire_test(&handle, &done, status);
    handle_.reset(handle);
    detail::check(result);
    return done != 0;
  }

  Status wait() {
    gpuwire_request handle = release();
    return detail::get<Status>(gpuwire_wait, &handle);
  }

  gpuwire_request release() noexcept { return handle_.release(); }

 private:
  struct Finish {
    void operator()(gpuwire_request handle) const noexcept {
      detail::report(gpuwire_wait(&handle, nullptr));
    }
  };
  std::unique_ptr<gpuwire_request_s, Finish> handle_;
};

namespace detail {

template <class Function, class... Arguments>
Request start(Function function, Arguments... arguments) {
  return Request{get<gpuwire_request>(function, arguments...)};
}

}  // namespace detail

/// Waits for every request and empties the vector; then throws the first failure, if any.
inline std::vector<Status> waitall(std::vector<Request>& requests) {
  std::vector<Status> statuses(requests.size());
  std::vector<gpuwire_request> handles;
  handles.reserve(requests.size());
  for (Request& request : requests) handles.push_back(request.release());
  requests.clear();
  detail::check(gpuwire_waitall(handles.size(), handles.data(), statuses.data()));
  return statuses;
}

/// Construction and destruction are collective.
class Context {
 public:
  explicit Context(MPI_Comm comm) {
    handle_.reset(detail::get<gpuwire_context>(gpuwire_context_create, comm));
  }

  gpuwire_context get() const noexcept { return handle_.get(); }

  [[nodiscard]] Memory alloc(size_t size, gpuwire_memory memory = GPUWIRE_MEMORY_DEVICE) const {
    void* buffer = nullptr;
    detail::check(gpuwire_alloc(get(), size, memory, &buffer));
    return Memory{buffer, {get(), gpuwire_free}};
  }

  [[nodiscard]] Registration register_buffer(void* buffer, size_t size) const {
    detail::check(gpuwire_register(get(), buffer, size));
    return Registration{buffer, {get(), gpuwire_deregister}};
  }

  Status send(const void* buffer, size_t size, int dest, int tag = 0) const {
    return detail::get<Status>(gpuwire_send, get(), buffer, size, dest, tag);
  }

  Status recv(void* buffer, size_t capacity, int source, int tag = 0) const {
    return detail::get<Status>(gpuwire_recv, get(), buffer, capacity, source, tag);
  }

  Status sendrecv(const void* send_buffer, size_t size, int dest, int send_tag, void* recv_buffer,
                  size_t capacity, int source, int recv_tag) const {
    return detail::get<Status>(gpuwire_sendrecv, get(), send_buffer, size, dest, send_tag,
                               recv_buffer, capacity, source, recv_tag);
  }

  [[nodiscard]] Request isend(const void* buffer, size_t size, int dest, int tag = 0) const {
    return detail::start(gpuwire_isend, get(), buffer, size, dest, tag);
  }

  [[nodiscard]] Request irecv(void* buffer, size_t capacity, int source, int tag = 0) const {
    return detail::start(gpuwire_irecv, get(), buffer, capacity, source, tag);
  }

  [[nodiscard]] Request isend_typed(const void* buffer, size_t count, MPI_Datatype type, int dest,
                                    int tag = 0) const {
    return detail::start(gpuwire_isend_typed, get(), buffer, count, type, dest, tag);
  }

  [[nodiscard]] Request irecv_typed(void* buffer, size_t count, MPI_Datatype type, int source,
                                    int tag = 0) const {
    return detail::start(gpuwire_irecv_typed, get(), buffer, count, type, source, tag);
  }

  Route query_route(const void* buffer, size_t size, int dest, gpuwire_memory dest_memory) const {
    return detail::get<Route>(gpuwire_query_route, get(), buffer, size, dest, dest_memory);
  }

  uint64_t counter(const char* name) const {
    return detail::get<uint64_t>(gpuwire_get_counter, get(), name);
  }

 private:
  detail::Owner<gpuwire_context_s, gpuwire_context_destroy> handle_;
};

}  // namespace gpuwire
#endif
