// Owners for the handles of stream.h.
#ifndef GPUWIRE_STREAM_HPP
#define GPUWIRE_STREAM_HPP

#include <gpuwire/stream.h>

#include <gpuwire/gpuwire.hpp>

namespace gpuwire {

/// Construction and destruction are collective. Must not outlive the context.
class Queue {
 public:
  Queue(const Context& context, const std::vector<int>& peers) {
    handle_.reset(detail::get<gpuwire_queue>(gpuwire_queue_create, context.get(), peers.size(),
                                             peers.data()));
  }

  gpuwire_queue get() const noexcept { return handle_.get(); }
  void send(const void* buffer, size_t size, int dest, gpuwire_stream stream) const {
    detail::check(gpuwire_queue_send(get(), buffer, size, dest, stream));
  }
  void recv(void* buffer, size_t size, int source, gpuwire_stream stream) const {
    detail::check(gpuwire_queue_recv(get(), buffer, size, source, stream));
  }
  void group(const std::vector<gpuwire_transfer>& transfers, gpuwire_stream stream) const {
    detail::check(gpuwire_queue_group(get(), transfers.size(), transfers.data(), stream));
  }
  void check() const { detail::check(gpuwire_queue_check(get())); }
  Route route(int peer) const { return detail::get<Route>(gpuwire_queue_route, get(), peer); }

 private:
  detail::Owner<gpuwire_queue_s, gpuwire_queue_destroy> handle_;
};

/// Construction and destruction are collective. Must not outlive the context.
class Plan {
 public:
  Plan(const Context& context, const std::vector<gpuwire_piece>& pieces) {
    handle_.reset(detail::get<gpuwire_plan>(gpuwire_plan_create, context.get(), pieces.size(),
                                            pieces.data()));
  }
  Plan(const Context& context, MPI_Comm cartesian, const gpuwire_grid& grid) {
    handle_.reset(
        detail::get<gpuwire_plan>(gpuwire_plan_create_halo, context.get(), cartesian, &grid));
  }

  gpuwire_plan get() const noexcept { return handle_.get(); }
  void start(gpuwire_stream stream) const { detail::check(gpuwire_plan_start(get(), stream)); }
  void finish(gpuwire_stream stream) const { detail::check(gpuwire_plan_finish(get(), stream)); }
  void check() const { detail::check(gpuwire_plan_check(get())); }
  Route route(int peer) const { return detail::get<Route>(gpuwire_plan_route, get(), peer); }

 private:
  detail::Owner<gpuwire_plan_s, gpuwire_plan_destroy> handle_;
};

/// Construction and destruction are collective. Must not outlive the context.
class Reducer {
 public:
  explicit Reducer(const Context& context)
      : handle_{detail::get<gpuwire_reducer>(gpuwire_reducer_create, context.get())} {}

  gpuwire_reducer get() const noexcept { return handle_.get(); }
  void allreduce(const void* in, void* out, size_t count, MPI_Datatype type, MPI_Op op,
                 gpuwire_stream stream) const {
    detail::check(gpuwire_reducer_allreduce(get(), in, out, count, type, op, stream));
  }
  void check() const { detail::check(gpuwire_reducer_check(get())); }

 private:
  detail::Owner<gpuwire_reducer_s, gpuwire_reducer_destroy> handle_;
};

/// Construction and destruction are collective. Must not outlive the context or the buffer.
class Channel {
 public:
  Channel(const Context& context, const std::vector<int>& peers, void* buffer, size_t size)
      : handle_{detail::get<gpuwire_channel>(gpuwire_channel_create, context.get(), peers.size(),
                                             peers.data(), buffer, size)} {}

  gpuwire_channel get() const noexcept { return handle_.get(); }
  void put(int peer, size_t to, size_t from, size_t size, gpuwire_stream stream) const {
    detail::check(gpuwire_channel_put(get(), peer, to, from, size, stream));
  }
  void put_signal(int peer, size_t to, size_t from, size_t size, gpuwire_stream stream) const {
    detail::check(gpuwire_channel_put_signal(get(), peer, to, from, size, stream));
  }
  void wait(int peer, size_t count, gpuwire_stream stream) const {
    detail::check(gpuwire_channel_wait(get(), peer, count, stream));
  }
  gpuwire_device_channel device(int peer) const {
    return detail::get<gpuwire_device_channel>(gpuwire_channel_device, get(), peer);
  }
  void check() const { detail::check(gpuwire_channel_check(get())); }
  Route route(int peer) const { return detail::get<Route>(gpuwire_channel_route, get(), peer); }

 private:
  detail::Owner<gpuwire_channel_s, gpuwire_channel_destroy> handle_;
};

}  // namespace gpuwire
#endif
