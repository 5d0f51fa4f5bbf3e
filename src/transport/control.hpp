// Small, ordered messages between the ranks' engines. They travel through shared memory within
// a node, and otherwise over the host MPI.
#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <unordered_map>
#include <vector>

#include "base/names.hpp"
#include "transport/outbox.hpp"
#include "transport/rings.hpp"

namespace gw {

enum class Topic : uint8_t {
  // To the sender of a message.
  grant,
  decline,
  receiver_failed,
  // To its receiver.
  payload,  ///< Always over the MPI, and so in no order with the rest.
  refusal,
  sender_failed,
  // To the engine.
  goodbye,
  parcel_sent,
  // To a team.
  vote,
  report,
  collective_offer,
  collective_failed,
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

inline std::string_view text_in(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class Control {
 public:
  using Listener = std::function<void(int peer, Bytes message)>;
  /// Tags from this one up are free for other users of the communicator.
  static constexpr int kFirstFreeTag = 1;

  /// Collective. With `all_remote`, ranks of a node share no memory.
  Control(const Communicator& comm, bool all_remote);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control();

  const Communicator& comm() const { return comm_; }
  const std::vector<int>& ranks_of_node() const { return rings_.ranks(); }
  size_t local_rank() const { return rings_.local_rank(); }
  /// True while something that was posted has not left.
  bool backed_up() const { return !unflushed_.empty(); }
  void listen(Topic topic, Listener listener);

  /// What is posted to a peer between two flushes travels together.
  template <class Head>
  void post(int peer, Topic topic, const Head& head, Bytes tail = {}) {
    append(peer, topic, bytes_of(head), tail);
  }
  void flush();
  /// True once the MPI needs no more calls here to deliver what has been posted to the peer.
  bool parcels_have_left(int peer) const;
  /// Hands what has arrived to the listeners. Unless `thorough`, it may leave some for later.
  void poll(bool thorough = false);
  /// Hands the messages of one parcel to the listeners. Throws if it is malformed.
  void dispatch(int peer, Bytes parcel);

  /// Collective, and non-blocking: call until it returns true. From the first call on, messages
  /// are dropped; after the last, none is in flight.
  bool try_close();

 private:
  /// What waits to go to one peer.
  struct Queue {
    int peer;
    Ring* ring;
    bool listed = false;
    std::vector<std::byte> for_ring{};
    std::vector<std::byte> for_mpi{};
  };

  void append(int peer, Topic topic, Bytes head, Bytes tail);
  void send(Queue& queue);
  static void write(Queue& queue);
  void expect_next();

  const Communicator& comm_;
  std::array<Listener, static_cast<size_t>(Topic::first_transport) + kTransportNames.size()>
      listeners_;
  Outbox outbox_;
  NodeRings rings_;
  std::unordered_map<int, Queue> queues_;
  std::vector<Queue*> unflushed_;
  std::vector<std::byte> ring_inbox_;
  std::vector<std::byte> inbox_;
  int announced_ = 0;  ///< Parcels on their way. One may arrive before its announcement.
  unsigned polls_without_mpi_ = 0;
  MPI_Request arrival_ = MPI_REQUEST_NULL;
  enum class State : uint8_t { open, await_peers, await_all } state_ = State::open;
  std::vector<MPI_Request> closing_;
};

}  // namespace gw
