// The kernels that wait. One thread runs all streams, so each returns false where the real one
// would spin, and goes on from there at the next try.
#include <span>

#include "doubles/gpu/kernels.hpp"

namespace emulated {
namespace {

using namespace gw::kernel;
namespace abi = gpuwire::detail;

struct OneThread {
  static unsigned index() { return 0; }
  static unsigned size() { return 1; }
  static void sync() {}
  static void fence() {}
  static uint64_t once(const auto& function) { return function(); }
  template <class Word>
  static Word load(const Word* word) {
    return __atomic_load_n(word, __ATOMIC_SEQ_CST);
  }
  template <class Word>
  static void store(Word* word, Word value) {
    std::atomic_ref{* word} = value;
  }
  static uint64_t fetch_add(uint64_t* word, uint64_t term) {
    return std::atomic_ref{*word}.fetch_add(term);
  }
  static uint64_t exchange(uint64_t* word, uint64_t value) {
    return std::atomic_ref{*word}.exchange(value);
  }
  static void add_on_gpu(uint64_t* word, uint64_t term) { fetch_add(word, term); }
};

template <class T>
T* reach(T* pointer, CUcontext context) {
  translate(pointer, sizeof *pointer, context);
  return pointer;
}

/// Stands for abi::poll.
class Poll {
 public:
  bool is_over(bool ready, const abi::Status* status, uint32_t* waiting, bool for_room,
               CUcontext context) {
    const bool over = ready || OneThread::load(&reach(status, context)->failed) != 0;
    if (told_ == !over) return over;
    told_ = !over;
    OneThread::store<uint32_t>(reach(waiting, context), over       ? abi::kNotWaiting
                                                        : for_room ? abi::kWaitingForRoom
                                                                   : abi::kWaitingForData);
    return over;
  }

 private:
  bool told_ = false;
};

bool holds(const Condition& condition, CUcontext context) {
  return is_ready(condition, OneThread::load(reach(condition.word, context)));
}

void translate_channel(gpuwire_device_channel& channel, CUcontext context) {
  constexpr size_t kSlots = (abi::kPacketSlots - 1) * abi::kPacketStride + abi::kLongestPacket;
  constexpr size_t kWords = sizeof(uint32_t) * abi::kPacketSlots * abi::kWordsPerSlot;
  translate(channel.local, channel.local_size, context);
  channel.signals = reach(channel.signals, context);
  channel.state = reach(static_cast<abi::ChannelState*>(channel.state), context);
  if (channel.remote != nullptr) {
    translate(channel.remote, channel.remote_size, context);
    channel.remote_signals = reach(channel.remote_signals, context);
    return;
  }
  translate(channel.out_words, kWords, context);
  translate(channel.out_slots, kSlots, context);
  if (channel.path != GPUWIRE_DEVICE_PINNED) return;
  translate(channel.in_words, kWords, context);
  translate(channel.in_slots, kSlots, context);
}

struct RunningSlotCopy {
  SlotCopy given;
  Poll poll{};

  bool operator()(CUcontext context) {
    SlotCopy op = given;
    op.state = reach(op.state, context);
    const uint64_t use = use_of(op);
    const Condition condition = condition_of(op, use);
    if (op.spins &&
        !poll.is_over(holds(condition, context), op.status, op.waiting, op.fills, context))
      return false;
    translate(op.posts, sizeof(uint32_t) * kQueueSlots * abi::kWordsPerSlot, context);
    std::byte* slot = slot_of(op, use);
    handle_header<OneThread>(
        op,
        reinterpret_cast<std::byte*>(reach(reinterpret_cast<SlotHeader*>(slot) - 1, context) + 1),
        use);
    if (!op.copies) return true;
    Segment segment = segment_of(op, slot);
    translate(segment, context);
    for (unsigned tile = 0; tile * kTile < segment.size; ++tile) work(segment, {tile, 0, 1});
    OneThread::store(abi::word_of(op.posts, use), condition.value + 1);
    count_use(op);
    return true;
  }
};

struct RunningPlanCopy {
  PlanCopy op;
  unsigned blocks;
  std::array<Poll, kMostPlanPeers> polls{};

