#pragma once

#include "collective/task.hpp"
#include "collective/team.hpp"

namespace gw {

/// This rank's work in a DirectCollective.
class DirectCopies {
 public:
  DirectCopies(Session& session, const Team& team, const Task& task)
      : session_{session}, team_{team}, task_{task} {}
  DirectCopies(const DirectCopies&) = delete;
  DirectCopies& operator=(const DirectCopies&) = delete;
  virtual ~DirectCopies() = default;

  /// False unless the call suits it, and this rank's buffers can be shared.
  virtual bool prepare() = 0;
  /// What goes with this rank's proposal to a rank that has work.
  virtual RemoteBuffers buffers_for(int rank) const = 0;
  /// Throws if a buffer cannot be mapped, or has another size than this rank expects.
  virtual void map(const EarlyArrivals& arrivals) = 0;
  /// Gives the end of all its copies, if one event tells that.
  virtual std::optional<Event> launch() = 0;
  /// Throws if the GPU has failed.
  virtual bool at_rest() const = 0;
  /// Once all ranks have made their copies.
  virtual void count_messages() const = 0;

 protected:
  Peer& peer_of(int rank) const { return session_.worker.peer(team_.peer(rank)); }

  /// False unless the peer could use the buffer in place.
  bool try_export(const Buffer& buffer, const Peer& peer, PreparedSide& exported) const {
    exported.side = Selector::side_of(buffer, peer);
    const Route route =
        session_.selector().prepare_receive(buffer, peer, Side{GPUWIRE_MEMORY_DEVICE}, exported);
    return buffer.gpu != nullptr && route.transport == TransportId::ipc &&
           route.at_receiver == Staging::none;
  }

  /// Sends the key, unless that rank has it.
  RemoteBuffer describe_for(int rank, Range range, const PreparedSide& exported) const {
    return {range.begin(), range.size,
            peer_of(rank).export_key(TransportId::ipc, *exported.ref.get()), task_.gpu->identity()};
  }

  Session& session_;
  const Team& team_;
  const Task& task_;
};

}  // namespace gw
