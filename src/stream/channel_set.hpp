#pragma once

#include <map>

#include "device/stream_work.hpp"
#include "stream/proxy.hpp"
#include "stream/proxy_connection.hpp"
#include "transport/node/ipc_domain.hpp"

namespace gw {

/// The channels between this rank and its peers, for one queue or one plan.
///
/// Within a node both GPUs work on the same slots, which the receiver owns, and no CPU takes part.
/// Between nodes each rank has slots of its own, and the proxy thread carries their contents over.
/// So it does for neighbours that cannot share memory.
class ChannelSet final : private ProxyOp {
  /// At the start of each rank's shared memory.
  struct alignas(64) Header {
    uint32_t mismatch;
    uint32_t failed;
  };

 public:
  struct Sizes {
    size_t out = 0;  ///< Of a slot. Both ends must give the same.
    size_t in = 0;
  };
  struct Peer {
    SlotRing out;
    SlotRing in;
    Route route;
    bool may_spin = false;  ///< A kernel that waits for this peer cannot hold it up, or wait long.
    kernel::GridState* grids = nullptr;  ///< One for each slot of each channel.
    bool remote = false;

   private:
    friend class ChannelSet;
    FileName file{};  ///< Of its shared memory.
    Header* header = nullptr;
    Owned states;
    Owned states_pinned;
    Owned slots;
    std::optional<ProxyConnection> connection;
  };

  /// Collective, without the lock. If one rank names another, the other must name it too.
  ChannelSet(Session& session, Proxy& proxy, Gpu& gpu, StepMode step_mode, size_t slot_count,
             const std::map<int, Sizes>& sizes);
  /// Collective, without the lock. Waits for the GPU. Call it before the destructor.
  void close();

  Gpu& gpu() const { return gpu_; }
  /// Throws if the rank is not a peer.
  Peer& peer(int rank);
  /// Throws once anything has failed. Streams are then released, with buffers undefined.
  void check();
  /// For a kernel to store 1 + the rank whose message has the wrong size.
  uint32_t* mismatch_word() const { return &header().mismatch; }

 private:
  struct Descriptor;
  /// For each neighbour, a bit for each transport that has failed at either end.
  using Refusals = std::map<int, uint8_t>;

  Header& header() const { return *reinterpret_cast<Header*>(segment_->range().data); }
  IpcDomain& ipc_domain() const;
  bool over_network(int rank) const;
  void start_network(const std::optional<Error>& cause);
  std::map<int, Route> network_routes();
  void try_host_reads(std::map<int, bool>& reached, std::map<int, Route>& routes);
  Route predict_route(const Buffer& slots, int rank) const;
  void choose_routes(const Refusals& refusals, const std::map<int, Route>& between_nodes);
  void build(StepMode step_mode, size_t slot_count, const std::map<int, Sizes>& sizes);
  std::map<int, Descriptor> descriptors() const;
  std::optional<Error> attach_all(Refusals& refusals);
  void attach_states(Peer& peer, int rank, const Descriptor& descriptor);
  void attach_slots(Peer& peer, int rank, const Descriptor& descriptor);
  void create_connections();
  void look_for_failure(Clock::time_point now);
  bool progress(Clock::time_point now) noexcept override;
  void await(const std::function<bool()>& done);
  void barrier();
  /// True if `check` holds for every connection. It is called on all.
  bool all_connections(const std::function<bool(ProxyConnection&)>& check);

  Session& session_;
  Proxy& proxy_;
  Gpu& gpu_;
  Communicator comm_;
  Session* network_ = nullptr;
  std::optional<SharedSegment> segment_;
  Owned pinning_;
  Owned gpu_slots_;
  size_t gpu_slots_size_ = 0;
  IpcDomain::Key gpu_slots_key_{};
  Owned grids_;
  std::list<RegisteredMemory> registered_;  ///< The slots, for the network.
  std::optional<PrivateComm> messages_;
  std::map<int, Peer> peers_;
  PeriodicTimer liveness_check_{std::chrono::milliseconds{200}};
  std::optional<Error> error_;  ///< Needs the proxy's lock.
};

/// Collective, without the lock. The GPU of the calling thread; throws on all ranks if one has
/// none.
Gpu& current_gpu_of_all(Session& session);

}  // namespace gw
