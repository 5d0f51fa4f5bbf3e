#pragma once

#include <map>

#include "stream/proxy.hpp"

namespace gw {

/// What the peers of a ChannelSet do together while it is set up. The proxy's transports connect
/// by active messages over the MPI, so every wait here moves those, and the program's own worker.
class PeerExchange {
 public:
  PeerExchange(Worker& worker, Proxy& proxy, MPI_Comm comm)
      : worker_{worker}, proxy_{proxy}, comm_{comm} {}

  /// `done` runs under the proxy's lock.
  void await(const std::function<bool()>& done) const;
  void barrier() const;

  /// Sends each of these ranks its value, and returns the one that each has sent.
  template <class T>
  std::map<int, T> swap(const std::map<int, T>& own) const {
    std::map<int, T> theirs;
    std::vector<MPI_Request> requests;
    for (const auto& [rank, value] : own) {
      GW_MPI(Irecv, &theirs[rank], sizeof(T), MPI_BYTE, rank, 0, comm_, &requests.emplace_back());
      GW_MPI(Isend, &value, sizeof(T), MPI_BYTE, rank, 0, comm_, &requests.emplace_back());
    }
    for (MPI_Request& request : requests) await([&] { return test_request(request); });
    return theirs;
  }

  /// The ranks in `reached` must call it too. Each reads from the other's `memory` over the proxy's
  /// `transport`, and its entry becomes true if both could. Memory without a handle takes no part.
  void try_reads(Transport& transport, const Local& memory, std::map<int, bool>& reached) const;

 private:
  Worker& worker_;
  Proxy& proxy_;
  MPI_Comm comm_;
};

/// A MemHandle's key, in a form that PeerExchange can swap.
using PackedKey = std::array<std::byte, 64>;
PackedKey packed_key(const MemHandle& handle);

}  // namespace gw
