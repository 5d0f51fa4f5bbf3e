#pragma once

#include "stream/channel_set.hpp"

namespace gw {

/// A buffer of the program that its peers write into, from streams and from kernels.
class Channel {
 public:
  /// Collective, without the lock.
  Channel(Session& session, Proxy& proxy, std::span<const int> peers, void* buffer, size_t size);

  ChannelSet& channels() { return *channels_; }
  /// Throws unless the rank is a peer or MPI_PROC_NULL.
  gpuwire_device_channel device(int rank);

  // Without the lock.
  void put(int rank, const kernel::abi::Packet& put, void* stream);
  void wait(int rank, size_t count, void* stream);

 private:
  Range buffer_;
  std::optional<ChannelSet> channels_;
};

}  // namespace gw
