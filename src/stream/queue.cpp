#include "stream/queue.hpp"

#include <algorithm>

namespace gw {
namespace {

constexpr size_t kSlots = 4;
/// Above this a copy engine moves a part, and leaves the GPU's cores to the program.
constexpr size_t kLargestForKernel = 512 * KiB;

bool is_send(const gpuwire_transfer& transfer) { return transfer.direction == GPUWIRE_SEND; }

}  // namespace

void require_on_gpu(const Gpu& gpu, const Allocation& allocation) {
  if (on_gpu(allocation.kind) && gpu.owns(allocation)) return;
  throw Error{
      GPUWIRE_ERR_ARGUMENT, "the buffer is ", name_of(allocation.kind),
      " memory that is not on the GPU which was current at creation. Use that GPU's memory."};
}

Queue::Queue(Session& session, Proxy& proxy, std::span<const int> peers) {
  const Communicator comm = Communicator::duplicate(session.comm().get());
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
  std::map<int, ChannelSet::Sizes> sizes;
  for (int peer = 0; peer < comm.size(); ++peer) {
    if (named[peer] + named_by[peer] > 0) sizes[peer] = {};
  }
  // One size for all, such that the rank with the most peers stays within its limits.
  const Settings& settings = session.worker.settings;
  const size_t share = std::min(settings.pinned_limit, settings.gpu_limit) /
                       (2 * kSlots * std::max<size_t>(sizes.size(), 1));
  uint64_t slot_size = std::clamp(round_down(share, 4 * KiB), 4 * KiB, settings.chunk_size);
  GW_MPI(Allreduce, MPI_IN_PLACE, &slot_size, 1, MPI_UINT64_T, MPI_MIN, comm.get());
  for (auto& [peer, size] : sizes) size = {slot_size, slot_size};
  channels_.emplace(session, proxy, current_gpu_of_all(session), StepMode::counted, kSlots, sizes);
}

void Queue::enqueue(std::span<const gpuwire_transfer> transfers, void* stream) {
  channels_->check();
  if (channels_->gpu().stream_work().is_capturing(stream)) {
    throw Error{GPUWIRE_ERR_UNSUPPORTED,
                "a queue's transfers cannot be captured in a graph. Use a plan."};
  }
  const std::lock_guard lock{mutex_};
  parts_.clear();
  for (const gpuwire_transfer& transfer : transfers) {
    if (transfer.peer == MPI_PROC_NULL) continue;
    const size_t slot_size = channels_->peer(transfer.peer).in.slot_size;
    if (transfer.size > 0)
      require_on_gpu(channels_->gpu(),
                     allocation_of({static_cast<std::byte*>(transfer.buffer), transfer.size}));
    const auto before = std::find_if(parts_.rbegin(), parts_.rend(), [&](const Part& part) {
      return part.transfer->peer == transfer.peer && is_send(*part.transfer) == is_send(transfer);
    });
    size_t round = before == parts_.rend() ? 0 : before->round + 1;
    for (size_t offset = 0; offset == 0 || offset < transfer.size; offset += slot_size)
      parts_.push_back({&transfer, offset, round++});
  }
  // Round by round, sends first: a receive of one round waits only for sends of the same round,
  // and a send only for receives of earlier ones, so no cycle of ranks can deadlock.
  std::sort(parts_.begin(), parts_.end(), [](const Part& a, const Part& b) {
    return std::tuple{a.round, !is_send(*a.transfer), a.transfer} <
           std::tuple{b.round, !is_send(*b.transfer), b.transfer};
  });
  for (const Part& part : parts_) enqueue_part(part, stream);
}

void Queue::enqueue_part(const Part& part, void* stream) {
  const gpuwire_transfer& transfer = *part.transfer;
  const bool sends = is_send(transfer);
  ChannelSet::Peer& peer = channels_->peer(transfer.peer);
  SlotRing& channel = sends ? peer.out : peer.in;
  const uint64_t use = channel.uses++;
  const size_t size = std::min(channel.slot_size, transfer.size - part.offset);
  std::byte* own = pointer_to(address_of(transfer.buffer) + part.offset);
  const Copy copy{sends ? channel.slot(use) : own, sends ? own : channel.slot(use), size,
                  Direction::to_peer};

  TraceRange trace;
  if (TraceRange::enabled()) {
    trace.begin(cat(sends ? "queue a send to rank " : "queue a receive from rank ", transfer.peer,
                    ", ", size, " bytes: ", peer.route.text()));
  }
  kernel::PlanCopy op{};
  op.fills = sends;
  op.grid = peer.grids + use % kSlots + (sends ? kSlots : 0);
  op.semaphores[op.semaphore_count++] = channel.semaphore(use, sends);
  op.expected = {static_cast<uint32_t>(transfer.size % size_modulus_), static_cast<uint32_t>(size)};
  if (part.offset == 0 || (sends && peer.remote)) op.header = &channel.state(use).header;
  op.mismatch = channels_->mismatch_word();
  op.culprit = transfer.peer + 1;

  StreamWork& work = channels_->gpu().stream_work();
  if (size > kLargestForKernel) return work.enqueue(stream, op, copy);
  std::tie(op.only, op.tiles) = segment_of(copy, nullptr);
  op.segment_count = 1;
  op.spins = peer.may_spin;
  work.enqueue(stream, op);
}

}  // namespace gw
