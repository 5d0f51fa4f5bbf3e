#pragma once

#include <span>
#include <vector>

#include "base/mpi.hpp"

namespace gw {

using Bytes = std::span<const std::byte>;

/// Every MPI sends this much without needing either end to call it again.
inline constexpr size_t kLargestLetter = 3900;

/// Sends small MPI messages from buffers of its own, so that the caller need not wait.
class Outbox {
 public:
  Outbox() = default;
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox();

  void send(Bytes bytes, int dest, int tag, MPI_Comm comm);
  /// Looks at a few of the unfinished sends, so the cost does not grow with their number.
  void reap();
  bool holds_any_for(int dest) const;
  bool empty() const { return busy_ == 0; }

 private:
  struct Letter {
    MPI_Request request = MPI_REQUEST_NULL;
    int dest = 0;
    std::vector<std::byte> bytes;
  };
  std::vector<Letter> letters_;  ///< The first `busy_` are in flight; the rest are spare.
  size_t busy_ = 0;
  size_t next_ = 0;
};

}  // namespace gw
