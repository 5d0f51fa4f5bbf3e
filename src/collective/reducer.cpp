#include "collective/reducer.hpp"

#include "collective/algorithms.hpp"

namespace gw {
namespace {

constexpr size_t kSlotsOffset = round_up(sizeof(kernel::AllreduceState), 256);

/// Puts the steps of a schedule on a stream.
class Enqueuer final : public ScheduleCursor::Visitor {
 public:
  /// If it is `empty`, the messages have no bytes.
  Enqueuer(Queue& queue, const UserStream& stream, bool empty)
      : queue_{queue}, stream_{stream}, empty_{empty} {}

  void send(int peer, const Buffer& buffer) override { add(GPUWIRE_SEND, peer, buffer); }
  void receive(int peer, const Buffer& buffer) override { add(GPUWIRE_RECEIVE, peer, buffer); }
  void reduce(const kernel::Reduce& reduce) override {
    if (empty_) return;
    queue_.channels().gpu().stream_work().launch(stream_, kernel::blocks_for(reduce), reduce);
  }
  void end_step() { queue_.enqueue_checked(std::exchange(transfers_, {}), stream_); }

 private:
  void add(gpuwire_direction direction, int peer, const Buffer& buffer) {
    transfers_.push_back({direction, peer, buffer.range.data, empty_ ? 0 : buffer.range.size});
  }

