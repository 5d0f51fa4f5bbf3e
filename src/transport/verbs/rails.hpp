#pragma once

#include <map>

#include "transport/verbs/rail.hpp"

namespace gw {

/// The usable ports of this node, and which of them serve each GPU.
class Rails {
 public:
  /// A message is striped over at most this many.
  static constexpr size_t kMostPerGpu = 4;

  Rails(const Settings& settings, size_t local_rank);

  /// Makes the rail's queues on first use.
  Rail& at(size_t index);
  /// Null where a rail is not in use.
  std::span<const std::unique_ptr<Rail>> all() const { return rails_; }
  /// The nearest, this rank's own first. `gpu` is null for host memory.
  const std::vector<size_t>& serving(Gpu* gpu);
  /// As Transport::gpudirect_obstacle.
  std::string gpudirect_obstacle(Gpu* gpu);

 private:
  const Settings& settings_;
  size_t local_rank_;
  std::vector<Port> ports_;
  std::vector<std::unique_ptr<Rail>> rails_;
  std::map<Gpu*, std::vector<size_t>> choices_;
};

}  // namespace gw