  bool operator()(CUcontext context) {
    bool ready = true;
    for (uint32_t i = 0; op.spins && i < op.peer_count; ++i) {
      ready &= polls.at(i).is_over(holds(condition_of(op, i), context), op.status,
                                   op.peers[i].waiting, op.fills, context);
    }
    if (!ready) return false;
    const uint32_t step = reach(op.state, context)->steps++;
    const StridedSegment* table = op.table + size_t{step % 2} * op.segment_count;
    translate(table, op.segment_count * sizeof *table, context);
    std::vector<StridedSegment> segments{table, table + op.segment_count};
    for (StridedSegment& segment : segments) translate(segment, context);
    for (unsigned block = 0; block < blocks; ++block)
      work(op, segments.data(), {block, 0, 1}, blocks);
    for (PlanCopy::Peer& peer : std::span{op.peers, op.peer_count})
      peer.word = reach(peer.word, context);
    post<OneThread>(op, step);
    return true;
  }
};

struct RunningChannelOp {
  ChannelOp op;
  unsigned blocks;
  abi::Put put{op.put};
  std::optional<uint64_t> goal{};  ///< In signals for a wait, and in packets for a put.
  Poll poll{};

  bool step(const gpuwire_device_channel& channel) {
    if (op.signals > 0) {
      if (!goal) goal = abi::take_signals<OneThread>(channel, op.signals);
      return abi::try_wait<OneThread>(channel, *goal);
    }
    if (channel.remote != nullptr) {
      // One block at a try, so that a signal which came too early would be seen.
      abi::put_mapped<OneThread>(channel, op.put, goal.value_or(0), blocks);
      return (goal = goal.value_or(0) + 1) == blocks;
    }
    if (!goal && !abi::try_put<OneThread>(channel, put)) return false;
    if (!goal) goal = abi::state_of(channel).packets_out;
    return channel.path != GPUWIRE_DEVICE_RDMA || abi::are_sent<OneThread>(channel, *goal);
  }

  bool operator()(CUcontext context) {
    gpuwire_device_channel channel = op.channel;
    translate_channel(channel, context);
    return poll.is_over(step(channel), &abi::status_of(channel), channel.waiting, op.signals == 0,
                        context);
  }
};

struct RunningAllreduce {
  Allreduce op;
  unsigned blocks;
  std::optional<uint32_t> call{};
  std::array<Poll, kMostSources> polls{};

  void run(Reduce reduce, CUcontext context) const {
    translate(reduce, context);
    for (unsigned block = 0; block < blocks; ++block) work(reduce, {block, 0, 1}, blocks);
  }

  bool has_come(const AllreduceState& state, uint32_t number, uint32_t place) const {
    const uint64_t own = flag_of(op, number);
    for (unsigned block = 0; block < blocks; ++block) {
      const uint64_t flag = OneThread::load(&state.flags[number % 2][block][place]);
      if (flag >> 32 != own >> 32) return false;
      if (flag != own) OneThread::store(&op.status->mismatch, op.ranks[place] + 1);
    }
    return true;
  }

  bool operator()(CUcontext context) {
    AllreduceState& state = *reach(op.states[op.own], context);
    if (!call) {
      if (op.has_turn && !abi::has_reached(state.turn, op.turn)) return false;
      call = state.calls;
      run(op.publish[*call % 2], context);
      for (uint32_t place = 0; place < op.count; ++place) {
        for (unsigned block = 0; place != op.own && block < blocks; ++block) {
          OneThread::store(&reach(op.states[place], context)->flags[*call % 2][block][op.own],
                           flag_of(op, *call));
        }
      }
    }
    bool ready = true;
    for (uint32_t place = 0; place < op.count; ++place) {
      ready &= place == op.own || polls.at(place).is_over(has_come(state, *call, place), op.status,
                                                          op.waiting[place], false, context);
    }
    if (!ready) return false;
    run(op.combine[*call % 2], context);
    state.calls = *call + 1;
    if (op.ends_turn) state.turn = op.turn + 1;
    return true;
  }
};

}  // namespace

CUresult launch_slot_copy(CUstream stream, unsigned, const void* arguments) {
  return enqueue(stream, RunningSlotCopy{*static_cast<const SlotCopy*>(arguments)});
}

CUresult launch_plan_copy(CUstream stream, unsigned blocks, const void* arguments) {
  return enqueue(stream, RunningPlanCopy{*static_cast<const PlanCopy*>(arguments), blocks});
}

CUresult launch_channel_op(CUstream stream, unsigned blocks, const void* arguments) {
  return enqueue(stream, RunningChannelOp{*static_cast<const ChannelOp*>(arguments), blocks});
}

CUresult launch_allreduce(CUstream stream, unsigned blocks, const void* arguments) {
  return enqueue(stream, RunningAllreduce{*static_cast<const Allreduce*>(arguments), blocks});
}

}  // namespace emulated
