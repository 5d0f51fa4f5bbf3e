#pragma once

#include "collective/direct_copies.hpp"

namespace gw {

/// This rank's copies in an Alltoall that runs as a DirectCollective. The place of each block comes
/// with its sender's proposal, so no envelope follows, and all the copies can share one launch.
class DirectAlltoall final : public DirectCopies {
 public:
  using DirectCopies::DirectCopies;

  /// It needs contiguous blocks for and from each other rank.
  bool prepare() override;
  RemoteBuffers buffers_for(int rank) const override;
  void map(const EarlyArrivals& arrivals) override;
  std::optional<Event> launch() override;
  bool at_rest() const override;
  void count_messages() const override;

 private:
  struct Pair {
    Range out;
    Range in;
    PreparedSide exported;
    Copy copy{};
    Event copied;
  };

  bool prepare_block(const Schedule::Action& action);

  std::array<Pair, kernel::kMostSources> pairs_{};  ///< By rank.
};

}  // namespace gw
