// Tells the user of a call that the MPI has made on host copies of GPU data.
#pragma once

#include "core/worker.hpp"

namespace gw {

struct StagedCall {
  enum Cause : uint8_t {
    reduction,
    switched_off,
    communicator,
    no_shadow,
    no_agreement,
    file,
    buffered_send,
    replace,
    other_job,
    host_sender,
    packing,
    external_packing,
    local_reduction,
    host_window,
    partitioned
  };

  const char* name = "";  ///< Of the function that the program has called.
  Cause cause = reduction;
};

/// Counts the call, and warns once for its name. Under GPUWIRE_STRICT it also throws, so call it
/// when the call is over and no other rank depends on this one. Takes the lock.
void report_staged(Worker& worker, const StagedCall& call, size_t bytes);

}  // namespace gw
