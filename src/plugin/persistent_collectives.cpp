// Persistent collectives. The ranks agree when they make one, which MPI lets them wait for.
#include "collective/collective.hpp"
#include "plugin/collective_forms.hpp"
#include "plugin/persistent.hpp"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#if GW_HAS_MPI_4_CALLS
#define GW_WRAP_PERSISTENT GW_WRAP_COUNTED
#elif defined(OMPI_HAVE_MPI_EXT_PCOLLREQ)
// Weak, because a plugin that is built for Open MPI 4 also runs on Open MPI 5, which lacks them.
#define GW_WRAP_PERSISTENT(name, ...)                           \
  extern "C" [[gnu::weak]] decltype(PMPIX_##name) PMPIX_##name; \
  GW_WRAP_AS(MPIX_##name, PMPIX_##name, __VA_ARGS__)
#endif

#ifdef GW_WRAP_PERSISTENT
namespace gw::plugin {
namespace {

/// A request holds its scratch for as long as it exists, so it takes little.
constexpr size_t kMostScratch = 2 * MiB;

struct StagedCollective final : OnCopies {
  explicit StagedCollective(const StagedCall& call) : stage{new_stage(call)} {}
  void before_start() override { stage.restart(); }
  void after_completion() override { stage.finish_round(); }

  Stage stage;
};

template <class Form>
int init_on_copies(StagedCall::Cause cause, Form form) {
  const auto copies = std::make_shared<StagedCollective>(StagedCall{form.call.name, cause});
  form.move_to(copies->stage);
  if (copies->stage.empty()) return form();
  MPI_Request* handle = std::exchange(form.request(), &copies->request);
  pass_on(form());
  return hand_out_persistent(copies, form.comm(), handle);
}

/// Collective. Each entry becomes the least of its values.
void take_least(std::span<uint64_t> values, MPI_Comm comm) {
  // Some MPIs compare unsigned values as signed ones, which is an order too, but another one.
  for (uint64_t& value : values) value &= INT64_MAX;
  pass_on(PMPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_INT64_T,
                         MPI_MIN, comm));
}

/// Collective. False if every rank holds host memory.
bool any_on_gpu(const CollectiveCall& call, MPI_Comm comm) {
  bool own = true;  // A buffer with a fault is found later.
  error_of([&] { own = !lies_on_host(call, plugin().worker().gpus()); });
  uint64_t none = own ? 0 : 1;
  take_least({&none, 1}, comm);
  return none == 0;
}

/// Its fragment size is 0 unless this rank can do its part.
AgreedTask offer_for(const CollectiveCall& call, Team& team) {
  Session& session = plugin().session();
  const WorkerLock lock{session.worker};
  AgreedTask offer{};
  error_of([&] {
    std::optional<Task> task = task_for(call, team.tree(), session.worker.gpus(), true);
    if (!task) return;
    offer.task = std::move(*task);
    const Schedule& schedule = offer.task.schedule;
    Buffer& scratch = offer.task.areas[static_cast<size_t>(Area::scratch)];
    const size_t wanted = std::min(schedule.slots() * schedule.slot_size(), kMostScratch);
    if (wanted > 0 && offer.task.gpu != nullptr)
      scratch =
          (offer.scratch = std::make_shared<Scratch>(session, *offer.task.gpu, wanted))->buffer;
    offer.direct = DirectCollective::suits(call, offer.task, team);
    offer.fragment_size = schedule.fragment_size_for(scratch.range.size);
  });
  return offer;
}

/// Collective. Empty unless all ranks can run the call with gpuwire.
std::optional<AgreedTask> agree_on(const CollectiveCall& call, Team& team, MPI_Comm comm) {
  AgreedTask agreed = offer_for(call, team);
  const uint64_t signature = agreed.task.signature;
  std::array<uint64_t, 4> least{agreed.fragment_size, agreed.direct ? 1U : 0U, signature,
                                ~signature};
  take_least(least, comm);
  if (least[0] == 0 || least[2] != (~least[3] & INT64_MAX)) return std::nullopt;
  agreed.fragment_size = least[0];
  agreed.direct = least[1] != 0;
  return agreed;
}

template <class Form>
int init_among_all(Form form, Team& parent) {
  CollectiveCall own = form.described({parent.rank(), parent.size()});
  if (own.fault() != nullptr || (own.reduces() && !own.reduce_op()))
    return init_on_copies(StagedCall::reduction, form);
  if (!any_on_gpu(own, form.comm())) return form();
  // Ranks may start persistent collectives in any order, so each has a team to itself.
  const std::shared_ptr<Team> team = [&] {
    const WorkerLock lock{plugin().worker()};
    return locking(parent.duplicate());
  }();
  const std::optional<AgreedTask> agreed = agree_on(own, *team, form.comm());
  if (!agreed) return init_on_copies(StagedCall::no_agreement, form);
  const auto start = [team, name = form.call.name, own, task = *agreed]() -> RequestPtr {
    return plugin().make<Collective>(team, name, own, task);
  };
  return hand_out_persistent(start, form.comm(), form.request());
}

template <class Form>
int init_among_neighbors(Form form, Team& team) {
  const Neighbors neighbors{form.comm()};
  CallRanks ranks{team.rank(), team.size()};
  neighbors.count_into(ranks);
  const CollectiveCall own = form.described(ranks);
  if (!neighbors.can_take(own)) return init_on_copies(StagedCall::communicator, form);
  if (!any_on_gpu(own, form.comm())) return form();
  const auto exchange =
      std::make_shared<NeighborExchange>(form.call.name, team, neighbors, own, true);
  return hand_out_persistent([exchange] { return exchange->start(); }, form.comm(), form.request());
}

template <class Form>
int init_collective(Form form) {
  return guarded(form.call.name, ErrorTarget::comm(form.comm()), [&] {
    if (form.request() == nullptr) return form();
    Team* team = nullptr;
    if (const auto cause = obstacle_on(form.comm(), Form::kAmongNeighbors, team))
      return init_on_copies(*cause, form);
    if constexpr (Form::kAmongNeighbors) {
      return init_among_neighbors(form, *team);
    } else {
      return init_among_all(form, *team);
    }
  });
}

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

#define GW_PERSISTENT_FORM(blocking, nonblocking, name, arity, with_request, with_info, ...) \
  GW_WRAP_PERSISTENT(blocking##_init, with_info,                                             \
                     GW_INVOKE(init_collective, name, arity, __VA_ARGS__))
GW_FOR_COLLECTIVES(GW_PERSISTENT_FORM)
#endif
