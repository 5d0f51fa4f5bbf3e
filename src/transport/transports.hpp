#pragma once

#include <array>
#include <vector>

#include "base/settings.hpp"
#include "transport/mapped/mapped_transport.hpp"

namespace gw {

/// How a peer is connected to this rank.
struct Link {
  bool self = false;
  bool same_node = false;
  TransportId network = TransportId::mpi;
};

/// The transports of one rank. All ranks agree on the one that is used between nodes.
class Transports {
 public:
  /// Collective. Throws on all ranks if the settings force what some rank cannot do.
  Transports(const Settings& settings, Control& control, Counters& counters);

  Transport& operator[](TransportId id) const { return *open_[index_of(id)]; }
  bool is_open(TransportId id) const { return open_[index_of(id)] != nullptr; }
  Link link_to(int peer) const;
  size_t ranks_on_node() const { return node_.size(); }

  Transport& network() const { return (*this)[network_]; }
  MappedTransport& ipc() const { return static_cast<MappedTransport&>((*this)[TransportId::ipc]); }
  bool regions_released() const;
  void disconnect();

 private:
  void choose_network(const Settings& settings, Control& control, Counters& counters);

  int rank_;
  bool all_remote_;
  const std::vector<int>& node_;  ///< Sorted.
  TransportId network_ = TransportId::mpi;
  std::array<std::unique_ptr<Transport>, kTransportNames.size()> open_;
};

/// True if the settings send messages between ranks of a node over the network too.
bool network_is_forced(const Settings& settings);

}  // namespace gw
