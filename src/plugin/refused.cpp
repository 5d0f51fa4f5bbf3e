// Calls that cannot take GPU memory. They raise an error where the MPI would have crashed.
#include "device/pointer.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {
namespace {

/// The CPU can reach managed memory, so the MPI may have that.
template <class Parameter>
bool out_of_reach(Parameter parameter) {
  if constexpr (std::is_same_v<Parameter, void*> || std::is_same_v<Parameter, const void*>) {
    return is_gpu_pointer(parameter) &&
           allocation_of({pointer_to(address_of(parameter)), 1}).kind != GPUWIRE_MEMORY_MANAGED;
  } else {
    return false;
  }
}

int refuse(const ErrorTarget& target, auto call, auto... parameters) {
  return guarded(call.name, target, [&] {
    if (!(out_of_reach(parameters) || ...)) return call(parameters...);
    throw Error{GPUWIRE_ERR_UNSUPPORTED,
                "gpuwire does not support GPU memory in this call. Pass a host copy, or use sends, "
                "receives or ordinary collectives."};
  });
}

/// Parameter `At` is the window or the communicator.
template <size_t At>
int on_window(auto call, auto... parameters) {
  return refuse(ErrorTarget::window(std::get<At>(std::tuple{parameters...})), call, parameters...);
}

template <size_t At>
int on_comm(auto call, auto... parameters) {
  return refuse(ErrorTarget::comm(std::get<At>(std::tuple{parameters...})), call, parameters...);
}

int on_world(auto... all) { return refuse(ErrorTarget::comm(MPI_COMM_WORLD), all...); }

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

GW_WRAP_COUNTED(Buffer_attach, 2, on_world)
GW_WRAP(Free_mem, 1, on_world)
GW_WRAP_COUNTED(Win_create, 6, on_comm<4>)
GW_WRAP(Win_attach, 3, on_window<0>)
GW_WRAP_COUNTED(Put, 8, on_window<7>)
GW_WRAP_COUNTED(Get, 8, on_window<7>)
GW_WRAP_COUNTED(Rput, 9, on_window<7>)
GW_WRAP_COUNTED(Rget, 9, on_window<7>)
GW_WRAP_COUNTED(Accumulate, 9, on_window<8>)
GW_WRAP_COUNTED(Raccumulate, 10, on_window<8>)
GW_WRAP_COUNTED(Get_accumulate, 12, on_window<11>)
GW_WRAP_COUNTED(Rget_accumulate, 13, on_window<11>)
GW_WRAP(Fetch_and_op, 7, on_window<6>)
GW_WRAP(Compare_and_swap, 7, on_window<6>)
#if GW_HAS_MPI_4_1_CALLS
GW_WRAP_COUNTED(Comm_attach_buffer, 3, on_comm<0>)
GW_WRAP_COUNTED(Session_attach_buffer, 3, on_world)
#endif
