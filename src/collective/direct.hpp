#pragma once

#include "collective/direct_alltoall.hpp"

namespace gw {

/// The same chunks as a schedule has, for a few ranks of one node whose buffers CUDA can share.
/// Each chunk's root maps those buffers, and one kernel reads every term and writes every result:
/// there is one launch, no scratch, and no byte is touched twice. The bits are the same too.
class DirectCollective {
 public:
  enum class Result : uint8_t { pending, done, refused };

  /// Whether it could work, as far as the call and the team tell.
  static bool suits(const CollectiveCall& call, const Task& task, Team& team);
  DirectCollective(Session& session, const Team& team, const CollectiveCall& call,
                   const Task& task);

  /// False unless this rank's buffers can be shared.
  bool usable() const { return usable_; }
  /// What must go with this rank's proposal to a rank; empty if that one has no chunk.
  std::optional<RemoteBuffers> buffers_for(int rank) const;
  /// Once all ranks have proposed it. After `refused`, the schedule can still run.
  Result advance(CallId id, const EarlyArrivals& arrivals);
  /// The peers whose chunks are unfinished.
  std::vector<int> awaited(const EarlyArrivals& arrivals) const;
  /// True if no kernel of this rank is running. Throws if the GPU has failed.
  bool at_rest() const { return alltoall_ ? alltoall_->at_rest() : launched_.passed(); }

 private:
  enum class State : uint8_t { mapping, await_mapped, working, reported };

  bool has_chunk(int rank) const { return all_work_ || rank == root_; }
  bool export_areas();
  kernel::Reduce map_chunk(const EarlyArrivals& arrivals) const;
  void map(const EarlyArrivals& arrivals);
  void launch();
  void tell_all(CallId id, Report::Kind kind) const;

  Session& session_;
  const Team& team_;
  const Task& task_;
  CollectiveCall::Kind kind_;
  int root_;
  bool in_place_;
  size_t size_;
  bool all_work_;
  bool usable_ = false;
  bool unmapped_ = false;
  std::array<PreparedSide, 2> ends_;
  State state_ = State::mapping;
  kernel::Reduce chunk_{};
  Event launched_;
  std::optional<DirectAlltoall> alltoall_;  ///< If set, it does the work, and there is no chunk.
};

}  // namespace gw
