// How a ChannelSet chooses the route to each peer.
#include "stream/channel_set.hpp"

namespace gw {
namespace {

Route through_host(const Route& route, Reason reason) {
  return {GPUWIRE_PATH_PINNED, route.transport, reason, Staging::host, Staging::host, true};
}

/// UCX may call CUDA whenever it moves GPU memory, so the proxy thread gives it only host memory.
Settings settings_for_proxy(const Worker& worker) {
  Settings settings = worker.settings;
  if (worker.transports.network_id() != TransportId::ucx) return settings;
  (network_is_forced(settings) ? settings.transport : settings.network) = TransportId::ucx;
  settings.path = GPUWIRE_PATH_PINNED;
  return settings;
}

}  // namespace

bool ChannelSet::over_network(int rank) const {
  const Worker& worker = session_.worker;
  return rank != comm_.rank() &&
         (network_is_forced(worker.settings) || !worker.link_to(rank).same_node);
}

MemParams ChannelSet::params_for_proxy(Range range, gpuwire_memory kind) const {
  return {.range = range, .kind = kind, .gpu = &gpu_, .all_rails = on_gpu(kind)};
}

/// Collective. Does nothing unless some rank has a remote peer.
void ChannelSet::start_network() {
  const auto is_remote = [](const auto& entry) { return entry.second.remote; };
  int any_remote = std::any_of(peers_.begin(), peers_.end(), is_remote) ? 1 : 0;
  GW_MPI(Allreduce, MPI_IN_PLACE, &any_remote, 1, MPI_INT, MPI_MAX, comm_.get());
  if (any_remote != 0) network_ = &proxy_.network(comm_, settings_for_proxy(session_.worker));
}

/// `cause` is why neighbours cannot share memory, if they cannot.
void ChannelSet::require_threads(const std::optional<Error>& cause) const {
  if (mpi_is_thread_safe()) return;
  for (const auto& [rank, peer] : peers_) {
    if (!peer.remote || peer.route.transport != TransportId::mpi) continue;
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "only the MPI reaches rank ", rank,
                ", so a thread must call it. Start MPI with MPI_Init_thread and "
                "MPI_THREAD_MULTIPLE, and do this before MPI_Finalize begins.",
                cause ? cat(" The cause is on ", cause->what()) : ""};
  }
}

/// Collective. The proxy thread cannot fall back from GPUDirect, which would take CUDA calls, so
/// each pair of ranks first proves it with a read.
std::map<int, Route> ChannelSet::network_routes() {
  std::map<int, Route> routes;
  if (network_ == nullptr) return routes;
  Worker& worker = network_->worker;
  Transport& transport = worker.transports.network();
  Owned probe;
  std::optional<RegisteredMemory> registered;
  Local trial;
  comm_.together([&] {
    for (const auto& entry : peers_) {
      if (over_network(entry.first)) routes[entry.first];
    }
    if (routes.empty()) return;
    probe = gpu_.allocate(2 * kMaxEagerLimit);
    Buffer buffer = check_buffer(probe.get(), 2 * kMaxEagerLimit, worker.gpus());
    buffer.registered = &registered.emplace(params_for_proxy(buffer.range, buffer.kind()),
                                            worker.runtime->counters);
    Route route = predict_route(buffer, routes.begin()->first);
    if (const Buffer& own = params_.buffer; has_buffer() && route.path == GPUWIRE_PATH_RDMA) {
      const auto register_buffer = [&] {
        registered_gpu_data_
            .emplace(params_for_proxy(own.range, own.kind()), worker.runtime->counters)
            .handle(*transport.domain());
      };
      if (!own.allocation.rdma_capable || own.kind() == GPUWIRE_MEMORY_POOL ||
          own.kind() == GPUWIRE_MEMORY_MANAGED) {
        route = through_host(route, Reason::not_registrable);
      } else if (error_of(register_buffer)) {
        route = through_host(route, Reason::registration_failed);
      }
    }
    for (auto& entry : routes) entry.second = route;
    if (route.path == GPUWIRE_PATH_RDMA)
      trial = {buffer.range, buffer.kind(), &gpu_, &registered->handle(*transport.domain())};
  });
  std::map<int, Route> theirs = exchange_.swap(routes);
  std::map<int, bool> reached;
  for (const auto& entry : routes) reached[entry.first] = false;
  exchange_.try_reads(transport, trial, reached);
  for (auto& [rank, route] : routes) {
    if (route.path == GPUWIRE_PATH_RDMA && !reached[rank])
      route = through_host(
          route, theirs[rank].path == route.path ? Reason::far_port : theirs[rank].reason);
  }
  std::erase_if(reached, [](const auto& entry) { return entry.second; });
  if (!reached.empty() && transport.caps().get) try_host_reads(reached, routes);
  return routes;
}

