// Calls that cannot take GPU memory. They raise an error where the MPI would have crashed.
#include "plugin/window_state.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {
namespace {

int refuse(MPI_Comm comm, const void* buffer, auto call, auto... parameters) {
  return guarded(call.name, ErrorTarget::comm(comm), [&] {
    if (!is_beyond_cpu(buffer)) return call(parameters...);
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "this call takes only host memory."};
  });
}

int on_world(auto call, void* buffer, auto... rest) {
  return refuse(MPI_COMM_WORLD, buffer, call, buffer, rest...);
}

#if GW_HAS_MPI_4_1_CALLS
int on_comm(auto call, MPI_Comm comm, void* buffer, auto size) {
  return refuse(comm, buffer, call, comm, buffer, size);
}

int on_session(auto call, MPI_Session session, void* buffer, auto size) {
  return refuse(MPI_COMM_WORLD, buffer, call, session, buffer, size);
}
#endif

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

GW_WRAP_COUNTED(Buffer_attach, 2, on_world)
GW_WRAP(Free_mem, 1, on_world)
#if GW_HAS_MPI_4_1_CALLS
GW_WRAP_COUNTED(Comm_attach_buffer, 3, on_comm)
GW_WRAP_COUNTED(Session_attach_buffer, 3, on_session)
#endif
