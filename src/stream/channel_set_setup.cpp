// How a ChannelSet comes to be: its routes, its memory, and the exchange with its peers.
#include "device/runtime.hpp"
#include "stream/channel_set.hpp"
#include "stream/peer_exchange.hpp"

namespace gw {
namespace {

constexpr size_t kAlignment = 256;

MemParams params_for_proxy(const Buffer& buffer, Gpu& gpu) {
  return {.range = buffer.range,
          .kind = buffer.kind(),
          .gpu = &gpu,
          .all_rails = on_gpu(buffer.kind())};
}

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

/// What a rank tells a peer on its node about the channel that it will read.
struct ChannelSet::Descriptor {
  SegmentName segment;
  IpcDomain::Key gpu_slots;
  size_t states_offset;
  size_t slots_offset;
  uint64_t gpu;
  bool under_mps;
};

Gpu& current_gpu_of_all(Session& session) {
  Gpu* gpu = nullptr;
  Communicator::duplicate(session.comm().get()).together([&] {
    const Owned probe = runtime::allocate(GPUWIRE_MEMORY_DEVICE, 1);

    gpu = check_buffer(probe.get(), 1, session.worker.gpus()).gpu;
  });
  return *gpu;
}

ChannelSet::ChannelSet(Session& session, Proxy& proxy, Gpu& gpu, StepMode step_mode,
                       size_t slot_count, const std::map<int, Sizes>& sizes)
    : session_{session},
      proxy_{proxy},
      gpu_{gpu},
      comm_{Communicator::duplicate(session.comm().get())} {
  Refusals refusals;
  for (const auto& entry : sizes) refusals[entry.first] = 0;
  // Each further round has some pair of ranks on a slower transport.
  for (std::optional<Error> error;;) {
    for (const auto& [rank, refused] : refusals)
      peers_[rank].remote = over_network(rank) || (refused & bit_of(TransportId::shm)) != 0;
    if (network_ == nullptr) start_network(error);
    const std::map<int, Route> between_nodes = network_routes();
    comm_.together([&] {
      choose_routes(refusals, between_nodes);
      build(step_mode, slot_count, sizes);
    });
    error = attach_all(refusals);
    if (!error) break;
    warn_once("channels", cat("stream-ordered transfers take a slower path on ", error->what()));
    peers_.clear();
    gpu_.releases().drain();
    GW_MPI(Barrier, comm_.get());  // Nobody has our slots mapped any more.
  }
  const auto held = proxy.lock();
  create_connections();
  proxy.add(*this);
}

IpcDomain& ChannelSet::ipc_domain() const {
  Runtime& runtime = *session_.worker.runtime;
  return IpcDomain::in(runtime.domains, runtime.counters);
}

bool ChannelSet::over_network(int rank) const {
  const Worker& worker = session_.worker;
  return rank != comm_.rank() &&
         (network_is_forced(worker.settings) || !worker.link_to(rank).same_node);
}

/// Collective. Does nothing unless some rank has a remote peer, perhaps because of `cause`.
void ChannelSet::start_network(const std::optional<Error>& cause) {
  const auto is_remote = [](const auto& entry) { return entry.second.remote; };
  int any_remote = std::any_of(peers_.begin(), peers_.end(), is_remote) ? 1 : 0;
  GW_MPI(Allreduce, MPI_IN_PLACE, &any_remote, 1, MPI_INT, MPI_MAX, comm_.get());
  if (any_remote == 0) return;
  comm_.together([&] {
    int level = 0;
    GW_MPI(Query_thread, &level);
    if (level == MPI_THREAD_MULTIPLE) return;
    throw Error{GPUWIRE_ERR_UNSUPPORTED, cause ? "without shared memory" : "between nodes",
                " a thread carries the data. Start MPI with MPI_Init_thread and "
                "MPI_THREAD_MULTIPLE.",
                cause ? cat(" The cause is on ", cause->what()) : ""};
  });
  network_ = &proxy_.network(comm_, settings_for_proxy(session_.worker));
  messages_.emplace(*network_, comm_.get());
}

/// Collective. The proxy thread cannot fall back from GPUDirect, which would take CUDA calls, so
/// each pair of ranks first proves it with a read.
std::map<int, Route> ChannelSet::network_routes() {
  std::map<int, Route> routes;
  if (network_ == nullptr) return routes;
  Worker& worker = network_->worker;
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
    buffer.registered =
        &registered.emplace(params_for_proxy(buffer, gpu_), worker.runtime->counters);
    const Route route = predict_route(buffer, routes.begin()->first);
    for (auto& entry : routes) entry.second = route;
    if (route.path == GPUWIRE_PATH_RDMA)
      trial = {buffer.range, buffer.kind(), &gpu_,
               &registered->handle(*worker.transports.network().domain())};
  });
  std::map<int, bool> reached;
  for (const auto& entry : routes) reached[entry.first] = false;
  try_reads(session_.worker, proxy_, worker, comm_.get(), trial, reached);
  for (auto& [rank, route] : routes) {
    if (route.path == GPUWIRE_PATH_RDMA && !reached[rank])
      route = through_host(route, Reason::far_port);
  }
  std::erase_if(reached, [](const auto& entry) { return entry.second; });
  if (!reached.empty() && worker.transports.network().caps().get) try_host_reads(reached, routes);
  return routes;
}

