// Puts, gets and accumulates. Those whose target is GPU memory are the plugin's own. The others are
// the MPI's, on host copies if the origin's buffers are on a GPU.
#include "collective/reduce_op.hpp"
#include "plugin/staged.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {
namespace {

/// With more, the origin waits, so that a long epoch takes no more memory or time for each call.
constexpr size_t kMostUnfinished = 256;

struct OneSided {
  AccessKind kind;
  MPI_Win window;
  int rank;
  MPI_Aint displacement;
  MPI_Count count;
  MPI_Datatype type;
  std::optional<Typed> operand{};
  std::optional<Typed> result{};
  std::optional<Typed> compare{};
  MPI_Op op = MPI_REPLACE;
  MPI_Request* request = nullptr;
};

/// An error of one of MPI's classes, which the window's handler has yet to hear of.
struct Refusal {
  int error_class;
  std::string text;
};

class AccessRequest final : public Request {
 public:
  AccessRequest(Worker& worker, std::shared_ptr<Access> access)
      : Request{worker}, access_{std::move(access)} {}

 private:
  bool try_finish() override {
    if (access_ && access_->done()) outcome_.error = access_->error();
    return !access_ || access_->done();
  }

  std::shared_ptr<Access> access_;
};

class StagedAccessRequest final : public NativeRequest {
 public:
  StagedAccessRequest(Worker& worker, MPI_Request request, std::shared_ptr<StagedAccess> access)
      : NativeRequest{worker, request}, access_{std::move(access)} {}

 private:
  bool try_finish() override {
    if (!NativeRequest::try_finish()) return false;
    access_->finish();
    return true;
  }

