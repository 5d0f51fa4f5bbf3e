#pragma once

#include "core/worker_session.hpp"
#include "p2p/matcher.hpp"

namespace gw {

/// A worker with the matcher and the protocols. A context has one, and so has the plugin.
class Session : public WorkerSession {
 public:
  using WorkerSession::WorkerSession;
  ~Session() { registration_.reset(); }

  /// Lets other threads poll the worker. Every client must be attached by now, and must stay alive
  /// until close(). Without this call, only the session's owner polls.
  void start() { registration_.emplace(worker); }
  Selector& selector() { return dispatcher.selector(); }

  Dispatcher dispatcher{worker};
  Matcher matcher{dispatcher, bootstrap.magic};
};

}  // namespace gw
