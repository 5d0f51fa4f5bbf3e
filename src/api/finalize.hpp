// What MPI_Finalize does for the contexts that the program has left open.
#pragma once

#include <cstdint>
#include <functional>

#include "base/mpi.hpp"

namespace gw {

/// Has MPI_Finalize take two steps, for as long as this lasts. The steps may be collective: the
/// newest come first, in an order that all ranks share even if threads have made them at once.
class FinalizeSteps {
 public:
  /// Collective over `comm`.
  ///
  /// `close` runs while MPI still works, after the callbacks that the program sets on
  /// MPI_COMM_SELF from now on.
  ///
  /// `end_threads` runs before the call enters the MPI, and only where there is a progress thread,
  /// which stops next. MPICH takes no locks from then on, so a thread that is in the MPI would
  /// leave one held, and one that enters later would race with the program's thread.
  FinalizeSteps(const Communicator& comm, std::function<void()> end_threads,
                std::function<void()> close);
  FinalizeSteps(const FinalizeSteps&) = delete;
  FinalizeSteps& operator=(const FinalizeSteps&) = delete;
  ~FinalizeSteps();

 private:
  const uint64_t serial_;
};

}  // namespace gw