/// Where no ports reach each other at all, the MPI will carry the bytes, and the route must say so.
void ChannelSet::try_host_reads(std::map<int, bool>& reached, std::map<int, Route>& routes) {
  Worker& worker = network_->worker;
  std::vector<std::byte> bytes(page_size());
  Local trial{{bytes.data(), bytes.size()}, GPUWIRE_MEMORY_PAGEABLE, &gpu_};
  RegisteredMemory registered{{trial.range, trial.kind, &gpu_}, worker.runtime->counters};
  error_of([&] { trial.handle = &registered.handle(*worker.transports.network().domain()); });
  exchange_.try_reads(worker.transports.network(), trial, reached);
  for (const auto& [rank, works] : reached) {
    if (works) continue;
    routes[rank] = through_host(routes[rank], Reason::transport_refused);
    routes[rank].transport = TransportId::mpi;
  }
}

Route ChannelSet::predict_route(const Buffer& slots, int rank) const {
  const auto held = proxy_.lock();
  const Route route =
      proxy_.selector().predict(slots, network_->worker.peer(rank), GPUWIRE_MEMORY_DEVICE);
  if (network_->worker.settings.path != session_.worker.settings.path)
    return through_host(route, Reason::proxy_over_ucx);
  // The proxy thread may not make the CUDA call that would flush the HCA's writes.
  const bool needs_flush = route.path == GPUWIRE_PATH_RDMA && !gpu_.rdma().orders_writes;
  return needs_flush ? through_host(route, Reason::unordered_writes) : route;
}

/// Collective. Those with which CUDA cannot share one of the two buffers.
std::set<int> ChannelSet::peers_without_ipc() const {
  std::set<int> ranks;
  if (!has_buffer()) return ranks;
  std::map<int, bool> own;
  for (const auto& entry : peers_)
    own[entry.first] = params_.buffer.kind() == GPUWIRE_MEMORY_DEVICE;
  for (const auto& [rank, exportable] : exchange_.swap(own)) {
    if (rank != comm_.rank() && !(exportable && own[rank])) ranks.insert(rank);
  }
  return ranks;
}

void ChannelSet::choose_routes(const Refusals& refusals, const std::map<int, Route>& between_nodes,
                               const std::set<int>& without_ipc) {
  // A rank is its own peer even if the network is forced.
  Settings within_node = session_.worker.settings;
  if (network_is_forced(within_node)) within_node = {};
  for (auto& [rank, peer] : peers_) {
    const Side side{GPUWIRE_MEMORY_DEVICE, Reason::none, refusals.at(rank)};
    peer.route = over_network(rank)
                     ? between_nodes.at(rank)
                     : choose_route(side, side, {false, true, TransportId::mpi}, within_node);
    if (peer.route.path == GPUWIRE_PATH_IPC && without_ipc.contains(rank)) {
      peer.route = through_host(peer.route, Reason::not_exportable);
      peer.route.transport = TransportId::shm;
    }
    session_.selector().approve(peer.route, rank);
  }
}

}  // namespace gw
