#include "transport/control.hpp"

#include "base/settings.hpp"

namespace gw {
namespace {

constexpr int kTag = 0;
/// Below the eager limit of every MPI's shared-memory transport.
constexpr size_t kParcelSize = 3900;

struct Frame {
  uint32_t topic;
  uint32_t size;
};

}  // namespace

Control::Control(const Communicator& comm) : comm_{comm}, inbox_(kMaxEagerLimit + kParcelSize) {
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
  std::vector<std::byte>& parcel = parcels_[peer];
  const Frame frame{static_cast<uint32_t>(topic), static_cast<uint32_t>(head.size() + tail.size())};
  if (parcel.empty()) {
    unflushed_.push_back(peer);
  } else if (parcel.size() + sizeof frame + frame.size > kParcelSize) {
    send(peer, parcel);
  }
  for (const Bytes part : {bytes_of(frame), head, tail}) {
    parcel.insert(parcel.end(), part.begin(), part.end());
  }
}

void Control::send(int peer, std::vector<std::byte>& parcel) {
  outbox_.send(parcel, peer, kTag, comm_.get());
  parcel.clear();
}

void Control::flush() {
  for (const int peer : unflushed_) send(peer, parcels_[peer]);
  unflushed_.clear();
}

void Control::expect_next() {
  GW_MPI(Irecv, inbox_.data(), static_cast<int>(inbox_.size()), MPI_BYTE, MPI_ANY_SOURCE, kTag,
         comm_.get(), &arrival_);
}

void Control::poll() {
  constexpr int kParcelsPerPoll = 64;
  MPI_Status status;
  for (int i = 0; i < kParcelsPerPoll && test_request(arrival_, &status); ++i) {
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
    for (const auto& [peer, parcel] : parcels_) {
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
