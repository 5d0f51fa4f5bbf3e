// The transports within a node. The sender maps the receiver's memory and copies into it.
#pragma once

#include "transport/transport.hpp"

namespace gw {

/// Into GPU memory, through CUDA IPC.
std::unique_ptr<Transport> open_ipc(Control& control, Counters& counters);
/// Into shared host memory, from GPU or host memory.
std::unique_ptr<Transport> open_shm(Control& control, Counters& counters);

}  // namespace gw
