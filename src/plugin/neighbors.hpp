// Neighbourhood collectives, as sends and receives on the shadow communicator. So they need no
// agreement among all ranks, and each pair takes the path that suits its two buffers.
#pragma once

#include "collective/call.hpp"
#include "plugin/receiving.hpp"

namespace gw::plugin {

/// A rank's neighbours, in the order of a call's blocks.
struct Neighbors {
  explicit Neighbors(MPI_Comm comm);

  void count_into(CallRanks& ranks) const {
    ranks.sources = static_cast<int>(sources.size());
    ranks.destinations = static_cast<int>(destinations.size());
  }
  /// False if the MPI is sure to refuse the call.
  bool can_take(const CollectiveCall& call) const;

  int topology = MPI_UNDEFINED;
  std::vector<int> sources;
  std::vector<int> destinations;
};

/// The messages of one call, checked. Use it without the lock.
class NeighborExchange {
 public:
  /// If it is `persistent`, all ranks must make one. The small blocks for each neighbour then
  /// travel as one message, which one kernel packs and one unpacks.
  NeighborExchange(const char* name, Team& team, const Neighbors& neighbors, CollectiveCall call,
                   bool persistent);

  RequestPtr start() const;

 private:
  struct Message {
    int peer;
    Typed typed;
  };
  struct Outgoing : Message {
    std::optional<Buffer> gpu;
  };
  struct Incoming : Message {
    RecvBuffer buffer;
  };

  std::vector<Message> merged(const std::vector<Message>& messages);

  const char* name_;
  std::shared_ptr<Team> team_;
  int tag_;
  std::vector<std::shared_ptr<void>> types_;
  std::optional<size_t> gpu_bytes_;  ///< That it receives there. Empty if all is on the host.
  std::vector<Outgoing> outgoing_;
  std::vector<Incoming> incoming_;
};

}  // namespace gw::plugin
