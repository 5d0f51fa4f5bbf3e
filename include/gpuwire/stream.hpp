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
    gpuwire_queue handle = nullptr;
    detail::check(gpuwire_queue_create(context.get(), peers.size(), peers.data(), &handle));
    handle_.reset(handle);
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
  Route route(int peer) const {
    Route found{};
    detail::check(gpuwire_queue_route(get(), peer, &found));
    return found;
  }

 private:
  struct Destroy {
    void operator()(gpuwire_queue handle) const noexcept {
      detail::report(gpuwire_queue_destroy(handle));
    }
  };
  std::unique_ptr<gpuwire_queue_s, Destroy> handle_;
};

/// Construction and destruction are collective. Must not outlive the context.
class Plan {
 public:
  Plan(const Context& context, const std::vector<gpuwire_piece>& pieces) {
    gpuwire_plan handle = nullptr;
    detail::check(gpuwire_plan_create(context.get(), pieces.size(), pieces.data(), &handle));
    handle_.reset(handle);
  }
  Plan(const Context& context, MPI_Comm cartesian, const gpuwire_grid& grid) {
    gpuwire_plan handle = nullptr;
    detail::check(gpuwire_plan_create_halo(context.get(), cartesian, &grid, &handle));
    handle_.reset(handle);
  }

  gpuwire_plan get() const noexcept { return handle_.get(); }
  void start(gpuwire_stream stream) const { detail::check(gpuwire_plan_start(get(), stream)); }
  void finish(gpuwire_stream stream) const { detail::check(gpuwire_plan_finish(get(), stream)); }
  void check() const { detail::check(gpuwire_plan_check(get())); }
  Route route(int peer) const {
    Route found{};
    detail::check(gpuwire_plan_route(get(), peer, &found));
    return found;
  }

 private:
  struct Destroy {
    void operator()(gpuwire_plan handle) const noexcept {
      detail::report(gpuwire_plan_destroy(handle));
    }
  };
  std::unique_ptr<gpuwire_plan_s, Destroy> handle_;
};

}  // namespace gpuwire
#endif
