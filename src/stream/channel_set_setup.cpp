// How a ChannelSet comes to be: its memory, and the exchange of keys with its peers.
#include "device/runtime.hpp"
#include "stream/channel_set.hpp"

namespace gw {

/// What a rank tells a peer on its node. The offsets are those of its memory for that peer.
struct ChannelSet::Descriptor {
  SegmentName segment;
  IpcDomain::Key gpu_memory;
  IpcDomain::Key buffer;
  size_t host_words_offset;
  size_t gpu_words_offset;
  size_t slots_offset;
  size_t buffer_offset;
  size_t buffer_size;
  uint64_t gpu;
  bool under_mps;
};

/// What it tells a remote one.
struct ChannelSet::NetworkDescriptor {
  PackedKey words_key;
  PackedKey data_key;
  uint64_t words;
  uint64_t data;
  size_t buffer_size;
};

Gpu& current_gpu_of_all(Session& session) {
  Gpu* gpu = nullptr;
  Communicator::duplicate(session.comm().get()).together([&] {
    const Owned probe = runtime::allocate(GPUWIRE_MEMORY_DEVICE, 1);

    gpu = check_buffer(probe.get(), 1, session.worker.gpus()).gpu;
  });
  return *gpu;
}

void require_on_gpu(const Gpu& gpu, const Allocation& allocation) {
  if (on_gpu(allocation.kind) && gpu.owns(allocation)) return;
  throw Error{
      GPUWIRE_ERR_ARGUMENT, "the buffer is ", name_of(allocation.kind),
      " memory that is not on the GPU which was current at creation. Use that GPU's memory."};
}

std::map<int, Naming> match_peers(const Communicator& comm, std::span<const int> peers) {
  std::vector<int> named(comm.size());
  comm.together([&] {
    for (const int peer : peers) {
      if (peer == MPI_PROC_NULL) continue;
      if (peer < 0 || peer >= comm.size())
        throw Error{GPUWIRE_ERR_ARGUMENT, "there is no rank ", peer, "."};
      named[peer] = 1;
    }
  });
  std::vector<int> named_by(comm.size());
  GW_MPI(Alltoall, named.data(), 1, MPI_INT, named_by.data(), 1, MPI_INT, comm.get());
  std::map<int, Naming> all;
  for (int peer = 0; peer < comm.size(); ++peer) {
    if (named[peer] + named_by[peer] > 0) all[peer] = {named[peer] != 0, named_by[peer] != 0};
  }
  return all;
}

ChannelSet::ChannelSet(Session& session, Proxy& proxy, Gpu& gpu, Params params)
    : session_{session},
      proxy_{proxy},
      gpu_{gpu},
      params_{std::move(params)},
      comm_{Communicator::duplicate(session.comm().get())} {
  const bool time_sliced = is_time_sliced();
  Refusals refusals;
  for (const auto& entry : params_.sizes) refusals[entry.first] = 0;
  // Each further round has some pair of ranks on a slower transport.
  for (std::optional<Error> error;;) {
    for (const auto& [rank, refused] : refusals) {
      Peer& peer = peers_[rank];
      peer.remote = over_network(rank) || (refused & bit_of(TransportId::shm)) != 0;
      peer.may_spin = !time_sliced;
    }
    if (network_ == nullptr) start_network();
    const std::map<int, Route> between_nodes = network_routes();
    const std::set<int> without_ipc = peers_without_ipc();
    comm_.together([&] {
      choose_routes(refusals, between_nodes, without_ipc);
      require_threads(error);
      build();
    });
    error = attach_all(refusals);
    if (!error) break;
    warn_once("channels", cat("stream-ordered transfers take a slower path on ", error->what()));
    peers_.clear();
    gpu_.releases().drain();
    GW_MPI(Barrier, comm_.get());  // Nobody has our slots mapped any more.
  }
  if (network_ != nullptr) connect();
  const auto held = proxy.lock();
  // Ranks may fill each other's whole buffers before any of them waits, and packets have headers.
  const size_t limit = 2 * params_.buffer.range.size + session.worker.settings.pinned_limit;
  for (auto& [rank, peer] : peers_) {
    if (peer.delivered.slots != nullptr) peer.inbox.emplace(peer.in, peer.delivered, limit);
  }
  proxy.add(*this);
}

IpcDomain& ChannelSet::ipc_domain() const {
  Runtime& runtime = *session_.worker.runtime;
  return IpcDomain::in(runtime.domains, runtime.counters);
}

/// Collective. True if this rank and another take turns on their GPU.
bool ChannelSet::is_time_sliced() const {
  std::vector<uint64_t> gpus(comm_.size());
  const uint64_t own = gpu_.identity();
  GW_MPI(Allgather, &own, 1, MPI_UINT64_T, gpus.data(), 1, MPI_UINT64_T, comm_.get());
  return !gpu_.under_mps() && std::count(gpus.begin(), gpus.end(), own) > 1;
}

void ChannelSet::build() {
  // Each ring whose slots this rank owns, and whether they are on the GPU.
  std::vector<std::pair<SlotRing*, bool>> owned;
  for (auto& [rank, peer] : peers_) {
    for (SlotRing* ring : {&peer.in, &peer.out, &peer.delivered}) {
      ring->use = params_.use;
      // A plan's second step in flight waits in the sender's slot, if it has one.
      ring->slot_count = params_.use != SlotUse::plan ? kernel::kQueueSlots : peer.remote ? 1 : 2;
      ring->slot_size = ring == &peer.out ? params_.sizes.at(rank).out : params_.sizes.at(rank).in;
    }
    const bool staged = peer.route.path == GPUWIRE_PATH_PINNED;
    if (!has_buffer() || staged) owned.emplace_back(&peer.in, has_gpu_slots(peer));
    if (peer.remote) owned.emplace_back(&peer.out, has_gpu_slots(peer));
    if (has_buffer() && staged) owned.emplace_back(&peer.delivered, false);
  }
  const size_t shared_size = round_up(params_.shared_size, alignof(GpuWords));
  const size_t zeroed_size = shared_size + std::max<size_t>(peers_.size(), 1) * sizeof(GpuWords);
  host_words_size_ = round_up(alignof(HostWords) + peers_.size() * sizeof(HostWords), page_size());
  size_t host_size = host_words_size_;
  gpu_memory_size_ = zeroed_size;
  for (const auto& [ring, on_gpu] : owned)
    (on_gpu ? gpu_memory_size_ : host_size) += ring->stride() * ring->slot_count;

  pinning_.reset();
  segment_.emplace(round_up(host_size, page_size()));
  pinning_ = gpu_.pin(segment_->range());
  gpu_memory_ = gpu_.stream_work().upload(std::vector<std::byte>(zeroed_size),
                                          gpu_memory_size_ - zeroed_size);
  const auto maps_ours = [&](const auto& entry) {
    return entry.second.route.path == GPUWIRE_PATH_IPC && entry.first != comm_.rank();
  };
  if (std::any_of(peers_.begin(), peers_.end(), maps_ours)) {
    gpu_memory_key_ = ipc_domain().key_of(gpu_, {gpu_memory_.get(), gpu_memory_size_});
    if (has_buffer()) buffer_key_ = ipc_domain().key_of(gpu_, params_.buffer.allocation.range);
  }

  std::byte* next_on_host = segment_->range().data + host_words_size_;
  std::byte* next_on_gpu = gpu_memory_.get() + zeroed_size;
  for (const auto& [ring, on_gpu] : owned) {
    std::byte*& next = on_gpu ? next_on_gpu : next_on_host;
    ring->slots = std::exchange(next, next + ring->stride() * ring->slot_count) + SlotRing::kFront;
  }
  auto* host_words = reinterpret_cast<HostWords*>(segment_->range().data + alignof(HostWords));
  auto* gpu_words = reinterpret_cast<GpuWords*>(gpu_memory_.get() + shared_size);
  for (auto& [rank, peer] : peers_) {
    HostWords& words = *(peer.host_words = host_words++);
    peer.gpu_words = gpu_words++;
    peer.in.words = peer.in.posts = words.in.data();
    peer.out.words = peer.out.posts = words.out.data();
    peer.delivered.words = peer.delivered.posts = words.delivered.data();
    if (params_.use == SlotUse::plan)
      words.in[0].value = words.out[0].value =
          kernel::kFree * (peer.remote ? 1 : kernel::kBothSlots);
  }
}

std::map<int, ChannelSet::Descriptor> ChannelSet::descriptors() const {
  std::map<int, Descriptor> own;
  const uintptr_t host = segment_->range().begin();
  const uintptr_t gpu = address_of(gpu_memory_.get());
  for (const auto& [rank, peer] : peers_) {
    if (peer.remote) continue;
    own[rank] = {segment_->name(),
                 gpu_memory_key_,
                 buffer_key_,
                 address_of(peer.host_words) - host,
                 address_of(peer.gpu_words) - gpu,
                 address_of(peer.in.slots) - (has_gpu_slots(peer) ? gpu : host),
                 params_.buffer.range.begin() - params_.buffer.allocation.range.begin(),
                 params_.buffer.range.size,
                 gpu_.identity(),
                 gpu_.under_mps()};
  }
  return own;
}

/// Collective. Adds to the refusals what fails at either end, and returns the first rank's cause.
std::optional<Error> ChannelSet::attach_all(Refusals& refusals) {
  const std::map<int, Descriptor> theirs = exchange_.swap(descriptors());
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
                [&] { attach_host_memory(peer, rank, entry.second); }) &&
        peer.route.path == GPUWIRE_PATH_IPC) {
      attempt(rank, bit_of(TransportId::ipc), [&] { attach_gpu_memory(peer, rank, entry.second); });
    }
  }
  cause = comm_.first_error(cause);
  if (!cause) return cause;
  for (const auto& [rank, refused] : exchange_.swap(refusals)) refusals[rank] |= refused;
  return cause;
}

