#include "stream/queue.hpp"

#include <algorithm>

namespace gw {
namespace {

/// Above this a copy engine moves a part, and leaves the GPU's cores to the program.
constexpr size_t kLargestForKernel = 1 * MiB;
/// The network may take long, so only a few blocks spin for it.
constexpr size_t kLargestToSpinForNetwork = 64 * KiB;

bool is_send(const gpuwire_transfer& transfer) { return transfer.direction == GPUWIRE_SEND; }

}  // namespace

void CaptureOrder::require(const UserStream& stream, const char* what) {
  if (stream.capture == last_.capture && stream.handle != last_.handle) {
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "within one graph, ", what,
                " must be captured on one stream."};
  }
  last_ = stream;
}

Queue::Queue(Session& session, Proxy& proxy, std::span<const int> peers, const char* name,
             size_t shared_size) {
  const Communicator comm = Communicator::duplicate(session.comm().get());
  std::map<int, ChannelSet::Sizes> sizes;
  for (const auto& entry : match_peers(comm, peers)) sizes[entry.first] = {};
  // One size for all, such that the rank with the most peers stays within its limits.
  const Settings& settings = session.worker.settings;
  const size_t share = std::min(settings.pinned_limit, settings.gpu_limit) /
                       (2 * kernel::kQueueSlots * std::max<size_t>(sizes.size(), 1));
  uint64_t slot_size = std::clamp(round_down(share - std::min(share, 1 * KiB), 4 * KiB), 4 * KiB,
                                  settings.chunk_size);
  GW_MPI(Allreduce, MPI_IN_PLACE, &slot_size, 1, MPI_UINT64_T, MPI_MIN, comm.get());
  for (auto& [peer, size] : sizes) size = {slot_size, slot_size};
  channels_.emplace(session, proxy, current_gpu_of_all(session),
                    ChannelSet::Params{name, SlotUse::queue, sizes, shared_size});
}

void Queue::enqueue(std::span<const gpuwire_transfer> transfers, void* stream) {
  channels_->check();
  size_t sent = 0;
  for (const gpuwire_transfer& transfer : transfers) {
    if (!is_send(transfer) && transfer.direction != GPUWIRE_RECEIVE)
      throw Error{GPUWIRE_ERR_ARGUMENT, "a direction is neither GPUWIRE_SEND nor GPUWIRE_RECEIVE."};
    if (transfer.peer == MPI_PROC_NULL || transfer.size == 0) continue;
    require_on_gpu(
        channels_->gpu(),
        checked_allocation_of({static_cast<std::byte*>(transfer.buffer), transfer.size}));
    sent += is_send(transfer) ? transfer.size : 0;
  }
  enqueue_checked(transfers, channels_->gpu().stream_work().inspect(stream));
  channels_->counters().add_call(sent);
}

void Queue::enqueue_checked(std::span<const gpuwire_transfer> transfers, const UserStream& stream) {
  const std::lock_guard lock{mutex_};
  parts_.clear();
  for (const gpuwire_transfer& transfer : transfers) {
    if (transfer.peer == MPI_PROC_NULL) continue;
    const ChannelSet::Peer& peer = channels_->peer(transfer.peer);
    const SlotRing& ring = is_send(transfer) ? peer.out : peer.in;
    if (stream.capture) {
      captured_.try_emplace(&ring, Captured{ring.queued})
          .first->second.order.require(stream, "a queue's transfers with one peer and direction");
    }
    const auto before = std::find_if(parts_.rbegin(), parts_.rend(), [&](const Part& part) {
      return part.transfer->peer == transfer.peer && is_send(*part.transfer) == is_send(transfer);
    });
    size_t round = before == parts_.rend() ? 0 : before->round + 1;
    for (size_t offset = 0; offset == 0 || offset < transfer.size; offset += ring.slot_size)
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

void Queue::enqueue_part(const Part& part, const UserStream& stream) {
  const gpuwire_transfer& transfer = *part.transfer;
  const bool sends = is_send(transfer);
  ChannelSet::Peer& peer = channels_->peer(transfer.peer);
  SlotRing& ring = sends ? peer.out : peer.in;
  const size_t size = std::min(ring.slot_size, transfer.size - part.offset);

  TraceRange trace;
  if (TraceRange::enabled()) {
    trace.begin(cat(sends ? "queue a send to rank " : "queue a receive from rank ", transfer.peer,
                    ", ", size, " bytes: ", peer.route.text()));
  }
  kernel::SlotCopy op{};
  op.state = sends ? &peer.gpu_words->out_state : &peer.gpu_words->in_state;
  op.words = &ring.words->value;
  op.posts = &ring.posts->value;
  op.slots = ring.slots;
  op.stride = ring.stride();
  op.own = pointer_to(address_of(transfer.buffer) + part.offset);
  op.header = {digest_of(transfer.size), static_cast<uint32_t>(size)};
  op.status = &channels_->status();
  op.waiting = &peer.host_words->waiting;
  op.peer = transfer.peer;
  op.fills = sends;
  op.words_on_gpu = ring.words_on_gpu();
  op.same_gpu = peer.same_gpu && op.words_on_gpu;
  op.tells_length = peer.remote;
  if (const auto captured = captured_.find(&ring); captured != captured_.end()) {
    op.numbering = stream.capture ? kernel::Numbering::captured : kernel::Numbering::after_replays;
    op.use = captured->second.first_use;
  }
  if (!stream.capture) op.use = ring.queued++;
  // Only a kernel can find a slot whose number the CPU does not know.
  const bool numbered = op.numbering == kernel::Numbering::fixed;
  op.copies = !numbered || size <= kLargestForKernel;
  op.spins = !numbered || op.words_on_gpu ||
             (peer.may_spin && op.copies && (!peer.remote || size <= kLargestToSpinForNetwork));

  StreamWork& work = channels_->gpu().stream_work();
  const kernel::Condition ready = kernel::condition_of(op, op.use);
  if (!op.spins) channels_->wait_for(stream, ready, op.waiting, sends);
  if (op.copies) {
    const auto tiles = static_cast<uint32_t>(divide_up(size, kernel::kTile));
    return work.launch(stream, std::clamp(tiles, 1U, kernel::kMostSpinning), op);
  }
  std::byte* slot = ring.slot(op.use);
  uint32_t* post = kernel::abi::word_of(op.posts, op.use);
  if (op.spins || (!sends && part.offset == 0)) {
    work.launch(stream, 1, op);
  } else if (sends) {
    work.store(stream, &reinterpret_cast<kernel::SlotHeader*>(slot)[-1].message, op.header.message);
    if (op.tells_length) work.store(stream, post + 1, op.header.length);
  }
  work.copy(stream, sends ? slot : op.own, sends ? op.own : slot, size);
  work.store(stream, post, ready.value + 1);
}

}  // namespace gw
