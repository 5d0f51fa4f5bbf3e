#pragma once

#include "collective/task.hpp"
#include "collective/team.hpp"

namespace gw {

/// This rank's copies in an Alltoall that runs as a DirectCollective. The place of each block comes
/// with its sender's proposal, so no envelope follows, and all the copies can share one launch.
class DirectAlltoall {
 public:
  DirectAlltoall(Session& session, const Team& team, const Task& task);

  /// False unless it has contiguous blocks for and from each other rank, and can share its own.
  bool usable() const { return usable_; }
  RemoteBuffer block_for(int rank) const;
  /// Throws if a block cannot be mapped, or has another size than this rank expects.
  void map(const EarlyArrivals& arrivals);
  void launch();
  /// Throws if the GPU has failed.
  bool at_rest() const;
  /// Once all ranks have made their copies.
  void count_messages() const;

 private:
  struct Pair {
    Range out;
    Range in;
    PreparedSide exported;
    Copy copy{};
    Event copied;
  };

  bool prepare(const Schedule::Action& action);

  Session& session_;
  const Team& team_;
  const Task& task_;
  std::array<Pair, kernel::kMostSources> pairs_{};  ///< By rank.
  bool usable_ = false;
};

}  // namespace gw