void ChannelSet::attach_host_memory(Peer& peer, int rank, const Descriptor& descriptor) {
  std::byte* base = segment_->range().data;
  if (rank != comm_.rank()) {
    peer.segment = SharedSegment::attach(descriptor.segment);
    base = peer.segment.get();
    peer.segment_pinned = gpu_.pin({base, descriptor.segment.size});
  }
  peer.out.words = peer.out.posts =
      reinterpret_cast<HostWords*>(base + descriptor.host_words_offset)->in.data();
  if (peer.route.path != GPUWIRE_PATH_IPC) peer.out.slots = base + descriptor.slots_offset;
  peer.status = reinterpret_cast<kernel::abi::Status*>(base);
  peer.file = descriptor.segment.file;
  peer.buffer_size = descriptor.buffer_size;
  peer.same_gpu = descriptor.gpu == gpu_.identity();
  peer.may_spin =
      rank == comm_.rank() || !peer.same_gpu || (descriptor.under_mps && gpu_.under_mps());
}

void ChannelSet::attach_gpu_memory(Peer& peer, int rank, const Descriptor& descriptor) {
  peer.mapped_shared = gpu_memory_.get();
  peer.mapped_buffer = params_.buffer.range.data;
  if (rank != comm_.rank()) {
    peer.gpu_memory = ipc_domain().map(descriptor.gpu_memory, gpu_);
    peer.mapped_shared = peer.gpu_memory.get();
    if (has_buffer()) {
      peer.buffer = ipc_domain().map(descriptor.buffer, gpu_);
      peer.mapped_buffer = peer.buffer.get() + descriptor.buffer_offset;
    }
  }
  peer.mapped_words = reinterpret_cast<GpuWords*>(peer.mapped_shared + descriptor.gpu_words_offset);
  if (has_gpu_slots(peer)) peer.out.slots = peer.mapped_shared + descriptor.slots_offset;
  if (params_.use != SlotUse::queue || !peer.may_spin) return;
  // Each end then polls its own GPU's memory, which is several times quicker than the host's.
  peer.in.words = peer.gpu_words->in.data();
  peer.in.posts = peer.mapped_words->out.data();
  peer.out.words = peer.gpu_words->out.data();
  peer.out.posts = peer.mapped_words->in.data();
}

