// Calls that this program counts, by defining the functions itself.
#pragma once

#include <cstdint>
#include <functional>

namespace gw::test {

/// Calls of operator new on this thread.
uint64_t allocations_so_far();
/// Calls of PMPI_Isend and PMPI_Send_init on any thread. gpuwire makes one for each MPI message.
uint64_t mpi_messages_so_far();
/// Calls of PMPI_Test, with which a poll of MPI requests starts, on a proxy thread.
uint64_t mpi_polls_of_proxy_so_far();
/// `hook` runs before each MPI message, on the progress thread too. An empty one ends that.
void before_mpi_message(std::function<void()> hook);

}  // namespace gw::test
