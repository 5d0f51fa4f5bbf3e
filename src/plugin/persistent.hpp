// Persistent requests that are the plugin's own.
#pragma once

#include "plugin/plugin.hpp"

namespace gw::plugin {

/// Gives the program a handle, for which MPI_Start calls `start`. Takes the lock.
inline int hand_out_persistent(std::function<RequestPtr()> start, MPI_Comm comm,
                               MPI_Request* handle) {
  const WorkerLock lock{plugin().worker()};
  GW_MPI(Recv_init, nullptr, 0, MPI_BYTE, 0, 0, plugin().self().get(), handle);
  plugin().requests().add_persistent(*handle, ErrorTarget::comm(comm), std::move(start));
  return MPI_SUCCESS;
}

/// A persistent request of the MPI's own on host copies of GPU buffers, which it owns.
class OnCopies {
 public:
  OnCopies() = default;
  OnCopies(const OnCopies&) = delete;
  OnCopies& operator=(const OnCopies&) = delete;
  virtual ~OnCopies() {
    if (request != MPI_REQUEST_NULL)
      warn_if_mpi_failed(PMPI_Request_free(&request), "MPI_Request_free");
  }

  virtual void before_start() = 0;
  virtual void after_completion() = 0;

  MPI_Request request = MPI_REQUEST_NULL;
};

inline int hand_out_persistent(const std::shared_ptr<OnCopies>& copies, MPI_Comm comm,
                               MPI_Request* handle) {
  class Round final : public NativeRequest {
   public:
    Round(Worker& worker, std::shared_ptr<OnCopies> owner)
        : NativeRequest{worker, owner->request, true}, owner_{std::move(owner)} {}

   private:
    bool try_finish() override {
      if (!NativeRequest::try_finish()) return false;
      owner_->after_completion();
      return true;
    }

    std::shared_ptr<OnCopies> owner_;
  };
  const auto start = [copies]() -> RequestPtr {
    copies->before_start();
    pass_on(PMPI_Start(&copies->request));
    return plugin().make<Round>(plugin().worker(), copies);
  };
  return hand_out_persistent(start, comm, handle);
}

}  // namespace gw::plugin
