// Small, ordered messages between the ranks' engines. They travel over the host MPI.
#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <unordered_map>
#include <vector>

#include "base/names.hpp"
#include "transport/outbox.hpp"

namespace gw {

enum class Topic : uint8_t {
  grant,
  receiver_failed,
  payload,
  refusal,
  sender_failed,
  goodbye,
  first_transport,  ///< Each transport has a topic of its own, from here on.
};

constexpr Topic topic_of(TransportId id) {
  return static_cast<Topic>(static_cast<size_t>(Topic::first_transport) + index_of(id));
}

template <class T>
Bytes bytes_of(const T& value) {
  static_assert(std::is_trivially_copyable_v<T>);
  return std::as_bytes(std::span{&value, 1});
}

/// Takes a T off the front of a message.
template <class T>
T take(Bytes& bytes) {
  static_assert(std::is_trivially_copyable_v<T>);
  if (bytes.size() < sizeof(T)) {
    throw Error{GPUWIRE_ERR_PEER, "a control message is too short. Run one build on all ranks."};
  }
  T value;
  std::memcpy(&value, bytes.data(), sizeof(T));
  bytes = bytes.subspan(sizeof(T));
  return value;
}

class Control {
 public:
  using Listener = std::function<void(int peer, Bytes message)>;
  /// Tags from this one up are free for other users of the communicator.
  static constexpr int kFirstFreeTag = 1;

  explicit Control(const Communicator& comm);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control();

  const Communicator& comm() const { return comm_; }
  void listen(Topic topic, Listener listener);

  /// What is posted to a peer between two flushes travels as one MPI message.
  template <class Head>
  void post(int peer, Topic topic, const Head& head, Bytes tail = {}) {
    append(peer, topic, bytes_of(head), tail);
  }
  void flush();
  /// Hands what has arrived to the listeners.
  void poll();

  /// Collective, and non-blocking: call until it returns true. From the first call on, messages
  /// are dropped; after the last, none is in flight.
  bool try_close();

 private:
  void append(int peer, Topic topic, Bytes head, Bytes tail);
  void send(int peer, std::vector<std::byte>& parcel);
  void expect_next();
  void dispatch(int peer, Bytes parcel);

  const Communicator& comm_;
  std::array<Listener, static_cast<size_t>(Topic::first_transport) + kTransportNames.size()>
      listeners_;
  Outbox outbox_;
  std::unordered_map<int, std::vector<std::byte>> parcels_;
  std::vector<int> unflushed_;
  std::vector<std::byte> inbox_;
  MPI_Request arrival_ = MPI_REQUEST_NULL;
  enum class State : uint8_t { open, await_peers, await_all } state_ = State::open;
  std::vector<MPI_Request> closing_;
};

}  // namespace gw
