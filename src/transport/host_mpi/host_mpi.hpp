#pragma once

#include "transport/transport.hpp"

namespace gw {

/// Host memory over the MPI underneath, which reaches every rank.
std::unique_ptr<Transport> open_host_mpi(Control& control);

}  // namespace gw
