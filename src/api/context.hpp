#pragma once

#include <gpuwire/gpuwire.h>

#include <map>
#include <memory>

#include "exchange/pipework.hpp"
#include "protocol/messenger.hpp"

namespace gw {

/// What an open context holds.
struct Session {
  explicit Session(MPI_Comm comm) : engine{comm}, messenger{engine, comm} {
    engine.start(messenger);
  }

  std::map<const void*, Owned> allocations;  ///< First, so that it is freed after the engine.
  Engine engine;
  Messenger messenger;
  std::optional<Attendant> attendant;
  std::list<std::shared_ptr<Pipework>> pipeworks;  ///< Each keeps its queue or plan alive.
  bool had_error = false;
};

}  // namespace gw

struct gpuwire_context_s {
  std::unique_ptr<gw::Session> session;  ///< Null once MPI_Finalize has closed it.
  int finalize_key = MPI_KEYVAL_INVALID;
  std::optional<gw::Error> close_error;
};
