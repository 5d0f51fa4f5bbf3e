#pragma once

#include <deque>

#include "p2p/private_comm.hpp"
#include "stream/slot_ring.hpp"

namespace gw {

/// Stands in for a peer on another node: empties the outgoing channel into messages, and fills the
/// incoming one from them. A slot header's message is the tag. Needs the proxy's lock.
class ProxyConnection {
 public:
  /// `slots` covers the slots of both channels.
  ProxyConnection(PrivateComm& comm, int peer, const SlotRing& out, const SlotRing& in,
                  Buffer slots);

  /// True if anything moved. Throws once the peer or the link has failed.
  bool advance();
  /// Stops, and has the peer fail too.
  void report_failure();
  void stop() { stopped_ = true; }
  /// True if no receive is unfinished.
  bool received_all() const;
  /// Ends the sends that have not matched. True once every send is done.
  bool abandon_sends() const;

 private:
  Buffer part_of(std::byte* slot, size_t size) const;
  bool send_full_slots();
  bool receive_into_free_slots();

  PrivateComm& comm_;
  int peer_;
  int failure_tag_ = max_tag();
  const SlotRing& out_;
  const SlotRing& in_;
  Buffer slots_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  std::deque<Pooled<Send>> sending_;
  std::deque<RequestPtr> receiving_;
  bool stopped_ = false;
};

}  // namespace gw
