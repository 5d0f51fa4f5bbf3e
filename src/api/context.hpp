#pragma once

#include <list>

#include "api/finalize.hpp"
#include "collective/collective.hpp"
#include "p2p/private_comm.hpp"
#include "stream/channel_set.hpp"

namespace gw {

/// What an open context holds.
struct Context {
  explicit Context(MPI_Comm comm) : session{comm}, messages{session, comm}, teams{session} {
    MPI_Comm own = session.comm().get();
    team = teams.form(own, Group{own}.ranks_in(Group{own}),
                      [&](MPI_Comm* shadow) { return create_shadow(own, own, shadow); });
    session.start();
  }
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context() {
    while (!requests.empty()) Request::Delete{}(&requests.front());
  }

  Worker& worker() { return session.worker; }

  std::map<const void*, Owned> allocations;  ///< First, so that it is freed after the session.
  Session session;
  PrivateComm messages;
  Teams teams;
  std::shared_ptr<Team> team;
  List<Request> requests;  ///< Those that the program has not collected.
  std::optional<Proxy> proxy;
  std::list<std::shared_ptr<ChannelSet>> channel_sets;  ///< Each keeps its queue or plan alive.
};

}  // namespace gw

struct gpuwire_context_s {
  std::unique_ptr<gw::Context> state;  ///< Null once MPI_Finalize has closed it.
  std::optional<gw::Error> close_error;
  std::optional<gw::FinalizeSteps> at_finalize;
};
