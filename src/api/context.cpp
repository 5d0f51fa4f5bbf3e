// Contexts, counters and error texts.
#include "api/call.hpp"

namespace gw {
namespace {

thread_local std::string last_error;

void keep_first(std::optional<Error>& first, const std::function<void()>& step) {
  if (const auto error = error_of(step); !first) first = error;
}

/// Each close is collective, so a failure in one must not skip the next. Returns the first.
std::optional<Error> close_channel_sets(Context& state) {
  std::optional<Error> first;
  for (const auto& channels : state.channel_sets) keep_first(first, [&] { channels->close(); });
  return first;
}

/// The thread may be carrying a stream's data over the MPI, so the streams finish first. That is
/// collective only if the program has left one open.
void end_mpi_calls_of_proxy(gpuwire_context_s& context) {
  Context& state = *context.state;
  if (!state.proxy || !state.proxy->has_network()) return;
  context.close_error = close_channel_sets(state);
  {
    const auto held = state.proxy->lock();
    state.proxy->remove_all();
  }
  state.channel_sets.clear();
}

void close(Context& state) {
  std::optional<Error> error = close_channel_sets(state);
  if (state.proxy) keep_first(error, [&] { state.proxy->close(); });
  bool say_goodbye = false;
  {
    const WorkerLock lock{state.worker()};
    state.teams.abandon_all();
    say_goodbye = state.messages.cancel_receives() || state.worker().had_error;
  }
  state.session.close(say_goodbye);
  poll_until(state.worker(), [&] { return state.messages.try_drain(); });
  if (error) throw Error{*error};
}

void close(gpuwire_context_s& context) {
  context.at_finalize.reset();
  keep_first(context.close_error, [&] { close(*context.state); });
  context.state.reset();
}

void require_running_mpi() {
  int started = 0;
  int ended = 0;
  GW_MPI(Initialized, &started);
  GW_MPI(Finalized, &ended);
  if (started == 0 || ended != 0) {
    throw Error{GPUWIRE_ERR_MPI,
                "MPI is not running. Call this between MPI_Init and MPI_Finalize."};
  }
}

void require_intracommunicator(MPI_Comm comm) {
  int inter = 0;
  if (comm != MPI_COMM_NULL) GW_MPI(Comm_test_inter, comm, &inter);
  if (comm == MPI_COMM_NULL || inter != 0) {
    throw Error{GPUWIRE_ERR_ARGUMENT,
                "the communicator is null or an intercommunicator. Pass an intracommunicator."};
  }
}

}  // namespace

gpuwire_result record_error(const char* call, gpuwire_result code, const char* text) noexcept {
  try {
    last_error = cat(call, ": ", text);
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return code;
}

}  // namespace gw

using namespace gw;

gpuwire_result gpuwire_context_create(MPI_Comm comm, gpuwire_context* context) {
  return guarded(__func__, [&] {
    required(context, "context") = nullptr;
    require_running_mpi();
    require_intracommunicator(comm);
    auto made = std::make_unique<gpuwire_context_s>();
    made->state = std::make_unique<Context>(comm);
    gpuwire_context_s& handle = *made;
    made->at_finalize.emplace(
        made->state->session.comm(), [&handle] { end_mpi_calls_of_proxy(handle); },
        [&handle] { close(handle); });
    *context = made.release();
  });
}

gpuwire_result gpuwire_context_destroy(gpuwire_context context) {
  return guarded(__func__, [&] {
    const std::unique_ptr<gpuwire_context_s> owner{context};
    if (!owner) return;
    if (owner->state) close(*owner);
    if (owner->close_error) throw Error{*owner->close_error};
  });
}

gpuwire_result gpuwire_get_counter(gpuwire_context context, const char* name, uint64_t* value) {
  return guarded(__func__, [&] {
    required(value, "value") = locked(context, [&](Context& s) {
      return s.session.worker.counters.get(&required(name, "name"));
    });
  });
}

const char* gpuwire_path_name(gpuwire_path path) {
  return static_cast<size_t>(path) < kPathNames.size() ? name_of(path) : "unknown";
}

const char* gpuwire_last_error() { return last_error.c_str(); }
