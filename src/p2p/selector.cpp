#include "p2p/selector.hpp"

#include "device/kernels/resident.hpp"

namespace gw {

Selector::Selector(Worker& worker) : worker_{worker} {}

Side Selector::side_of(const Buffer& buffer, const Peer& peer) {
  Side side{buffer.kind(), buffer.layout ? Reason::strided : Reason::none};
  side.size = buffer.range.size;
  for (const auto& [gpu, refused] : peer.refusals) side.refused |= gpu == buffer.gpu ? refused : 0;
  return side;
}

uint8_t Selector::refuse(TransportId transport, Staging staging, Peer& peer, Gpu* gpu,
                         const Error& error) {
  const auto remember = [&](uint8_t bit) {
    const std::pair refusal{gpu, bit};
    if (std::find(peer.refusals.begin(), peer.refusals.end(), refusal) == peer.refusals.end())
      peer.refusals.push_back(refusal);
    return bit;
  };
  // Host memory may use any port, so the transport gets another try.
  if (transport == TransportId::verbs && gpu != nullptr && staging != Staging::host &&
      error.code() == GPUWIRE_ERR_UNSUPPORTED) {
    warn_once("refused GPUDirect",
              cat("no GPUDirect RDMA with rank ", peer.rank(), ": ", error.what()));
    return remember(kGpuDirectRefused);
  }
  const bool ipc = transport == TransportId::ipc;
  if (ipc && error.code() == GPUWIRE_ERR_NO_MEMORY) {
    warn_once("no room",
              cat("a message with rank ", peer.rank(), " takes a slower path: ", error.what(),
                  ". Leave more GPU memory free, or lower GPUWIRE_GPU_LIMIT."));
  } else if (ipc && error.code() == GPUWIRE_ERR_CUDA) {
    warn_once("not now",
              cat("a message with rank ", peer.rank(), " takes a slower path: ", error.what()));
  } else if (error.code() == GPUWIRE_ERR_UNSUPPORTED && transport != TransportId::mpi) {
    warn_once(cat("refused ", name_of(transport)),
              cat("the ", name_of(transport), " transport cannot be used with rank ", peer.rank(),
                  ", so a slower one is: ", error.what()));
    remember(bit_of(transport));
  } else {
    return 0;
  }
  return bit_of(transport);
}

Route Selector::best_route(const Side& from, const Peer& peer) const {
  return choose_route(from, Side{}, peer.link(), worker_.settings);
}

PreparedSide Selector::prepare_send(const Buffer& buffer, const Peer& peer) {
  const Side side = side_of(buffer, peer);
  if (takes_ipc(side, peer.link(), worker_.settings) && !network_is_forced(worker_.settings)) {
    PreparedSide own{side, {}, TransportId::ipc};
    if (!buffer.layout && !peer.link().self && buffer.kind() == GPUWIRE_MEMORY_DEVICE)
      try_in_place(buffer, *worker_.transports[TransportId::ipc].domain(), own.ref);
    own.side.readable = own.ref.get() != nullptr || (!buffer.layout && peer.link().self);
    if (own.side.readable) buffer.gpu->flush_remote_writes_for_peers();
    return own;
  }
  const TransportId transport = best_route(side, peer).transport;
  if (transport == TransportId::shm || transport == TransportId::mpi) return {side, {}};
  PreparedSide own = prepare_for_network(buffer);
  own.side.refused = side.refused;
  own.side.readable = own.ref.get() != nullptr && worker_.transports[transport].caps().get;
  if (own.side.readable) own.side.refused &= ~kGpuDirectRefused;  // The receiver finds the ports.
  return own;
}

PreparedSide Selector::prepare_for_network(const Buffer& buffer) {
  const Transport& network = worker_.transports.network();
  PreparedSide own{{buffer.kind(), buffer.layout ? Reason::strided : Reason::none},
                   {},
                   worker_.transports.network_id()};
  Reason& obstacle = own.side.obstacle;
  if (!network.needs_handle(buffer.kind())) return own;
  if (buffer.gpu == nullptr) {
    if (!buffer.layout) obstacle = try_in_place(buffer, *network.domain(), own.ref);
    return own;
  }
  if (worker_.settings.path == GPUWIRE_PATH_PINNED) return own;
  if (worker_.in_host_function()) {  // Where a small payload has arrived.
    obstacle = Reason::no_gpudirect;
    return own;
  }

  Reach& reach = reach_of(*network.domain(), buffer.gpu, name_of(own.transport));
  const bool registrable = buffer.allocation.rdma_capable && buffer.kind() != GPUWIRE_MEMORY_POOL &&
                           buffer.kind() != GPUWIRE_MEMORY_MANAGED;
  if (!reach.works) {
    obstacle = Reason::no_gpudirect;
  } else if (!buffer.layout) {
    obstacle =
        registrable ? try_in_place(buffer, *network.domain(), own.ref) : Reason::not_registrable;
  }
  if (obstacle != Reason::none && obstacle != Reason::registration_failed && reach.works &&
      !slabs_work(reach)) {
    obstacle = Reason::registration_failed;
  }
  return own;
}

Route Selector::prepare_receive(const Buffer& buffer, const Peer& peer, const Side& from,
                                PreparedSide& own) {
  const Link& link = peer.link();
  const Route route = choose_route(from, own.side, link, worker_.settings);
  if (route.transport == TransportId::ipc) {
    if (from.readable || link.self || route.at_receiver != Staging::none) return route;
    own.side.obstacle =
        try_in_place(buffer, *worker_.transports[route.transport].domain(), own.ref);
  } else if (route.transport != TransportId::shm && route.transport != TransportId::mpi) {
    const uint8_t refused = own.side.refused;
    own = prepare_for_network(buffer);
    own.side.refused = refused;
  }
  return own.side.obstacle == Reason::none ? route
                                           : choose_route(from, own.side, link, worker_.settings);
}

bool Selector::may_send_zcopy(const Buffer& buffer, const Peer& peer) {
  const Transport& network = worker_.transports.network();
  if (buffer.gpu == nullptr || !network.caps().am_zcopy || worker_.in_host_function()) return false;
  const Side side = side_of(buffer, peer);
  return !takes_ipc(side, peer.link(), worker_.settings) &&
         best_route(side, peer).path == GPUWIRE_PATH_RDMA &&
         reach_of(*network.domain(), buffer.gpu, name_of(worker_.transports.network_id())).works;
}

/// Memory that the receiver cannot read would first need its request, which takes longer than a few
/// bytes take to pass through the host.
bool Selector::skips_ipc(const Buffer& buffer, const Peer& peer, bool is_alone) {
  if (worker_.settings.path == GPUWIRE_PATH_IPC) return false;
  if (buffer.kind() != GPUWIRE_MEMORY_DEVICE)
    return !peer.link().self && buffer.range.size <= sizeof(kernel::InlineCopy::bytes);
  return is_alone && map_source_for_cpu(buffer).get() != nullptr;
}

/// Two launches take longer than two copies by the engines.
bool Selector::beats_payload(const Route& route, Gpu* gpu, size_t size) const {
  if (size == 0 || route.fallback) return false;
  if (route.at_receiver != Staging::gpu) return route.at_receiver == Staging::none;
  return !lacks_gpu_slab_ && gpu->has_resident_kernel();
}

bool Selector::has_room_for(const Route& route, Gpu* gpu, size_t size) {
  if (route.at_receiver != Staging::gpu) return true;
  Lease trial;
  lacks_gpu_slab_ =
      error_of([&] { trial = worker_.try_lease(PoolUse::gpu_recv, gpu, size); }).has_value();
  return static_cast<bool>(trial);
}

MemRef Selector::map_for_cpu(const Buffer& buffer) {
  if (gdrcopy_ == nullptr) gdrcopy_ = &worker_.runtime->domains.open<Gdrcopy>("gdrcopy");
  MemRef ref;
  if (gdrcopy_->installed() && !buffer.layout && buffer.kind() == GPUWIRE_MEMORY_DEVICE &&
      !worker_.in_host_function() && reach_of(*gdrcopy_, buffer.gpu, {}).works) {
    const auto error = error_of(
        [&] { ref = worker_.runtime->cache.acquire(*gdrcopy_, buffer, worker_.settings); });
    if (error) warn_once("gdrcopy", cat("gdrcopy is passed over for a buffer: ", error->what()));
  }
  return ref;
}

MemRef Selector::map_source_for_cpu(const Buffer& buffer) {
  const bool suits =
      buffer.gpu != nullptr && buffer.range.size > 0 && buffer.range.size <= Gdrcopy::kLargestRead;
  return suits ? map_for_cpu(buffer) : MemRef{};
}

MemHandle& Selector::handle_of(const Lease& lease, TransportId transport) {
  MemoryDomain& domain = *worker_.transports[transport].domain();
  try {
    return lease.slab().registered().handle(domain);
  } catch (const Error&) {
    if (!worker_.runtime->cache.evict_idle()) throw;
    return lease.slab().registered().handle(domain);
  }
}

Local Selector::local_of(const Lease& lease, size_t size, Gpu* gpu, TransportId transport) {
  const gpuwire_memory kind = lease.slab().kind();
  return {
      {lease.data(), size},
      kind,
      gpu,
      worker_.transports[transport].needs_handle(kind) ? &handle_of(lease, transport) : nullptr};
}

void Selector::approve(const Route& route, int peer) const {
  if (!route.fallback) return;
  const auto what = [&] {
    return cat("a message from rank ", peer, " falls back to ", route.text(), ": ",
               text_of(route.reason), ".");
  };
  if (worker_.settings.strict)
    throw Error{GPUWIRE_ERR_UNSUPPORTED, what(), " GPUWIRE_STRICT forbids that."};
  if (first_time(text_of(route.reason))) log(LogLevel::warn, what());
}

Route Selector::predict(const Buffer& buffer, Peer& peer, gpuwire_memory peer_kind) {
  const Settings& settings = worker_.settings;
  const bool small = buffer.range.size <= settings.eager_limit;
  const bool direct = takes_ipc(side_of(buffer, peer), peer.link(), settings);
  if (small && (direct ? skips_ipc(buffer, peer, true) : !may_send_zcopy(buffer, peer))) return {};

  const Side from = prepare_send(buffer, peer).side;
  Side to{peer_kind};
  if (from.obstacle == Reason::no_gpudirect && to.on_gpu()) to.obstacle = from.obstacle;
  const Route route = choose_route(from, to, peer.link(), settings);
  const bool as_payload =
      direct ? !beats_payload(route, buffer.gpu, buffer.range.size) : route.fallback;
  return small && as_payload ? Route{} : route;
}

void Selector::warm_up(const Buffer& buffer) {
  MemRef ref;
  if (buffer.kind() == GPUWIRE_MEMORY_DEVICE && buffer.registered == nullptr &&
      worker_.map.neighbours.size() > 1) {
    try_in_place(buffer, *worker_.transports[TransportId::ipc].domain(), ref);
  }
  prepare_for_network(buffer);
}

/// `transport` is empty for gdrcopy.
Selector::Reach& Selector::reach_of(MemoryDomain& domain, Gpu* gpu, std::string_view transport) {
  for (Reach& reach : reaches_) {
    if (reach.domain == &domain && reach.gpu == gpu) return reach;
  }
  const std::string obstacle = domain.gpu_obstacle(gpu);
  if (!obstacle.empty()) {
    warn_once(obstacle, transport.empty()
                            ? cat("gdrcopy is passed over: ", obstacle, ".")
                            : cat("no GPUDirect RDMA over ", transport, ": ", obstacle, "."));
  }
  return reaches_.emplace_back(Reach{&domain, gpu, obstacle.empty()});
}

bool Selector::slabs_work(Reach& reach) {
  if (reach.slabs_work) return *reach.slabs_work;
  const auto error = error_of([&] {
    for (const PoolUse use : {PoolUse::gpu_send, PoolUse::gpu_recv})
      worker_.runtime->pools.first_slab(use, reach.gpu, worker_.settings)
          .registered()
          .handle(*reach.domain);
  });
  if (error) warn_once("slabs", cat("messages pass through the host: ", error->what()));
  return *(reach.slabs_work = !error);
}

Reason Selector::try_in_place(const Buffer& buffer, MemoryDomain& domain, MemRef& ref) {
  try {
    ref = worker_.runtime->cache.acquire(domain, buffer, worker_.settings);
  } catch (const Error& error) {
    warn_once(cat("register ", typeid(domain).name()),
              cat("a buffer passes through buffers of ours: ", error.what()));
    return Reason::registration_failed;
  }
  if (ref.get() != nullptr) return Reason::none;
  return buffer.kind() == GPUWIRE_MEMORY_PAGEABLE ? Reason::not_registered : Reason::cache_full;
}

}  // namespace gw
