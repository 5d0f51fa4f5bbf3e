// Small messages between workers, each of which runs a handler when it arrives.
#pragma once

#include "transport/endpoint.hpp"

namespace gw {

/// Each layer numbers its own messages, from its first id on.
using AmId = uint8_t;
inline constexpr AmId kTransportAms = 0;
inline constexpr AmId kCoreAms = 8;
inline constexpr AmId kP2pAms = 16;
inline constexpr AmId kCollectiveAms = 24;
inline constexpr AmId kWindowAms = 32;
inline constexpr AmId kAmIds = 40;

/// Registered memory in which a packet has arrived.
class ReceiveBuffer {
 public:
  struct Release {
    void operator()(ReceiveBuffer* buffer) const { buffer->release(); }
  };
  using Kept = std::unique_ptr<ReceiveBuffer, Release>;

  /// Keeps the packet in place after its handler has returned. Null if buffers are running out.
  virtual Kept keep() = 0;
  virtual MemHandle& handle() = 0;

 protected:
  ~ReceiveBuffer() = default;
  virtual void release() = 0;
};

struct AmMessage {
  int peer;
  Bytes bytes;                      ///< Valid while the handler runs.
  ReceiveBuffer* buffer = nullptr;  ///< Null unless the network card has written the bytes.
};

/// Frames messages into packets, and keeps their order whichever endpoints carry them.
class ActiveMessages {
 public:
  using Handler = std::function<void(AmMessage& message)>;

  /// What a packet adds to a lone message.
  static constexpr size_t kOverhead = 16;

  explicit ActiveMessages(int ranks) : peers_(ranks) {}

  /// `fallback` must reach every peer, and never say "try again".
  void set_fallback(Transport& fallback) { fallback_ = &fallback; }
  /// Ordered messages take this endpoint whenever it has room. The first one offered is kept.
  void prefer(int peer, Endpoint& endpoint);

  void listen(AmId id, Handler handler) { handlers_.at(id) = std::move(handler); }

  /// In order. What is posted to a peer between two submits travels together.
  template <class Head>
  void post(int peer, AmId id, const Head& head, Bytes tail = {}) {
    append(peer, id, bytes_of(head), tail);
  }
  void submit();

  /// At once, and in no order with the rest. As Endpoint::am.
  template <class Head>
  static bool send(Endpoint& endpoint, AmId id, const Head& head, const Local& payload,
                   Completion* completion) {
    struct {
      PacketHeader packet;
      Frame frame;
      Head head;
    } header{{kUnordered}, {id, static_cast<uint32_t>(sizeof head + payload.range.size)}, head};
    static_assert(sizeof header == kOverhead + sizeof head);
    return endpoint.am(bytes_of(header), payload, completion);
  }
  /// The same over the fallback.
  template <class Head>
  void send(int peer, AmId id, const Head& head, Bytes tail) {
    if (!open_) return;
    if (deferred_) return post(peer, id, head, tail);
    send(fallback_->endpoint(peer), id, head, local_of(tail), nullptr);
  }
  /// While this is on, only submit() uses the fallback, and it sends what the others have left.
  void defer(bool on) { deferred_ = on; }

  /// For transports. Sends an ordered packet again, over the fallback, since it may have been lost.
  void repeat(int peer, Bytes packet);
  /// For transports. Runs the handlers of a packet. Throws if it is malformed.
  void deliver(int peer, Bytes packet, ReceiveBuffer* buffer = nullptr);

  /// From now on, messages are dropped.
  void close() { open_ = false; }

 private:
  static constexpr uint64_t kUnordered = UINT64_MAX;

  struct PacketHeader {
    uint64_t sequence;
  };

  struct Frame {
    uint32_t id;
    uint32_t size;
  };

  struct Peer {
    int rank;
    Endpoint* preferred = nullptr;
    std::vector<std::byte> posted{};
    uint64_t sent = 0;
    uint64_t delivered = 0;
    std::map<uint64_t, std::vector<std::byte>> ahead{};  ///< Packets that have overtaken others.
  };

  Peer& peer_of(int rank);
  void append(int peer, AmId id, Bytes head, Bytes tail);
  void submit(Peer& peer);
  void dispatch(int peer, Bytes frames, ReceiveBuffer* buffer);

  std::array<Handler, kAmIds> handlers_;
  Transport* fallback_ = nullptr;
  std::vector<std::unique_ptr<Peer>> peers_;
  std::vector<Peer*> unsubmitted_;
  bool open_ = true;
  bool deferred_ = false;
  std::vector<std::pair<int, std::vector<std::byte>>> to_repeat_;  ///< By peer.
};

}  // namespace gw
