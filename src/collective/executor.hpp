#pragma once

#include "collective/task.hpp"
#include "collective/team.hpp"
#include "p2p/recv.hpp"

namespace gw {

/// Takes a task through its steps, on the session's transfers.
class Executor final : private ScheduleCursor::Visitor {
 public:
  /// The ranks must have agreed, with the result in `arrivals`.
  Executor(Session& session, const Team& team, CallId id, const Task& task,
           EarlyArrivals& arrivals);

  /// True once the last step has finished. If it throws, go on with wind_down().
  bool advance();
  /// As DirectCollective::at_rest.
  bool at_rest() const {
    return std::all_of(reduced_.begin(), reduced_.end(), std::mem_fn(&Event::passed));
  }
  /// True once no transfer uses the buffers any more.
  bool wind_down(const Error& why);
  /// The session's ranks that have yet to announce what this step needs.
  std::vector<int> awaited() const;
  size_t expected_copies() const { return awaited_.size(); }
  /// That of the latest transfer from or to another rank.
  const Route& route() const { return route_; }

 private:
  void send(int peer, const Buffer& buffer) override;
  void receive(int peer, const Buffer& buffer) override;
  void reduce(const kernel::Reduce& reduce) override;
  void accept_envelopes();
  template <class Transfers>
  bool reap(Transfers& transfers);

  Session& session_;
  const Team& team_;
  CallId id_;
  Gpu* gpu_;
  EarlyArrivals& arrivals_;
  ScheduleCursor cursor_;
  std::pmr::vector<std::pair<int, Buffer>> awaited_;
  std::pmr::list<Send> sends_;
  std::pmr::list<Recv> receives_;
  std::pmr::vector<Event> reduced_;
  Route route_;
};

}  // namespace gw