Local ChannelSet::registered(const Peer& peer, std::optional<RegisteredMemory>& memory,
                             const MemParams& params) {
  if (!memory) memory.emplace(params, network_->worker.runtime->counters);
  const Transport& transport = transport_to(peer);
  return {params.range, params.kind, &gpu_,
          transport.needs_handle(params.kind) ? &memory->handle(*transport.domain()) : nullptr};
}

ProxyConnection::Params ChannelSet::connection_params(int rank, Peer& peer) {
  const Range host = segment_->range();
  MemParams words = params_for_proxy(host.part(0, host_words_size_), GPUWIRE_MEMORY_PINNED);
  words.ordered = true;
  const bool rdma = peer.route.path == GPUWIRE_PATH_RDMA;
  const MemParams data =
      !rdma ? params_for_proxy(host.part(host_words_size_, host.size - host_words_size_),
                               GPUWIRE_MEMORY_PINNED)
      : has_buffer()
          ? params_for_proxy(params_.buffer.range, params_.buffer.kind())
          : params_for_proxy({gpu_memory_.get(), gpu_memory_size_}, GPUWIRE_MEMORY_DEVICE);
  return {transport_to(peer),
          rank,
          *first_signal_,
          peer.out,
          peer.in,
          *peer.host_words,
          registered(peer, registered_words_, words),
          registered(peer, rdma ? registered_gpu_data_ : registered_host_slots_, data),
          rdma && has_buffer(),
          counters()};
}

