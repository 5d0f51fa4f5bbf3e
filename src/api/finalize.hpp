// MPICH stops taking its locks as MPI_Finalize begins, before it runs any callback. A thread that
// is in the MPI then leaves a lock held, and one that enters later races with the program's thread.
#pragma once

#include <functional>

namespace gw {

/// Has the program's call of MPI_Finalize run `callback` and stop the progress thread, before it
/// enters the MPI. The newest callback runs first. Does nothing where there is no progress thread.
class BeforeFinalize {
 public:
  explicit BeforeFinalize(std::function<void()> callback);
  BeforeFinalize(const BeforeFinalize&) = delete;
  BeforeFinalize& operator=(const BeforeFinalize&) = delete;
  ~BeforeFinalize();

 private:
  std::function<void()> callback_;
};

}  // namespace gw