/// Where no ports reach each other at all, the MPI will carry the bytes, and the route must say so.
void ChannelSet::try_host_reads(std::map<int, bool>& reached, std::map<int, Route>& routes) {
  Worker& worker = network_->worker;
  std::vector<std::byte> bytes(page_size());
  Local trial{{bytes.data(), bytes.size()}, GPUWIRE_MEMORY_PAGEABLE, &gpu_};
  RegisteredMemory registered{{trial.range, trial.kind, &gpu_}, worker.runtime->counters};
  error_of([&] { trial.handle = &registered.handle(*worker.transports.network().domain()); });
  try_reads(session_.worker, proxy_, worker, comm_.get(), trial, reached);
  for (const auto& [rank, works] : reached) {
    if (works) continue;
    routes[rank] = through_host(routes[rank], Reason::transport_refused);
    routes[rank].transport = TransportId::mpi;
  }
}

Route ChannelSet::predict_route(const Buffer& slots, int rank) const {
  const auto held = proxy_.lock();
  const Route route =
      network_->selector().predict(slots, network_->worker.peer(rank), GPUWIRE_MEMORY_DEVICE);
  if (network_->worker.settings.path != session_.worker.settings.path)
    return through_host(route, Reason::proxy_over_ucx);
  // The proxy thread may not make the CUDA call that would flush the HCA's writes.
  const bool needs_flush = route.path == GPUWIRE_PATH_RDMA && !gpu_.rdma().orders_writes;
  return needs_flush ? through_host(route, Reason::unordered_writes) : route;
}

void ChannelSet::choose_routes(const Refusals& refusals,
                               const std::map<int, Route>& between_nodes) {
  // A rank is its own peer even if the network is forced.
  Settings within_node = session_.worker.settings;
  if (network_is_forced(within_node)) within_node = {};
  for (auto& [rank, peer] : peers_) {
    const Side side{GPUWIRE_MEMORY_DEVICE, Reason::none, refusals.at(rank)};
    peer.route = over_network(rank)
                     ? between_nodes.at(rank)
                     : choose_route(side, side, {false, true, TransportId::mpi}, within_node);
    session_.selector().approve(peer.route, rank);
  }
}

void ChannelSet::build(StepMode step_mode, size_t slot_count, const std::map<int, Sizes>& sizes) {
  // Each channel that this rank owns, and whether its slots are on the GPU.
  std::vector<std::pair<SlotRing*, bool>> owned;
  for (auto& [rank, peer] : peers_) {
    for (SlotRing* channel : {&peer.in, &peer.out}) {
      channel->step_mode = step_mode;
      channel->slot_count = slot_count;
      channel->slot_size = channel == &peer.in ? sizes.at(rank).in : sizes.at(rank).out;
      if (channel == &peer.in || peer.remote)
        owned.emplace_back(channel, peer.route.path != GPUWIRE_PATH_PINNED);
    }
  }
  const auto bytes_of_slots = [&](const SlotRing* channel) {
    return round_up(channel->slot_size * slot_count, kAlignment);
  };
  const size_t states_size =
      round_up(sizeof(Header) + owned.size() * slot_count * sizeof(SlotState), kAlignment);
  size_t host_size = states_size;
  gpu_slots_size_ = kAlignment;
  for (const auto& [channel, on_gpu] : owned)
    (on_gpu ? gpu_slots_size_ : host_size) += bytes_of_slots(channel);

  pinning_.reset();
  segment_.emplace(round_up(host_size, page_size()));
  pinning_ = gpu_.pin(segment_->range());
  gpu_slots_ = gpu_.allocate(gpu_slots_size_);
  const auto by_ipc = [](const auto& entry) { return entry.second.route.path == GPUWIRE_PATH_IPC; };
  if (std::any_of(peers_.begin(), peers_.end(), by_ipc))
    gpu_slots_key_ = ipc_domain().key_of(gpu_, {gpu_slots_.get(), gpu_slots_size_});
  grids_ = gpu_.stream_work().upload(
      std::vector<std::byte>((peers_.size() + 1) * 2 * slot_count * sizeof(kernel::GridState)));

  auto* states = reinterpret_cast<SlotState*>(&header() + 1);
  std::byte* next_on_host = segment_->range().data + states_size;
  std::byte* next_on_gpu = gpu_slots_.get();
  for (const auto& [channel, on_gpu] : owned) {
    std::byte*& next = on_gpu ? next_on_gpu : next_on_host;
    channel->slots = std::exchange(next, next + bytes_of_slots(channel));
    channel->states = std::exchange(states, states + slot_count);
    if (step_mode == StepMode::alternating)
      *channel->states = {SlotRing::kFree, {0, static_cast<uint32_t>(channel->slot_size)}};
  }
  auto* grids = reinterpret_cast<kernel::GridState*>(grids_.get());
  for (auto& [rank, peer] : peers_) peer.grids = std::exchange(grids, grids + 2 * slot_count);
}