/// Collective. Afterwards the proxy thread needs no active message, and so no MPI, to reach a peer.
void ChannelSet::connect() {
  std::map<int, ProxyConnection::Params> params;
  std::map<int, NetworkDescriptor> own;
  comm_.together([&] {
    for (auto& [rank, peer] : peers_) {
      if (!peer.remote) continue;
      const ProxyConnection::Params& made =
          params.emplace(rank, connection_params(rank, peer)).first->second;
      const bool keyed = !made.transport.caps().two_sided;
      own[rank] = {keyed ? packed_key(*made.own_words.handle) : PackedKey{},
                   keyed ? packed_key(*made.own_data.handle) : PackedKey{},
                   address_of(peer.host_words),
                   address_of(made.names_buffer ? params_.buffer.range.data : peer.in.slots),
                   params_.buffer.range.size};
    }
  });
  std::optional<Error> error;
  for (const auto& entry : exchange_.swap(own)) {
    const auto held = proxy_.lock();
    const WorkerLock lock{network_->worker};
    const NetworkDescriptor& theirs = entry.second;
    const ProxyConnection::Params& made = params.at(entry.first);
    Peer& peer = peers_.at(entry.first);
    peer.buffer_size = theirs.buffer_size;
    if (peer.route.transport == TransportId::mpi) proxy_.use_mpi();
    const auto refusal = error_of([&] {
      const auto unpack = [&](const PackedKey& key) {
        return made.transport.caps().two_sided ? nullptr : made.transport.unpack(key);
      };
      peer.connection
          .emplace(made, ProxyConnection::Target{unpack(theirs.words_key), unpack(theirs.data_key),
                                                 theirs.words, theirs.data})
          .connect();
    });
    if (refusal) error = refusal;
  }
  const auto await_connections = [&] {
    for (const auto& entry : peers_) {
      const Peer& peer = entry.second;
      if (!error && peer.connection)
        error = error_of([&] { exchange_.await([&] { return peer.connection->is_connected(); }); });
    }
  };
  await_connections();
  exchange_.barrier();
  await_connections();  // Those that a peer has started.
  if (!(error = comm_.first_error(error))) return;
  {
    const auto held = proxy_.lock();
    const WorkerLock lock{network_->worker};
    for (auto& [rank, peer] : peers_) peer.connection.reset();
  }
  throw Error{*error};
}

}  // namespace gw