  Queue& queue_;
  UserStream stream_;
  bool empty_;
  std::vector<gpuwire_transfer> transfers_;
};

}  // namespace

Reducer::Reducer(Session& session, Proxy& proxy, Team& team) {
  Gpu& gpu = current_gpu_of_all(session);
  const Communicator comm = Communicator::duplicate(session.comm().get());
  std::vector<int> peers;
  comm.together([&] {
    const WorkerLock lock{session.worker};
    tree_ = &team.tree();
    size_t slots = 1;
    for (const size_t size : {size_t{1}, GiB}) {  // One size for each algorithm.
      const Schedule schedule = algorithms::allreduce(*tree_, size, false);
      slots = std::max(slots, schedule.slots());
      for (const Schedule::Action& action : schedule.actions()) {
        if (action.kind != Schedule::Action::reduce) peers.push_back(action.peer);
      }
    }
    // Each rank reads the whole input of every other, which repays itself only up to here.
    if (!tree_->spans_nodes() && tree_->size() > 1 && tree_->size() <= int{Tree::kRadix})
      largest_direct_ = tree_->size() <= 4 ? 1 * MiB : 256 * KiB;
    scratch_.emplace(session, gpu, 8 * MiB - 2 * largest_direct_);
    fragment_size_ = round_down(scratch_->buffer.range.size / slots, Schedule::kSlotAlignment);
    if (fragment_size_ == 0) {
      throw Error{GPUWIRE_ERR_NO_MEMORY,
                  "no GPU scratch is left. Destroy other reducers, or raise GPUWIRE_GPU_LIMIT."};
    }
  });
  GW_MPI(Allreduce, MPI_IN_PLACE, &fragment_size_, 1, MPI_UINT64_T, MPI_MIN, comm.get());
  queue_.emplace(session, proxy, peers, "reducer", kSlotsOffset + 2 * largest_direct_);
  if (largest_direct_ > 0) prepare_direct(comm);
}

void Reducer::prepare_direct(const Communicator& comm) {
  kernel::Allreduce op{};
  op.status = &channels().status();
  op.same_gpu = true;
  int all_mapped = 1;
  for (const int rank : tree_->order()) {
    const uint32_t place = op.count++;
    std::byte* shared = channels().shared();
    if (rank == comm.rank()) {
      op.own = place;
    } else if (const ChannelSet::Peer& peer = channels().peer(rank); peer.in.words_on_gpu()) {
      shared = peer.mapped_shared;
      op.waiting[place] = &peer.host_words->waiting;
      op.same_gpu = op.same_gpu && peer.same_gpu;
    } else {
      all_mapped = 0;
    }
    op.ranks[place] = rank;
    op.states[place] = reinterpret_cast<kernel::AllreduceState*>(shared);
    for (const size_t parity : {0, 1}) {
      std::byte* slot = shared + kSlotsOffset + parity * largest_direct_;
      op.combine[parity].from[place] = slot;
      if (rank == comm.rank()) op.publish[parity].to[0] = slot;
    }
  }
  GW_MPI(Allreduce, MPI_IN_PLACE, &all_mapped, 1, MPI_INT, MPI_MIN, comm.get());
  if (all_mapped != 0) direct_ = op;
}

/// A long call moves nothing here, but the ranks still compare their sizes.
void Reducer::enqueue_direct(const UserStream& stream, Range in, std::byte* out,
                             kernel::ReduceOp reduce_op) {
  kernel::Allreduce op = *direct_;
  const bool whole = in.size <= largest_direct_;
  const size_t size = whole ? in.size : 0;
  for (const size_t parity : {0, 1}) {
    kernel::Reduce& publish = op.publish[parity];
    kernel::Reduce& combine = op.combine[parity];
    publish.from[0] = combine.from[op.own] = in.data;
    combine.to[0] = out;
    publish.size = combine.size = size;
    publish.targets = publish.sources = combine.targets = 1;
    combine.sources = op.count;
    combine.reduce_op = reduce_op;
  }
  op.message = digest_of(in.size);
  op.turn = started_;
  op.has_turn = !stream.capture;
  op.ends_turn = op.has_turn && whole;
  // The blocks of all the ranks fit on one GPU together.
  const size_t blocks = std::clamp<size_t>(divide_up(size, kernel::kThreads * sizeof(kernel::Wide)),
                                           1, 2 * kernel::kMostSpinning / op.count);
  channels().gpu().stream_work().launch(stream, static_cast<uint32_t>(blocks), op);
}

void Reducer::enqueue(const CollectiveCall& call, void* stream) {
  const auto reduce_op = call.reduce_op();
  if (!reduce_op || kernel::is_padded(reduce_op->data_type)) {
    throw Error{GPUWIRE_ERR_UNSUPPORTED,
                "a reducer lacks this operation on this type. Use gpuwire_allreduce."};
  }
  Gpu& gpu = channels().gpu();
  const size_t size = call.in.count * datatype_of(call.in.type)->layout.size();
  const auto area = [&](const Operand& operand) {
    const Range range{pointer_to(address_of(operand.data)), size};
    if (size == 0) return scratch_->buffer;
    require_on_gpu(gpu, checked_allocation_of(range));
    return Buffer{range, {}, &gpu};
  };
  const std::array areas{area(call.in), area(call.out), scratch_->buffer};
  channels().check();
  StreamWork& work = gpu.stream_work();
  const UserStream target = work.inspect(stream);

  // Calls share their memory, so each waits for the last, which may be on another stream.
  const std::lock_guard lock{mutex_};
  uint32_t* turn = &reinterpret_cast<kernel::AllreduceState*>(channels().shared())->turn;
  if (target.capture) {
    capture_order_.require(target, "a reducer's calls");
  } else if (std::exchange(last_stream_, stream) != stream || !direct_) {
    work.wait_for(target, {turn, started_, false});
  }
  if (direct_)
    enqueue_direct(target, areas[0].range.part(0, size), areas[1].range.data, *reduce_op);
  if (!direct_ || size > largest_direct_) {
    // A rank whose count is 0 takes part too, or others that differ from it would wait for ever.
    const Schedule schedule =
        algorithms::allreduce(*tree_, std::max<size_t>(size, 1), call.in.data == call.out.data);
    Enqueuer enqueuer{*queue_, target, size == 0};
    for (ScheduleCursor steps{schedule, areas, fragment_size_, *reduce_op};
         steps.next_step(enqueuer);)
      enqueuer.end_step();
    if (!target.capture) work.store(target, turn, started_ + 1);
  }
  if (!target.capture) ++started_;
  channels().counters().add_call(size);
}

}  // namespace gw
