// Queues, plans, reducers and channels.
#include "api/call.hpp"
#include "collective/reducer.hpp"
#include "stream/channel.hpp"
#include "stream/halo.hpp"
#include "stream/plan.hpp"
#include "stream/queue.hpp"

namespace gw {

/// The state owns the object, so that MPI_Finalize can close it.
template <class T>
struct Handle {
  gpuwire_context context;
  std::weak_ptr<T> object;
};

}  // namespace gw

struct gpuwire_queue_s : gw::Handle<gw::Queue> {};
struct gpuwire_plan_s : gw::Handle<gw::Plan> {};
struct gpuwire_reducer_s : gw::Handle<gw::Reducer> {};
struct gpuwire_channel_s : gw::Handle<gw::Channel> {};

namespace gw {
namespace {

template <class T>
std::shared_ptr<T> object_of(Handle<T>* handle) {
  if (auto object = required(handle, "handle").object.lock()) return object;
  throw Error{GPUWIRE_ERR_ARGUMENT, "its context has been closed."};
}

template <class T, class Opaque, class... Arguments>
void create(gpuwire_context context, Opaque** result, const Arguments&... arguments) {
  required(result, "handle") = nullptr;
  Context& state = open_context(context);
  if (!state.proxy) state.proxy.emplace();
  auto object = std::make_shared<T>(state.session, *state.proxy, arguments...);
  state.channel_sets.emplace_back(object, &object->channels());
  *result = new Opaque{{context, object}};
}

template <class Opaque>
void destroy(Opaque* handle) {
  const std::unique_ptr<Opaque> owner{handle};
  const auto object = handle != nullptr ? handle->object.lock() : nullptr;
  if (!object) return;
  open_context(handle->context).channel_sets.remove_if([&](const auto& p) {
    return p.get() == &object->channels();
  });
  object->channels().close();
}

template <class T>
std::span<const T> list_of(const T* items, size_t count) {
  return {count > 0 ? &required(items, "list") : nullptr, count};
}

}  // namespace
}  // namespace gw

using namespace gw;

gpuwire_result gpuwire_queue_create(gpuwire_context context, size_t count, const int* peers,
                                    gpuwire_queue* queue) {
  return guarded(__func__, [&] { create<Queue>(context, queue, list_of(peers, count)); });
}

gpuwire_result gpuwire_queue_destroy(gpuwire_queue queue) {
  return guarded(__func__, [&] { destroy(queue); });
}

gpuwire_result gpuwire_queue_send(gpuwire_queue queue, const void* buffer, size_t size, int dest,
                                  gpuwire_stream stream) {
  const gpuwire_transfer transfer{GPUWIRE_SEND, dest, pointer_to(address_of(buffer)), size};
  return guarded(__func__, [&] { object_of(queue)->enqueue({&transfer, 1}, stream); });
}

gpuwire_result gpuwire_queue_recv(gpuwire_queue queue, void* buffer, size_t size, int source,
                                  gpuwire_stream stream) {
  const gpuwire_transfer transfer{GPUWIRE_RECEIVE, source, buffer, size};
  return guarded(__func__, [&] { object_of(queue)->enqueue({&transfer, 1}, stream); });
}

gpuwire_result gpuwire_queue_group(gpuwire_queue queue, size_t count,
                                   const gpuwire_transfer* transfers, gpuwire_stream stream) {
  return guarded(__func__, [&] { object_of(queue)->enqueue(list_of(transfers, count), stream); });
}

gpuwire_result gpuwire_queue_check(gpuwire_queue queue) {
  return guarded(__func__, [&] { object_of(queue)->channels().check(); });
}

gpuwire_result gpuwire_queue_route(gpuwire_queue queue, int peer, gpuwire_route* route) {
  return guarded(__func__, [&] {
    required(route, "route") = object_of(queue)->channels().peer(peer).route.described();
  });
}

gpuwire_result gpuwire_plan_create(gpuwire_context context, size_t count,
                                   const gpuwire_piece* pieces, gpuwire_plan* plan) {
  return guarded(__func__, [&] {
    create<Plan>(context, plan, [&] {
      const auto list = list_of(pieces, count);
      return std::vector(list.begin(), list.end());
    });
  });
}

