#pragma once

#include "collective/direct_copies.hpp"

namespace gw {

/// The same chunk as a schedule would give this rank. One kernel reads every term and writes every
/// result, so no byte is touched twice, and the bits are the schedule's.
class DirectChunk final : public DirectCopies {
 public:
  /// Unless `all_work`, the root's chunk is the whole.
  DirectChunk(Session& session, const Team& team, const Task& task, const CollectiveCall& call,
              bool all_work);
  /// Of the buffer that the chunks divide.
  static size_t size_of(const CollectiveCall& call, const Task& task);

  bool prepare() override;
  RemoteBuffers buffers_for(int rank) const override;
  void map(const EarlyArrivals& arrivals) override;
  std::optional<Event> launch() override;
  bool at_rest() const override { return launched_.passed(); }
  void count_messages() const override;

 private:
  CollectiveCall::Kind kind_;
  int root_;
  bool in_place_;
  bool all_work_;
  size_t size_;
  std::array<PreparedSide, 2> ends_;
  kernel::Reduce chunk_{};
  Event launched_;
};

}  // namespace gw
