#pragma once

#include <variant>

#include "collective/direct_alltoall.hpp"
#include "collective/direct_chunk.hpp"

namespace gw {

/// A collective among a few ranks of one node whose buffers CUDA can share. Each rank that has work
/// maps the buffers that it needs, makes one launch without any scratch, and reports to the others.
class DirectCollective {
 public:
  enum class Result : uint8_t { pending, done, refused };

  /// Whether it could work, as far as the call and the team tell.
  static bool suits(const CollectiveCall& call, const Task& task, Team& team);
  DirectCollective(Session& session, const Team& team, const CollectiveCall& call,
                   const Task& task);

  /// False unless this rank's buffers can be shared.
  bool usable() const { return usable_; }
  /// What must go with this rank's proposal to a rank; empty if that one has no work.
  std::optional<RemoteBuffers> buffers_for(int rank) const;
  /// Once all ranks have proposed it. After `refused`, the schedule can still run.
  Result advance(CallId id, const EarlyArrivals& arrivals);
  /// The peers whose work is unfinished.
  std::vector<int> awaited(const EarlyArrivals& arrivals) const;
  /// True if no kernel of this rank is running. Throws if the GPU has failed.
  bool at_rest() const { return copies_->at_rest(); }

 private:
  enum class State : uint8_t { mapping, await_mapped, working, reported };

  bool has_work(int rank) const { return all_work_ || rank == root_; }
  void advance_own(CallId id, const EarlyArrivals& arrivals);
  void tell_all(CallId id, Report::Kind kind, const Event& end = {}) const;

  Session& session_;
  const Team& team_;
  int root_;
  bool all_work_;
  bool starts_together_;  ///< A reduction may overwrite its terms, so none starts unless all can.
  bool usable_ = false;
  bool unmapped_ = false;
  State state_ = State::mapping;
  std::variant<std::monostate, DirectChunk, DirectAlltoall> kinds_of_copies_;
  DirectCopies* copies_ = nullptr;
};

}  // namespace gw