gpuwire_result gpuwire_plan_create_halo(gpuwire_context context, MPI_Comm cartesian,
                                        const gpuwire_grid* grid, gpuwire_plan* plan) {
  return guarded(__func__, [&] {
    std::optional<Halo> halo;
    create<Plan>(context, plan, [&] {
      return halo
          .emplace(cartesian, open_context(context).session.comm().get(), required(grid, "grid"))
          .pieces();
    });
  });
}

gpuwire_result gpuwire_plan_destroy(gpuwire_plan plan) {
  return guarded(__func__, [&] { destroy(plan); });
}

gpuwire_result gpuwire_plan_start(gpuwire_plan plan, gpuwire_stream stream) {
  return guarded(__func__, [&] { object_of(plan)->start(stream); });
}

gpuwire_result gpuwire_plan_finish(gpuwire_plan plan, gpuwire_stream stream) {
  return guarded(__func__, [&] { object_of(plan)->finish(stream); });
}

gpuwire_result gpuwire_plan_check(gpuwire_plan plan) {
  return guarded(__func__, [&] { object_of(plan)->channels().check(); });
}

gpuwire_result gpuwire_plan_route(gpuwire_plan plan, int peer, gpuwire_route* route) {
  return guarded(__func__, [&] {
    required(route, "route") = object_of(plan)->channels().peer(peer).route.described();
  });
}

gpuwire_result gpuwire_reducer_create(gpuwire_context context, gpuwire_reducer* reducer) {
  return guarded(__func__,
                 [&] { create<Reducer>(context, reducer, std::ref(*open_context(context).team)); });
}

gpuwire_result gpuwire_reducer_destroy(gpuwire_reducer reducer) {
  return guarded(__func__, [&] { destroy(reducer); });
}

gpuwire_result gpuwire_reducer_allreduce(gpuwire_reducer reducer, const void* in, void* out,
                                         size_t count, MPI_Datatype type, MPI_Op op,
                                         gpuwire_stream stream) {
  return guarded(__func__, [&] {
    object_of(reducer)->enqueue(
        checked(calls::allreduce({0, 1}, in, out, narrowed(count), type, op)), stream);
  });
}

gpuwire_result gpuwire_reducer_check(gpuwire_reducer reducer) {
  return guarded(__func__, [&] { object_of(reducer)->channels().check(); });
}

gpuwire_result gpuwire_channel_create(gpuwire_context context, size_t count, const int* peers,
                                      void* buffer, size_t size, gpuwire_channel* channel) {
  return guarded(__func__,
                 [&] { create<Channel>(context, channel, list_of(peers, count), buffer, size); });
}

gpuwire_result gpuwire_channel_destroy(gpuwire_channel channel) {
  return guarded(__func__, [&] { destroy(channel); });
}

gpuwire_result gpuwire_channel_put(gpuwire_channel channel, int peer, size_t to, size_t from,
                                   size_t size, gpuwire_stream stream) {
  return guarded(__func__, [&] { object_of(channel)->put(peer, {to, from, size, 0}, stream); });
}

gpuwire_result gpuwire_channel_put_signal(gpuwire_channel channel, int peer, size_t to, size_t from,
                                          size_t size, gpuwire_stream stream) {
  return guarded(__func__, [&] {
    object_of(channel)->put(peer, {to, from, size, kernel::abi::kSignal}, stream);
  });
}

gpuwire_result gpuwire_channel_wait(gpuwire_channel channel, int peer, size_t count,
                                    gpuwire_stream stream) {
  return guarded(__func__, [&] { object_of(channel)->wait(peer, count, stream); });
}

gpuwire_result gpuwire_channel_device(gpuwire_channel channel, int peer,
                                      gpuwire_device_channel* device) {
  return guarded(__func__, [&] { required(device, "device") = object_of(channel)->device(peer); });
}

gpuwire_result gpuwire_channel_check(gpuwire_channel channel) {
  return guarded(__func__, [&] { object_of(channel)->channels().check(); });
}

gpuwire_result gpuwire_channel_route(gpuwire_channel channel, int peer, gpuwire_route* route) {
  return guarded(__func__, [&] {
    required(route, "route") = object_of(channel)->channels().peer(peer).route.described();
  });
}
