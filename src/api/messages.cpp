// Sending, receiving and waiting.
#include "api/call.hpp"
#include "layout/datatype.hpp"

namespace gw {
namespace {

gpuwire_status empty_status() {
  return {GPUWIRE_SUCCESS, GPUWIRE_ANY_SOURCE, GPUWIRE_ANY_TAG, 0, Route{}.described()};
}

/// A receive's arguments with `receiving`, and otherwise a send's.
Buffer check_call(Session& session, const void* data, size_t size, int peer, int tag,
                  bool receiving) {
  session.messenger.check_address(peer, tag, receiving);
  return check_buffer(data, size, session.engine.gpus());
}

gpuwire_request post_send(gpuwire_context context, const void* data, size_t size, int dest,
                          int tag) {
  return locked(context, [&](Session& s) {
    return request_of(s.messenger.send(check_call(s, data, size, dest, tag, false), dest, tag));
  });
}

gpuwire_request post_receive(gpuwire_context context, void* data, size_t size, int source,
                             int tag) {
  return locked(context, [&](Session& s) {
    return request_of(
        s.messenger.receive(check_call(s, data, size, source, tag, true), source, tag));
  });
}

gpuwire_request post_typed(gpuwire_context context, const Typed& typed, int peer, int tag,
                           bool receiving) {
  return locked(context, [&](Session& s) {
    s.messenger.check_address(peer, tag, receiving);
    const Buffer buffer = check_typed_buffer(typed, s.engine.gpus());
    return request_of(receiving ? s.messenger.receive(buffer, peer, tag)
                                : s.messenger.send(buffer, peer, tag));
  });
}

/// Needs the lock. If the request is done, frees it and keeps its error unless there is one.
bool collect(gpuwire_request& request, gpuwire_status* status, std::optional<Error>& error) {
  gpuwire_status found;
  std::optional<Error> failure;
  if (request == nullptr) {
    found = empty_status();
  } else if (!reinterpret_cast<Pending*>(request)->collect(found, failure)) {
    return false;
  }
  if (status != nullptr) *status = found;
  if (failure && !error) error = std::move(failure);
  request = nullptr;
  return true;
}

/// For the blocking calls. A call that is refused leaves its result in the status too.
template <class Body>
gpuwire_result with_status(const char* call, gpuwire_status* status, const Body& body) {
  if (status != nullptr) *status = empty_status();
  const gpuwire_result result = guarded(call, body);
  if (status != nullptr) status->result = result;
  return result;
}

}  // namespace

void wait_all(std::span<gpuwire_request> requests, gpuwire_status* statuses) {
  std::optional<Error> error;
  size_t next = 0;
  poll_until([&] {
    while (next < requests.size() &&
           collect(requests[next], statuses == nullptr ? nullptr : statuses + next, error)) {
      ++next;
    }
    return next == requests.size();
  });
  if (error) throw Error{*error};
}

}  // namespace gw

using namespace gw;

gpuwire_result gpuwire_isend(gpuwire_context context, const void* buffer, size_t size, int dest,
                             int tag, gpuwire_request* request) {
  return guarded(__func__, [&] {
    required(request, "request") = nullptr;
    *request = post_send(context, buffer, size, dest, tag);
  });
}

gpuwire_result gpuwire_irecv(gpuwire_context context, void* buffer, size_t capacity, int source,
                             int tag, gpuwire_request* request) {
  return guarded(__func__, [&] {
    required(request, "request") = nullptr;
    *request = post_receive(context, buffer, capacity, source, tag);
  });
}

gpuwire_result gpuwire_isend_typed(gpuwire_context context, const void* buffer, size_t count,
                                   MPI_Datatype type, int dest, int tag, gpuwire_request* request) {
  return guarded(__func__, [&] {
    required(request, "request") = nullptr;
    *request = post_typed(context, {buffer, static_cast<MPI_Count>(count), type}, dest, tag, false);
  });
}

gpuwire_result gpuwire_irecv_typed(gpuwire_context context, void* buffer, size_t count,
                                   MPI_Datatype type, int source, int tag,
                                   gpuwire_request* request) {
  return guarded(__func__, [&] {
    required(request, "request") = nullptr;
    *request =
        post_typed(context, {buffer, static_cast<MPI_Count>(count), type}, source, tag, true);
  });
}

gpuwire_result gpuwire_send(gpuwire_context context, const void* buffer, size_t size, int dest,
                            int tag, gpuwire_status* status) {
  return with_status(__func__, status, [&] {
    gpuwire_request request = post_send(context, buffer, size, dest, tag);
    wait_all({&request, 1}, status);
  });
}

gpuwire_result gpuwire_recv(gpuwire_context context, void* buffer, size_t capacity, int source,
                            int tag, gpuwire_status* status) {
  return with_status(__func__, status, [&] {
    gpuwire_request request = post_receive(context, buffer, capacity, source, tag);
    wait_all({&request, 1}, status);
  });
}

gpuwire_result gpuwire_sendrecv(gpuwire_context context, const void* send_buffer, size_t size,
                                int dest, int send_tag, void* recv_buffer, size_t capacity,
                                int source, int recv_tag, gpuwire_status* status) {
  return with_status(__func__, status, [&] {
    auto requests = locked(context, [&](Session& s) {
      const Buffer out = check_call(s, send_buffer, size, dest, send_tag, false);
      const Buffer in = check_call(s, recv_buffer, capacity, source, recv_tag, true);
      return std::array{request_of(s.messenger.receive(in, source, recv_tag)),
                        request_of(s.messenger.send(out, dest, send_tag))};
    });
    std::array<gpuwire_status, 2> statuses{empty_status(), empty_status()};
    const auto error = error_of([&] { wait_all(requests, statuses.data()); });
    if (status != nullptr) *status = statuses[0];
    if (error) throw Error{*error};
  });
}

gpuwire_result gpuwire_test(gpuwire_request* request, int* done, gpuwire_status* status) {
  return guarded(__func__, [&] {
    required(done, "done") = 0;
    std::optional<Error> error;
    const ProgressLock lock;
    poll_all();
    *done = collect(required(request, "request"), status, error) ? 1 : 0;
    if (error) throw Error{*error};
  });
}

gpuwire_result gpuwire_wait(gpuwire_request* request, gpuwire_status* status) {
  return guarded(__func__, [&] { wait_all({&required(request, "request"), 1}, status); });
}

gpuwire_result gpuwire_waitall(size_t count, gpuwire_request* requests, gpuwire_status* statuses) {
  return guarded(__func__, [&] {
    if (count > 0) wait_all({&required(requests, "requests"), count}, statuses);
  });
}

gpuwire_result gpuwire_query_route(gpuwire_context context, const void* buffer, size_t size,
                                   int dest, gpuwire_memory dest_memory, gpuwire_route* route) {
  return guarded(__func__, [&] {
    required(route, "route") = locked(context, [&](Session& s) {
      const Buffer source = check_call(s, buffer, size, dest, 0, false);
      return s.engine.services().planner.predict(source, dest, checked(dest_memory)).described();
    });
  });
}
