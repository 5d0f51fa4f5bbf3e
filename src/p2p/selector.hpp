#pragma once

#include "core/worker.hpp"
#include "memory/gdrcopy.hpp"
#include "p2p/wire.hpp"

namespace gw {

/// One end of a transfer, with the handle that lets a transport use its buffer in place.
struct PreparedSide {
  Side side;
  MemRef ref;
  TransportId transport = TransportId::mpi;  ///< That of the handle.
};

/// Finds out the facts that choose_route needs, by trying to register the buffers.
class Selector {
 public:
  explicit Selector(Worker& worker);

  /// As far as it is known without trying anything.
  static Side side_of(const Buffer& buffer, const Peer& peer);
  PreparedSide prepare_send(const Buffer& buffer, const Peer& peer);
  /// Fills in `own`, whose side must be side_of() or less refusing.
  Route prepare_receive(const Buffer& buffer, const Peer& peer, const Side& from,
                        PreparedSide& own);
  /// The buffer as the network would take it: in place, through a GPU slab, or not at all.
  PreparedSide prepare_for_network(const Buffer& buffer);
  /// The route that the side would take to a receiver that has no obstacle.
  Route best_route(const Side& from, const Peer& peer) const;

  /// True if the network card would read a small message to this peer from GPU memory, once the
  /// two are connected.
  bool may_send_zcopy(const Buffer& buffer, const Peer& peer);
  /// For a small message that could take `ipc`: true if it had better go as a payload at once,
  /// whatever its receiver holds. `is_alone` unless it is a later part of a burst.
  bool skips_ipc(const Buffer& buffer, const Peer& peer, bool is_alone);
  /// True if a small message had better take this route than go as a payload, through the host.
  /// `gpu` is the receiver's.
  bool beats_payload(const Route& route, Gpu* gpu, size_t size) const;
  /// False if the message would wait for room in a slab, which a small send must not do. It may
  /// allocate the slab.
  bool has_room_for(const Route& route, Gpu* gpu, size_t size);
  /// Empty unless the CPU can write into the buffer through gdrcopy().
  MemRef map_for_cpu(const Buffer& buffer);
  /// The same for the source of a message that the CPU reads sooner than CUDA would copy it.
  MemRef map_source_for_cpu(const Buffer& buffer);
  const Gdrcopy& gdrcopy() const { return *gdrcopy_; }
  /// If the domain cannot register the lease's slab, makes room in the cache and tries again.
  MemHandle& handle_of(const Lease& lease, TransportId transport);
  /// What a transport needs of a part of a lease.
  Local local_of(const Lease& lease, size_t size, Gpu* gpu, TransportId transport);

  /// Warns of a fallback, or throws if the settings forbid it.
  void approve(const Route& route, int peer) const;
  /// Assumes that the peer can do what this rank can, and that they have connected.
  Route predict(const Buffer& buffer, Peer& peer, gpuwire_memory peer_kind);
  /// Registers a buffer ahead of its first transfer.
  void warm_up(const Buffer& buffer);

  /// If the error only says that the transport could not start, warns, and returns the transports
  /// that this message must avoid. Otherwise returns 0. Most refusals hold for later messages too.
  static uint8_t refuse(TransportId transport, Staging staging, Peer& peer, Gpu* gpu,
                        const Error& error);

 private:
  /// What is known of a domain for one GPU.
  struct Reach {
    MemoryDomain* domain;
    Gpu* gpu;
    bool works;
    std::optional<bool> slabs_work{};
  };

  Reach& reach_of(MemoryDomain& domain, Gpu* gpu, std::string_view what);
  Reason try_in_place(const Buffer& buffer, MemoryDomain& domain, MemRef& ref);
  bool slabs_work(Reach& reach);

  Worker& worker_;
  Gdrcopy* gdrcopy_ = nullptr;
  std::vector<Reach> reaches_;
  bool lacks_gpu_slab_ = false;
};

}  // namespace gw