std::map<int, ChannelSet::Descriptor> ChannelSet::descriptors() const {
  std::map<int, Descriptor> own;
  for (const auto& [rank, peer] : peers_) {
    if (peer.remote) continue;
    const std::byte* base = segment_->range().data;
    const std::byte* slots_base = peer.route.path == GPUWIRE_PATH_IPC ? gpu_slots_.get() : base;
    own[rank] = {segment_->name(),
                 gpu_slots_key_,
                 address_of(peer.in.states) - address_of(base),
                 address_of(peer.in.slots) - address_of(slots_base),
                 gpu_.identity(),
                 gpu_.under_mps()};
  }
  return own;
}

/// Collective. Adds to the refusals what fails at either end, and returns the first rank's cause.
std::optional<Error> ChannelSet::attach_all(Refusals& refusals) {
  const std::map<int, Descriptor> theirs = swap_with_peers(descriptors(), comm_.get());
  std::optional<Error> cause;
  const auto attempt = [&](int rank, uint8_t needed_by, const auto& step) {
    const auto error = error_of(step);
    if (error) refusals[rank] |= needed_by;
    if (error && (!cause || needed_by != bit_of(TransportId::ipc))) cause = error;
    return !error;
  };
  for (const auto& entry : theirs) {
    const int rank = entry.first;
    Peer& peer = peers_.at(rank);
    if (attempt(rank, bit_of(TransportId::ipc) | bit_of(TransportId::shm),
                [&] { attach_states(peer, rank, entry.second); })) {
      attempt(rank, bit_of(TransportId::ipc), [&] { attach_slots(peer, rank, entry.second); });
    }
  }
  cause = comm_.first_error(cause);
  if (!cause) return cause;
  for (const auto& [rank, refused] : swap_with_peers(refusals, comm_.get()))
    refusals[rank] |= refused;
  return cause;
}

void ChannelSet::attach_states(Peer& peer, int rank, const Descriptor& descriptor) {
  std::byte* shared = segment_->range().data;
  if (rank != comm_.rank()) {
    peer.states = SharedSegment::attach(descriptor.segment);
    shared = peer.states.get();
    peer.states_pinned = gpu_.pin({shared, descriptor.segment.size});
  }
  peer.out.states = reinterpret_cast<SlotState*>(shared + descriptor.states_offset);
  peer.header = reinterpret_cast<Header*>(shared);
  peer.file = descriptor.segment.file;
}

void ChannelSet::attach_slots(Peer& peer, int rank, const Descriptor& descriptor) {
  auto* base = reinterpret_cast<std::byte*>(peer.header);
  if (peer.route.path == GPUWIRE_PATH_IPC) {
    if (rank != comm_.rank()) peer.slots = ipc_domain().map(descriptor.gpu_slots, gpu_);
    base = peer.slots ? peer.slots.get() : gpu_slots_.get();
  }
  peer.out.slots = base + descriptor.slots_offset;
  peer.may_spin = rank == comm_.rank() || descriptor.gpu != gpu_.identity() ||
                  (descriptor.under_mps && gpu_.under_mps());
}

void ChannelSet::create_connections() {
  std::map<bool, Buffer> slots;  // By whether they are on the GPU.
  for (auto& [rank, peer] : peers_) {
    if (!peer.remote) continue;
    const bool on_gpu = peer.route.path == GPUWIRE_PATH_RDMA;
    if (!slots.contains(on_gpu)) {
      const Range range = on_gpu ? Range{gpu_slots_.get(), gpu_slots_size_} : segment_->range();
      Worker& worker = network_->worker;
      Buffer& buffer = slots[on_gpu] = check_buffer(range.data, range.size, worker.gpus());
      buffer.registered =
          &registered_.emplace_back(params_for_proxy(buffer, gpu_), worker.runtime->counters);
      network_->selector().warm_up(buffer);
    }
    peer.connection.emplace(*messages_, rank, peer.out, peer.in, slots[on_gpu]);
  }
}

}  // namespace gw
