#include "plugin/receiving.hpp"

#include "p2p/posted_recv.hpp"

namespace gw::plugin {
namespace {

std::variant<Buffer, HostBuffer> buffer_of(const Typed& typed, std::optional<Buffer> gpu) {
  if (gpu) return std::move(*gpu);
  return HostBuffer{typed};
}

Pooled<PostedRecv> gpu_recv(const char* call, const Buffer& buffer) {
  // A sender on the host sends as the MPI does, so a plain message may fill the buffer.
  const PostedRecv::Landing landing{.largest_plain = buffer.range.size, .call = call};
  return plugin().worker().make<PostedRecv>(plugin().matcher(), buffer, landing);
}

/// Keeps other threads' probes away from the messages of a receive that waits inside the MPI.
class BlockedReceive {
 public:
  explicit BlockedReceive(const Address& from) {
    blocked_.from = from;
    plugin().matcher().probed().add(blocked_);
  }
  BlockedReceive(const BlockedReceive&) = delete;
  BlockedReceive& operator=(const BlockedReceive&) = delete;
  ~BlockedReceive() {
    const WorkerLock lock{running->worker()};
    blocked_.unlink();
  }

 private:
  ProbedMessages::Blocked blocked_;
};

}  // namespace

RecvBuffer::RecvBuffer(const char* call, const Typed& typed)
    : RecvBuffer{call, typed, buffer_on_gpu(typed)} {}

RecvBuffer::RecvBuffer(const char* call, const Typed& typed, std::optional<Buffer> gpu)
    : call_{call}, typed_{typed}, buffer_{buffer_of(typed, std::move(gpu))} {}

Pooled<HostRecv> RecvBuffer::host_recv(const Address& from) const {
  return plugin().worker().make<HostRecv>(plugin().host_receives(), std::get<HostBuffer>(buffer_),
                                          from);
}

RequestPtr RecvBuffer::post(const Address& from) const {
  const WorkerLock lock{plugin().worker()};
  if (on_host()) {
    auto recv = host_recv(from);
    recv->post();
    return recv;
  }
  auto recv = gpu_recv(call_, std::get<Buffer>(buffer_));
  recv->post(from);
  return recv;
}

RequestPtr RecvBuffer::accept(const Probed& probed) const {
  const auto accepting = [&](auto recv) -> RequestPtr {
    recv->accept(probed);
    return recv;
  };

  return on_host() ? accepting(host_recv({MPI_ANY_SOURCE, MPI_ANY_TAG, plugin().self().get()}))
                   : accepting(gpu_recv(call_, std::get<Buffer>(buffer_)));
}

RequestPtr RecvBuffer::receive_matched(MPI_Message& handle) const {
  const WorkerLock lock{plugin().worker()};
  return accept(plugin().matcher().probed().redeem(handle));
}

int RecvBuffer::receive(const Address& from, MPI_Status* status) const {
  const ErrorTarget target = ErrorTarget::comm(from.comm);
  Worker& worker = plugin().worker();
  // A wait inside the MPI is quickest, but tells nothing of a stall or of a lost peer.
  if (!on_host() || worker.settings.stall_report > 0 || worker.may_lose_peers())
    return wait_for(*post(from), call_, target, status);

  ProbedMessages& probed = plugin().matcher().probed();
  std::optional<BlockedReceive> blocked;
  if (probed.any() || plugin().thread_level() == MPI_THREAD_MULTIPLE) {
    RequestPtr taken;
    {
      const WorkerLock lock{worker};
      if (probed.holds(from)) {
        taken = post(from);
      } else {
        blocked.emplace(from);
      }
    }
    if (taken) return wait_for(*taken, call_, target, status);
  }
  HostRecv recv{plugin().host_receives(), std::get<HostBuffer>(buffer_), from};
  recv.receive_in_mpi();
  blocked.reset();
  if (!recv.done() || recv.outcome().error) return wait_for(recv, call_, target, status);
  copy_status(recv.outcome(), status);
  return MPI_SUCCESS;
}

MPI_Request RecvBuffer::hand_out(const Address& from) const {
  const ErrorTarget target = ErrorTarget::comm(from.comm);
  const WorkerLock lock{plugin().worker()};
  if (!on_host()) return plugin().requests().add(post(from), target);
  auto recv = host_recv(from);
  recv->post();
  return plugin().requests().add(std::move(recv), target);
}

MPI_Request RecvBuffer::hand_out_persistent(const Address& from) const {
  const ErrorTarget target = ErrorTarget::comm(from.comm);
  const WorkerLock lock{plugin().worker()};
  if (on_host()) return plugin().requests().add_persistent(host_recv(from), target);
  MPI_Request handle = init_receive(typed_, from);
  plugin().requests().add_persistent(handle, target, [into = *this, from] {
    std::get<Buffer>(into.buffer_).await_blocking_copies();
    return into.post(from);
  });
  return handle;
}

}  // namespace gw::plugin
