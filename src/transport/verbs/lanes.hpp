// Which pairs of rails an operation takes.
#pragma once

#include "transport/verbs/wireup.hpp"

namespace gw {

/// An open connection that reaches the memory at both ends.
struct Lane {
  Connection* connection;
  uint32_t lkey;
  uint32_t rkey;
  uint32_t word_rkey;
};

struct Lanes {
  std::array<Lane, kMostRails> open;
  size_t count = 0;
  size_t awaited =
      0;  ///< Those that would follow from a connection or a key that has been asked for.
};

struct LaneRequest {
  int peer;
  VerbsHandle* handle;  ///< Null if the operation has no local memory but the worker's own.
  const std::shared_ptr<PeerKey>& key;  ///< Null if any rail of the peer will do.
  size_t most = 1;
  bool first_remote_rail_only = false;
  std::shared_ptr<PeerKey> word_key{};  ///< Of a signal word that the lanes must reach too.
};

/// Takes the rails that are nearest to the two buffers, or else the best single pair that is left.
/// It starts the connections that it lacks. If it neither finds nor awaits a lane, there is none.
Lanes choose_lanes(Wireup& wireup, const LaneRequest& request);

}  // namespace gw
