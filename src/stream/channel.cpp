#include "stream/channel.hpp"

#include <bit>

namespace gw {

Channel::Channel(Session& session, Proxy& proxy, std::span<const int> peers, void* buffer,
                 size_t size)
    : buffer_{static_cast<std::byte*>(buffer), size} {
  using kernel::abi::kLongestPacket;
  static_assert(SlotRing::kFront + kLongestPacket == kernel::abi::kPacketStride);
  // The documented bound for a peer, which has three rings through host memory.
  static_assert(3 * kernel::kQueueSlots * kernel::abi::kPacketStride + sizeof(HostWords) +
                    sizeof(GpuWords) <=
                64 * KiB);
  const Communicator comm = Communicator::duplicate(session.comm().get());
  Gpu& gpu = current_gpu_of_all(session);
  const std::map<int, Naming> namings = match_peers(comm, peers);
  ChannelSet::Params params{"channel", SlotUse::packets, {}};
  comm.together([&] {
    for (const auto& [rank, naming] : namings) {
      if (!naming.named_by) {
        throw Error{GPUWIRE_ERR_ARGUMENT, "the channels disagree: this rank names rank ", rank,
                    ", which does not name it. Peers must name each other."};
      }
      params.sizes[rank] = {kLongestPacket, kLongestPacket};
    }
    if (size == 0 && !namings.empty())
      throw Error{GPUWIRE_ERR_ARGUMENT,
                  "the buffer is empty. A rank that has peers needs at least one byte."};
    if (size == 0) return;
    params.buffer = check_buffer(buffer, size, session.worker.gpus());
    require_on_gpu(gpu, params.buffer.allocation);
  });
  channels_.emplace(session, proxy, gpu, std::move(params));
}

gpuwire_device_channel Channel::device(int rank) {
  if (rank == MPI_PROC_NULL) return {};
  const ChannelSet::Peer& peer = channels_->peer(rank);
  const bool rdma = peer.route.path == GPUWIRE_PATH_RDMA;
  const bool mapped = peer.route.path == GPUWIRE_PATH_IPC;
  return {.local = reinterpret_cast<char*>(buffer_.data),
          .remote = reinterpret_cast<char*>(peer.mapped_buffer),
          .local_size = buffer_.size,
          .remote_size = peer.buffer_size,
          .signals = rdma ? &peer.host_words->signals : &peer.gpu_words->signals,
          .remote_signals = mapped ? &peer.mapped_words->signals : nullptr,
          .out_words = &peer.out.words->value,
          .in_words = &peer.delivered.words->value,
          .out_slots = reinterpret_cast<char*>(peer.out.slots),
          .in_slots = reinterpret_cast<char*>(peer.delivered.slots),
          .state = &peer.gpu_words->channel,
          .status = &channels_->status(),
          .waiting = &peer.host_words->waiting,
          .peer = rank,
          .path = rdma            ? GPUWIRE_DEVICE_RDMA
                  : !mapped       ? GPUWIRE_DEVICE_PINNED
                  : peer.same_gpu ? GPUWIRE_DEVICE_SAME_GPU
                                  : GPUWIRE_DEVICE_MAPPED};
}

void Channel::put(int rank, const kernel::abi::Packet& put, void* stream) {
  channels_->check();
  if (rank == MPI_PROC_NULL) return;
  const kernel::ChannelOp op{device(rank), put, 0};
  if (!kernel::abi::fits(op.channel, put)) {
    throw Error{GPUWIRE_ERR_ARGUMENT,
                "a put of ",
                put.size,
                " bytes from offset ",
                put.from,
                " to offset ",
                put.to,
                " lies outside a buffer. The buffer has ",
                buffer_.size,
                " bytes here and ",
                op.channel.remote_size,
                " on rank ",
                rank,
                "."};
  }
  const TraceRange trace{"queue a put on a channel"};
  // The blocks share the signal, so their number must divide it.
  const size_t tiles =
      op.channel.remote != nullptr ? put.size / (kernel::kThreads * sizeof(kernel::Wide)) : 1;
  const auto blocks =
      static_cast<uint32_t>(std::bit_floor(std::clamp<size_t>(tiles, 1, kernel::abi::kSignal)));
  StreamWork& work = channels_->gpu().stream_work();
  work.launch(work.inspect(stream), blocks, op);
  channels_->counters().add_call(put.size);
}

void Channel::wait(int rank, size_t count, void* stream) {
  channels_->check();
  const kernel::ChannelOp op{device(rank), {}, count};
  if (count > UINT32_MAX)
    throw Error{GPUWIRE_ERR_ARGUMENT,     "a wait for ", count,
                " signals. The most is ", UINT32_MAX,    "."};
  if (rank == MPI_PROC_NULL || count == 0) return;
  const TraceRange trace{"queue a wait on a channel"};
  StreamWork& work = channels_->gpu().stream_work();
  work.launch(work.inspect(stream), 1, op);
  channels_->counters().add_call(0);
}

}  // namespace gw
