#pragma once

#include <gpuwire/stream.h>

#include "stream/channel_set.hpp"

namespace gw {

/// An exchange that is matched and registered once. A step is one kernel that gathers the pieces
/// into the peers' slots, and one that scatters what has come.
class Plan {
 public:
  /// Collective, without the lock. If `describe` throws on one rank, this throws on all.
  Plan(Session& session, Proxy& proxy, const std::function<std::vector<gpuwire_piece>()>& describe);

  ChannelSet& channels() { return *channels_; }
  void start(void* stream);
  void finish(void* stream);

 private:
  struct Checked {
    size_t number;  ///< In the caller's list.
    Buffer buffer;
  };
  /// The pieces of one direction, by peer.
  using Lists = std::map<int, std::vector<Checked>>;
  using Launches = std::vector<kernel::PlanCopy>;

  static void require_agreement(const Communicator& comm, const Lists& out, const Lists& in);
  Launches prepare(const Lists& lists, bool sends);
  UserStream prepare_call(void* stream);
  void run(const Launches& launches, const UserStream& target);

  std::optional<ChannelSet> channels_;
  std::vector<Owned> tables_;
  Launches gather_;
  Launches scatter_;
  std::string routes_;  ///< For profilers.
  size_t sent_bytes_ = 0;
  std::optional<unsigned> in_flight_ = 0;  ///< Unknown once a graph may replay a call.
};

}  // namespace gw