  std::shared_ptr<StagedAccess> access_;
};

int by_mpi(const char* name, OneSided& call, const auto& native) {
  const auto is_far = [](const std::optional<Typed>& typed) {
    if (!typed || !lies_on_gpu(*typed)) return false;
    MPI_Count low = 0;
    MPI_Count span = 0;
    GW_MPI(Type_get_true_extent_x, typed->type, &low, &span);
    return is_beyond_cpu(advanced(typed->origin, low));
  };
  if (!is_far(call.operand) && !is_far(call.result) && !is_far(call.compare)) return native(call);
  Stage stage = new_stage({name, StagedCall::host_window});
  for (std::optional<Typed>* typed : {&call.operand, &call.result, &call.compare}) {
    if (!*typed) continue;
    // Without a target the MPI writes nothing, and it may write less than the buffer holds.
    const bool whole =
        call.rank != MPI_PROC_NULL && call.count >= 0 && !is_null_type(call.type) &&
        lies_on_gpu(**typed) &&
        call.count * bytes_in(call.type) == (*typed)->count * bytes_in((*typed)->type);
    const Use use = typed != &call.result ? Use::read : whole ? Use::write : Use::update;
    call.kind <= AccessKind::get
        ? stage.add(use, (*typed)->origin, (*typed)->count, (*typed)->type)
        : stage.add_terms(use, (*typed)->origin, (*typed)->count, (*typed)->type);
  }
  pass_on(native(call));
  const auto access = std::make_shared<StagedAccess>(call.rank, std::move(stage));
  const WorkerLock lock{plugin().worker()};
  plugin().windows().add(call.window, std::make_unique<WindowState>()).staged.push_back(access);
  if (call.request == nullptr) return MPI_SUCCESS;
  return hand_out(plugin().make<StagedAccessRequest>(plugin().worker(), *call.request, access),
                  ErrorTarget::window(call.window), call.request);
}

/// The lowest byte of the target's elements, from their origin, and the number from there on.
std::pair<int64_t, uint64_t> reach_of(const OneSided& call) {
  const auto type = datatype_of(call.type);
  if (total_size(call.count, type->size) == 0) return {0, 0};
  total_size(call.count, std::abs(type->layout.extent()));
  const auto [low, high] = type->layout.bounds(call.count);
  return {low, high - low};
}

/// False also for the arguments that the MPI will refuse.
bool has_gpu_target(WindowState& state, const OneSided& call) {
  if (!state.on_gpu || call.rank < 0 || call.rank >= std::ssize(state.on_gpu->peers()) ||
      call.count < 0 || is_null_type(call.type) || call.op == MPI_OP_NULL)
    return false;
  if (!state.is_dynamic()) return state.extents[call.rank].on_gpu != 0;
  const WorkerLock lock{plugin().worker()};
  const int peer = state.on_gpu->peers()[call.rank];
  if (!state.on_gpu->has_regions(peer)) return false;
  const auto [low, size] = reach_of(call);
  return state.on_gpu->region_at(peer, call.displacement + low, std::max<uint64_t>(size, 1)) !=
         nullptr;
}

MPI_Datatype element_of(const OneSided& call) {
  MPI_Datatype element = datatype_of(call.type)->element;
  const auto differs = [&](const std::optional<Typed>& typed) {
    return typed && datatype_of(typed->type)->element != element;
  };
  if (element == MPI_DATATYPE_NULL || differs(call.operand) || differs(call.result))
    throw Refusal{MPI_ERR_TYPE,
                  "all the datatypes of an accumulate must be built from one predefined type."};
  return element;
}

void check_op(const Access::Params& params) {
  if (params.op == MPI_REPLACE || params.op == MPI_NO_OP || reduce_op_of(params.op, params.element))
    return;
  const std::array<MPI_Op, 12> predefined{MPI_SUM,  MPI_PROD, MPI_MIN,    MPI_MAX,
                                          MPI_LAND, MPI_LOR,  MPI_LXOR,   MPI_BAND,
                                          MPI_BOR,  MPI_BXOR, MPI_MINLOC, MPI_MAXLOC};
  if (std::find(predefined.begin(), predefined.end(), params.op) == predefined.end())
    throw Refusal{MPI_ERR_OP, "an accumulate needs a predefined operation."};
  if (std::any_of(predefined.begin(), predefined.end(),
                  [&](MPI_Op other) { return reduce_op_of(other, params.element).has_value(); }))
    throw Refusal{MPI_ERR_OP, "MPI does not define this operation on this datatype."};
  // The MPI's error belongs here, not at the target.
  std::vector<std::byte> zeros(2 * extent_of(params.element));
  pass_on(PMPI_Reduce_local(zeros.data(), &zeros[zeros.size() / 2], 1, params.element, params.op));
}

/// Fills in the origin's buffers, and shortens the target to the bytes that move.
void add_buffers(const OneSided& call, Access::Params& params) {
  Gpus& gpus = plugin().worker().gpus();
  if (call.operand) params.operand = check_typed_buffer(*call.operand, gpus);
  if (call.compare) params.compare = check_typed_buffer(*call.compare, gpus);
  if (call.result) params.result = check_typed_buffer(*call.result, gpus);
  size_t& size = params.target.range.size;
  const size_t sent = params.operand.range.size;
  if (call.result ? params.result.range.size < size || (call.operand && sent != size)
                  : sent > size) {
    throw Refusal{MPI_ERR_TYPE,
                  cat("the target has ", size, " bytes, which does not fit the origin's ",
                      call.operand && sent != size ? sent : params.result.range.size,
                      ". Give both the same elements.")};
  }
  if (!call.result) size = sent;
  if (call.result) params.result.range.size = size;
}

/// Finds the region and the address. Needs the lock.
void add_target(WindowState& state, const OneSided& call, Access::Params& params) {
  const auto [low, size] = reach_of(call);
  int64_t address = call.displacement;
  bool inside = true;
  if (!state.is_dynamic()) {
    const WindowState::Extent& extent = state.extents[call.rank];
    inside = !__builtin_mul_overflow(address, extent.unit, &address) &&
             !__builtin_add_overflow(address, extent.base, &address);
  }
  params.target = host_buffer(pointer_to(address), call.count, datatype_of(call.type));
  if (size == 0) return;
  const Region* region = state.on_gpu->region_at(params.peer, address + low, size);
  if (!inside || region == nullptr || !region->covers(address + low, size)) {
    throw Refusal{
        MPI_ERR_RMA_RANGE,
        cat("the ", size, " bytes at displacement ", call.displacement,
            " lie outside the window's memory on rank ", call.rank,
            state.is_dynamic() ? ", or in several attached regions. Make one call for each."
                               : ".")};
  }
  params.region = *region;
}

/// Returns once the target allows the access.
void await_epoch(WindowState& state, const OneSided& call, const Access::Params& params) {
  Worker& worker = plugin().worker();
  std::optional<WindowState::Lock> lock;
  std::optional<uint64_t> posts;
  {
    const WorkerLock held{worker};
    lock = state.locks.contains(call.rank) ? state.locks[call.rank] : state.lock_of_all;
    if (state.started.contains(params.peer)) posts = state.starts[params.peer];
    if (!lock && (call.request != nullptr || (!posts && !state.in_fence))) {
      throw Refusal{
          MPI_ERR_RMA_SYNC,
          cat("no epoch is open for rank ", call.rank, ". Call MPI_Win_lock",
              call.request != nullptr ? "" : ", MPI_Win_fence or MPI_Win_start", " first.")};
    }
  }
  if (params.target.range.size == 0) return;
  if (lock == WindowState::Lock::asked) {
    char byte = 0;
    pass_on(PMPI_Get(&byte, 1, MPI_CHAR, call.rank, params.region.note.host_word, 1, MPI_CHAR,
                     call.window));
    pass_on(PMPI_Win_flush(call.rank, call.window));
    const WorkerLock held{worker};
    state.locks[call.rank] = WindowState::Lock::held;
  }
  const auto is_open = [&] {
    return state.on_gpu->unfinished() < kMostUnfinished &&
           (!posts || state.on_gpu->posts_of(params.peer) >= *posts);
  };
  // A wait would also launch the earlier calls' copies, which should share a kernel.
  if (const WorkerLock held{worker}; is_open()) return;
  poll_until(worker, is_open);
}

int on_gpu_target(WindowState& state, const OneSided& call) {
  Worker& worker = plugin().worker();
  Access::Params params{call.kind, state.on_gpu->peers()[call.rank], {}, {}};
  params.op = call.op;
  {
    const WorkerLock lock{worker};
    add_target(state, call, params);
  }
  add_buffers(call, params);
  await_epoch(state, call, params);
  std::shared_ptr<Access> access;
  if (params.target.range.size > 0) {
    if (call.kind >= AccessKind::accumulate) params.element = element_of(call);
    check_op(params);
    const WorkerLock lock{worker};
    access = state.on_gpu->start(std::move(params));
  }
  if (call.request == nullptr) return MPI_SUCCESS;
  return hand_out(plugin().make<AccessRequest>(worker, access), ErrorTarget::window(call.window),
                  call.request);
}

/// native(call) makes the MPI's own call on the buffers that `call` then has.
int one_sided(const char* name, OneSided call, const auto& native) {
  return guarded_local(name, ErrorTarget::window(call.window), [&] {
    WindowState* state = state_of(call.window);
    if (state == nullptr || !has_gpu_target(*state, call)) return by_mpi(name, call, native);
    try {
      return on_gpu_target(*state, call);
    } catch (const Refusal& refusal) {
      return raise(name, ErrorTarget::window(call.window), refusal.error_class, refusal.text);
    }
  });
}

MPI_Request* request_among(MPI_Request* request = nullptr) { return request; }
void* writable(const Typed& typed) { return pointer_to(address_of(typed.origin)); }

int one_put(auto call, const void* data, auto n, MPI_Datatype t, int rank, MPI_Aint at, auto m,
            MPI_Datatype u, MPI_Win window, auto... request) {
  return one_sided(call.name,
                   {AccessKind::put,
                    window,
                    rank,
                    at,
                    m,
                    u,
                    Typed{data, n, t},
                    {},
                    {},
                    MPI_REPLACE,
                    request_among(request...)},
                   [&](const OneSided& c) {
                     return call(c.operand->origin, n, c.operand->type, rank, at, m, u, window,
                                 request...);
                   });
}

int one_get(auto call, void* data, auto n, MPI_Datatype t, int rank, MPI_Aint at, auto m,
            MPI_Datatype u, MPI_Win window, auto... request) {
  return one_sided(call.name,
                   {AccessKind::get,
                    window,
                    rank,
                    at,
                    m,
                    u,
                    {},
                    Typed{data, n, t},
                    {},
                    MPI_NO_OP,
                    request_among(request...)},
                   [&](const OneSided& c) {
                     return call(writable(*c.result), n, c.result->type, rank, at, m, u, window,
                                 request...);
                   });
}

std::optional<Typed> operand_for(MPI_Op op, const Typed& typed) {
  return op != MPI_NO_OP ? std::optional{typed} : std::nullopt;
}

int one_accumulate(auto call, const void* data, auto n, MPI_Datatype t, int rank, MPI_Aint at,
                   auto m, MPI_Datatype u, MPI_Op op, MPI_Win window, auto... request) {
  return one_sided(call.name,
                   {AccessKind::accumulate,
                    window,
                    rank,
                    at,
                    m,
                    u,
                    operand_for(op, {data, n, t}),
                    {},
                    {},
                    op,
                    request_among(request...)},
                   [&](const OneSided& c) {
                     return call(c.operand ? c.operand->origin : data, n, t, rank, at, m, u, op,
                                 window, request...);
                   });
}

int get_accumulate(auto call, const void* data, auto n, MPI_Datatype t, void* result, auto r,
                   MPI_Datatype v, int rank, MPI_Aint at, auto m, MPI_Datatype u, MPI_Op op,
                   MPI_Win window, auto... request) {
  return one_sided(call.name,
                   {AccessKind::accumulate,
                    window,
                    rank,
                    at,
                    m,
                    u,
                    operand_for(op, {data, n, t}),
                    Typed{result, r, v},
                    {},
                    op,
                    request_among(request...)},
                   [&](const OneSided& c) {
                     return call(c.operand ? c.operand->origin : data, n, t, writable(*c.result), r,
                                 v, rank, at, m, u, op, window, request...);
                   });
}

int fetch_and_op(auto call, const void* data, void* result, MPI_Datatype type, int rank,
                 MPI_Aint at, MPI_Op op, MPI_Win window) {
  return one_sided(call.name,
                   {AccessKind::accumulate,
                    window,
                    rank,
                    at,
                    1,
                    type,
                    operand_for(op, {data, 1, type}),
                    Typed{result, 1, type},
                    {},
                    op},
                   [&](const OneSided& c) {
                     return call(c.operand ? c.operand->origin : data, writable(*c.result), type,
                                 rank, at, op, window);
                   });
}

int compare_and_swap(auto call, const void* data, const void* compare, void* result,
                     MPI_Datatype type, int rank, MPI_Aint at, MPI_Win window) {
  return one_sided(call.name,
                   {AccessKind::compare_and_swap, window, rank, at, 1, type, Typed{data, 1, type},
                    Typed{result, 1, type}, Typed{compare, 1, type}},
                   [&](const OneSided& c) {
                     return call(c.operand->origin, c.compare->origin, writable(*c.result), type,
                                 rank, at, window);
                   });
}

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

GW_WRAP_COUNTED(Put, 8, one_put)
GW_WRAP_COUNTED(Rput, 9, one_put)
GW_WRAP_COUNTED(Get, 8, one_get)
GW_WRAP_COUNTED(Rget, 9, one_get)
GW_WRAP_COUNTED(Accumulate, 9, one_accumulate)
GW_WRAP_COUNTED(Raccumulate, 10, one_accumulate)
GW_WRAP_COUNTED(Get_accumulate, 12, get_accumulate)
GW_WRAP_COUNTED(Rget_accumulate, 13, get_accumulate)
GW_WRAP(Fetch_and_op, 7, fetch_and_op)
GW_WRAP(Compare_and_swap, 7, compare_and_swap)
