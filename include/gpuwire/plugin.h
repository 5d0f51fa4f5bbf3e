/* The calls that libgpuwire_mpi adds to MPI's own. A program needs them only to see which paths
 * its messages took; GPUWIRE_REPORT prints the same at exit. */
#ifndef GPUWIRE_PLUGIN_H
#define GPUWIRE_PLUGIN_H

#include <gpuwire/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* As gpuwire_get_counter. Fails for an unknown name, and outside MPI_Init and MPI_Finalize. */
__attribute__((visibility("default"))) gpuwire_result gpuwire_mpi_get_counter(const char* name,
                                                                              uint64_t* value);
/* The names of the counters, for the indices from 0 up. NULL after the last. */
__attribute__((visibility("default"))) const char* gpuwire_mpi_counter_name(size_t index);

#ifdef __cplusplus
}
#endif
#endif
