// Collectives, blocking and not.
#include "collective/collective.hpp"
#include "plugin/collective_forms.hpp"

namespace gw::plugin {
namespace {

template <class Form>
int on_copies(StagedCall::Cause cause, Form form) {
  MPI_Request* request = nullptr;
  if constexpr (!Form::blocks()) request = form.request();
  return staged(
      {form.call.name, cause}, ErrorTarget::comm(form.comm()), request,
      [&](Stage& stage) { form.move_to(stage); }, form);
}

/// True if the call can go straight to the MPI.
bool declined(Team& team, const CollectiveCall& own, bool blocks) {
  if (!lies_on_host(own, plugin().worker().gpus())) return false;
  const WorkerLock lock{plugin().worker()};
  if ((!blocks && !team.idle()) || (!own.reduces() && team.is_invited())) return false;
  team.decline(blocks);
  return true;
}

template <class Form>
int among_all(Form form, Team& team) {
  const char* name = form.call.name;
  const ErrorTarget target = ErrorTarget::comm(form.comm());
  CollectiveCall own = form.described({team.rank(), team.size()});
  if (own.fault() != nullptr || (own.reduces() && !own.reduce_op()))
    return on_copies(StagedCall::reduction, form);
  if (declined(team, own, Form::blocks())) {
    if (!Form::blocks()) form.comm() = team.shadow();
    return form();
  }
  if constexpr (Form::blocks()) {
    Pooled<Collective> collective = plugin().make<Collective>(team.shared_from_this(), name, own);
    const int code = wait_for(*collective, name, target, MPI_STATUS_IGNORE);
    const bool left_to_us = !collective->ran_on_gpu() && !collective->outcome().error;
    collective.reset();
    return left_to_us ? on_copies(StagedCall::no_agreement, form) : code;
  } else {
    Collective::Fallback fallback = [form, types = own.keep_types()](const CollectiveCall& staged,
                                                                     MPI_Comm comm,
                                                                     MPI_Request* request) mutable {
      form.adopt(staged);
      form.comm() = comm;
      form.request() = request;
      return form();
    };
    return hand_out(
        plugin().make<Collective>(team.shared_from_this(), name, own, std::move(fallback)), target,
        form.request());
  }
}

template <class Form>
int among_neighbors(Form form, Team& team) {
  const Neighbors neighbors{form.comm()};
  CallRanks ranks{team.rank(), team.size()};
  neighbors.count_into(ranks);
  const CollectiveCall own = form.described(ranks);
  if (!neighbors.can_take(own)) return on_copies(StagedCall::communicator, form);
  RequestPtr request = NeighborExchange{form.call.name, team, neighbors, own, false}.start();
  const ErrorTarget target = ErrorTarget::comm(form.comm());
  if constexpr (Form::blocks()) {
    return wait_for(*request, form.call.name, target, MPI_STATUS_IGNORE);
  } else {
    return hand_out(std::move(request), target, form.request());
  }
}

template <class Form>
int collective(Form form) {
  return guarded(form.call.name, ErrorTarget::comm(form.comm()), [&] {
    if constexpr (!Form::blocks()) {
      if (form.request() == nullptr) return form();
    }
    Team* team = nullptr;
    if (const auto cause = obstacle_on(form.comm(), !Form::blocks() || Form::kAmongNeighbors, team))
      return on_copies(*cause, form);
    if constexpr (Form::kAmongNeighbors) {
      return among_neighbors(form, *team);
    } else {
      return among_all(form, *team);
    }
  });
}

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

#define GW_BOTH_FORMS(blocking, nonblocking, name, arity, with_request, with_info, ...) \
  GW_WRAP_COUNTED(blocking, arity, GW_INVOKE(collective, name, arity, __VA_ARGS__))     \
  GW_WRAP_COUNTED(nonblocking, with_request, GW_INVOKE(collective, name, arity, __VA_ARGS__))
GW_FOR_COLLECTIVES(GW_BOTH_FORMS)
