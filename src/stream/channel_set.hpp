#pragma once

#include <map>

#include "device/stream_work.hpp"
#include "p2p/session.hpp"
#include "stream/packet_inbox.hpp"
#include "stream/peer_exchange.hpp"
#include "stream/proxy_connection.hpp"
#include "transport/node/ipc_domain.hpp"

namespace gw {

/// The memory and the keys that this rank and its peers have swapped, for one queue, plan, reducer
/// or channel.
///
/// Within a node both GPUs work on the same slots, which the receiver owns, and no CPU takes part.
/// Between nodes each rank has slots of its own, and the proxy thread carries their contents over.
/// So it does for neighbours that cannot share memory.
class ChannelSet final : private ProxyOp {
 public:
  struct Sizes {
    size_t out = 0;  ///< Of a slot. Both ends must give the same.
    size_t in = 0;
  };
  struct Params {
    const char* name;  ///< For messages.
    SlotUse use;
    std::map<int, Sizes> sizes;  ///< If one rank names another, the other must name it too.
    /// Bytes of GPU memory, all zero, that the peers on `ipc` map.
    size_t shared_size = 0;
    /// For SlotUse::packets: what the peers write into. It decides the routes.
    Buffer buffer{};
  };
  struct Peer {
    SlotRing out;
    SlotRing in;
    SlotRing delivered;  ///< The packets of `in`, once the proxy has passed them on.
    Route route;
    HostWords* host_words = nullptr;
    GpuWords* gpu_words = nullptr;
    bool remote = false;
    bool same_gpu = false;
    bool may_spin = false;  ///< A kernel that spins does not keep any rank from its GPU.
    size_t buffer_size = 0;

    // The peer's own memory, if the route is `ipc`.
    GpuWords* mapped_words = nullptr;
    std::byte* mapped_shared = nullptr;
    std::byte* mapped_buffer = nullptr;

   private:
    friend class ChannelSet;
    FileName file{};  ///< Of its shared memory.
    kernel::abi::Status* status = nullptr;
    Owned segment;
    Owned segment_pinned;
    Owned gpu_memory;
    Owned buffer;
    std::optional<ProxyConnection> connection;
    std::optional<PacketInbox> inbox;
    Clock::time_point waits_since;
    unsigned stall_reports = 0;
  };

  /// Collective, without the lock.
  ChannelSet(Session& session, Proxy& proxy, Gpu& gpu, Params params);
  /// Collective, without the lock. Waits for the GPU. Call it before the destructor.
  void close();

  Gpu& gpu() const { return gpu_; }
  StreamCounters& counters() const { return session_.worker.counters.streams; }
  /// Throws if the rank is not a peer.
  Peer& peer(int rank);
  kernel::abi::Status& status() const {
    return *reinterpret_cast<kernel::abi::Status*>(segment_->range().data);
  }
  std::byte* shared() const { return gpu_memory_.get(); }
  /// Throws once anything has failed. Streams are then released, with buffers undefined.
  void check();
  /// Has the stream itself wait for a word in host memory, in a way that stall reports can see.
  void wait_for(const UserStream& stream, const kernel::Condition& condition, uint32_t* waiting,
                bool fills) const;

 private:
  struct Descriptor;
  struct NetworkDescriptor;
  /// For each neighbour, a bit for each transport that has failed at either end.
  using Refusals = std::map<int, uint8_t>;

  bool has_buffer() const { return params_.use == SlotUse::packets; }
  bool has_gpu_slots(const Peer& peer) const {
    return !has_buffer() && peer.route.path != GPUWIRE_PATH_PINNED;
  }
  IpcDomain& ipc_domain() const;

  // channel_set_routes.cpp
  bool over_network(int rank) const;
  MemParams params_for_proxy(Range range, gpuwire_memory kind) const;
  void start_network();
  std::map<int, Route> network_routes();
  void try_host_reads(std::map<int, bool>& reached, std::map<int, Route>& routes);
  Route predict_route(const Buffer& slots, int rank) const;
  std::set<int> peers_without_ipc() const;
  void choose_routes(const Refusals& refusals, const std::map<int, Route>& between_nodes,
                     const std::set<int>& without_ipc);
  void require_threads(const std::optional<Error>& cause) const;

  // channel_set_setup.cpp
  bool is_time_sliced() const;
  void build();
  std::map<int, Descriptor> descriptors() const;
  std::optional<Error> attach_all(Refusals& refusals);
  void attach_host_memory(Peer& peer, int rank, const Descriptor& descriptor);
  void attach_gpu_memory(Peer& peer, int rank, const Descriptor& descriptor);
  Transport& transport_to(const Peer& peer) const {
    return network_->worker.transports[peer.route.transport];
  }
  Local registered(const Peer& peer, std::optional<RegisteredMemory>& memory,
                   const MemParams& params);
  ProxyConnection::Params connection_params(int rank, Peer& peer);
  void connect();

  // channel_set.cpp
  void look_for_failure(Clock::time_point now);
  void report_stalls(Clock::time_point now);
  bool progress(Clock::time_point now) noexcept override;
  void await(const std::function<bool()>& done);
  void barrier();

  Session& session_;
  Proxy& proxy_;
  Gpu& gpu_;
  Params params_;
  Communicator comm_;
  PeerExchange exchange_{session_.worker, proxy_, comm_.get()};
  std::shared_ptr<const SignalId> first_signal_ = proxy_.reserve_signals(ProxyConnection::kSignals);
  WorkerSession* network_ = nullptr;

  std::optional<SharedSegment> segment_;  ///< The status, the HostWords, and slots.
  size_t host_words_size_ = 0;
  Owned pinning_;
  Owned gpu_memory_;  ///< The shared bytes, the GpuWords, and slots.
  size_t gpu_memory_size_ = 0;
  IpcDomain::Key gpu_memory_key_{};
  IpcDomain::Key buffer_key_{};
  // For the network.
  std::optional<RegisteredMemory> registered_words_;
  std::optional<RegisteredMemory> registered_host_slots_;
  std::optional<RegisteredMemory> registered_gpu_data_;

  std::map<int, Peer> peers_;
  PeriodicTimer liveness_check_{std::chrono::milliseconds{200}};
  PeriodicTimer stall_check_{std::chrono::milliseconds{100}};
  std::optional<Error> error_;  ///< Needs the proxy's lock.
};

/// Collective, without the lock. The GPU of the calling thread; throws on all ranks if one has
/// none.
Gpu& current_gpu_of_all(Session& session);
/// Throws unless the range is memory of this GPU.
void require_on_gpu(const Gpu& gpu, const Allocation& allocation);

/// Collective. For each rank that this one names or is named by: which of the two holds.
struct Naming {
  bool named = false;
  bool named_by = false;
};
std::map<int, Naming> match_peers(const Communicator& comm, std::span<const int> peers);

}  // namespace gw
