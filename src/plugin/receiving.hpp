#pragma once

#include <variant>

#include "plugin/sending.hpp"

namespace gw::plugin {

/// The buffer argument of a receive, checked, which can be posted any number of times. Use it
/// without the lock.
class RecvBuffer {
 public:
  RecvBuffer(const char* call, const Typed& typed);
  /// `gpu` is what buffer_on_gpu gives.
  RecvBuffer(const char* call, const Typed& typed, std::optional<Buffer> gpu);

  bool on_host() const { return std::holds_alternative<HostBuffer>(buffer_); }
  /// For each use after the first.
  void await_blocking_copies() const {
    if (!on_host()) std::get<Buffer>(buffer_).await_blocking_copies();
  }

  RequestPtr post(const Address& from) const;
  RequestPtr receive_matched(MPI_Message& handle) const;
  /// As MPI_Recv.
  int receive(const Address& from, MPI_Status* status) const;
  /// As MPI_Irecv.
  MPI_Request hand_out(const Address& from) const;
  /// As MPI_Recv_init.
  MPI_Request hand_out_persistent(const Address& from) const;

 private:
  Pooled<HostRecv> host_recv(const Address& from) const;
  RequestPtr accept(const Probed& probed) const;

  const char* call_;
  Typed typed_;
  std::variant<Buffer, HostBuffer> buffer_;  ///< The first is in GPU memory.
};

}  // namespace gw::plugin
