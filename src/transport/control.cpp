#include "transport/control.hpp"

#include "base/settings.hpp"

namespace gw {
namespace {

constexpr int kTag = 0;

struct Frame {
  uint32_t topic;
  uint32_t size;
};

}  // namespace

Control::Control(const Communicator& comm, bool all_remote)
    : comm_{comm},
      rings_{comm, !all_remote},
      ring_inbox_(Ring::kCapacity),
      inbox_(kMaxEagerLimit) {  // An error's text may be longer than a letter.
  listen(Topic::parcel_sent, [this](int, Bytes) { ++announced_; });
  expect_next();
}

Control::~Control() {
  if (arrival_ == MPI_REQUEST_NULL) return;
  warn_if_mpi_failed(PMPI_Cancel(&arrival_), "MPI_Cancel");
  warn_if_mpi_failed(PMPI_Wait(&arrival_, MPI_STATUS_IGNORE), "MPI_Wait");
}

void Control::listen(Topic topic, Listener listener) {
  listeners_.at(static_cast<size_t>(topic)) = std::move(listener);
}

void Control::append(int peer, Topic topic, Bytes head, Bytes tail) {
  if (state_ != State::open) return;
  auto found = queues_.find(peer);
  if (found == queues_.end()) found = queues_.emplace(peer, Queue{peer, rings_.to(peer)}).first;
  Queue& queue = found->second;
  if (!std::exchange(queue.listed, true)) unflushed_.push_back(&queue);
  const Frame frame{static_cast<uint32_t>(topic), static_cast<uint32_t>(head.size() + tail.size())};
  // A send is over once its payload is posted, so the payload must leave without our help.
  const bool by_mpi = queue.ring == nullptr || topic == Topic::payload;
  if (by_mpi && queue.for_mpi.size() + sizeof frame + frame.size > kLargestLetter) send(queue);
  std::vector<std::byte>& parcel = by_mpi ? queue.for_mpi : queue.for_ring;
  for (const Bytes part : {bytes_of(frame), head, tail}) {
    parcel.insert(parcel.end(), part.begin(), part.end());
  }
}

void Control::send(Queue& queue) {
  if (queue.for_mpi.empty()) return;
  outbox_.send(queue.for_mpi, queue.peer, kTag, comm_.get());
  queue.for_mpi.clear();
  if (queue.ring != nullptr) append(queue.peer, Topic::parcel_sent, {}, {});
}

/// Writes as many whole messages as the ring has room for.
void Control::write(Queue& queue) {
  std::vector<std::byte>& waiting = queue.for_ring;
  if (waiting.empty()) return;
  const size_t room = queue.ring->room(waiting.size());
  size_t size = room >= waiting.size() ? waiting.size() : 0;
  while (size < waiting.size()) {
    Bytes rest = Bytes{waiting}.subspan(size);
    const size_t end = size + sizeof(Frame) + take<Frame>(rest).size;
    if (end > room) break;
    size = end;
  }
  queue.ring->write({waiting.data(), size});
  waiting.erase(waiting.begin(), waiting.begin() + static_cast<ptrdiff_t>(size));
}

void Control::flush() {
  std::erase_if(unflushed_, [this](Queue* queue) {
    send(*queue);
    write(*queue);
    queue->listed = !queue->for_ring.empty();
    return !queue->listed;
  });
}

bool Control::parcels_have_left(int peer) const {
  return queues_.at(peer).for_mpi.empty() && !outbox_.holds_any_for(peer);
}

void Control::expect_next() {
  GW_MPI(Irecv, inbox_.data(), static_cast<int>(inbox_.size()), MPI_BYTE, MPI_ANY_SOURCE, kTag,
         comm_.get(), &arrival_);
}

void Control::poll(bool thorough) {
  bool heard = false;
  for (Ring& ring : rings_.inbound()) {
    const size_t size = ring.read(ring_inbox_.data());
    if (size == 0 || state_ != State::open) continue;
    dispatch(rings_.ranks()[&ring - rings_.inbound().data()], {ring_inbox_.data(), size});
    heard = true;
  }
  // The MPI's progress loop is slow beside a ring. Peers that have one announce their parcels.
  const bool all_have_rings = rings_.inbound().size() == static_cast<size_t>(comm_.size());
  const bool mpi_can_wait = announced_ <= 0 && ((heard && !thorough) || all_have_rings);
  if (mpi_can_wait && ++polls_without_mpi_ < 64) return;
  polls_without_mpi_ = 0;

  constexpr int kParcelsPerPoll = 64;
  MPI_Status status;
  for (int i = 0; i < kParcelsPerPoll && test_request(arrival_, &status); ++i) {
    if (rings_.to(status.MPI_SOURCE) != nullptr) --announced_;
    if (state_ == State::open) dispatch(status.MPI_SOURCE, {inbox_.data(), byte_count(status)});
    expect_next();
  }
  outbox_.reap();
}

void Control::dispatch(int peer, Bytes parcel) {
  while (!parcel.empty()) {
    const auto frame = take<Frame>(parcel);
    if (frame.topic >= listeners_.size() || frame.size > parcel.size()) {
      throw Error{GPUWIRE_ERR_PEER, "rank ", peer,
                  " sent a malformed control message. Run one build on all ranks."};
    }
    if (listeners_[frame.topic]) listeners_[frame.topic](peer, parcel.first(frame.size));
    parcel = parcel.subspan(frame.size);
  }
}

bool Control::try_close() {
  if (state_ == State::open) {
    flush();
    // Messages keep their order, so a peer that has matched this one has matched all the others.
    for (const auto& [peer, queue] : queues_) {
      GW_MPI(Issend, nullptr, 0, MPI_BYTE, peer, kTag, comm_.get(),
             &closing_.emplace_back(MPI_REQUEST_NULL));
    }
    state_ = State::await_peers;
  }
  poll();
  while (!closing_.empty() && test_request(closing_.back())) closing_.pop_back();
  if (!closing_.empty() || !outbox_.empty()) return false;
  if (state_ == State::await_all) return true;
  GW_MPI(Ibarrier, comm_.get(), &closing_.emplace_back(MPI_REQUEST_NULL));
  state_ = State::await_all;
  return false;
}

}  // namespace gw
