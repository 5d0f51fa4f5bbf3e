/* Stands before Open MPI's header of this name, for programs that link gpuwire::mpi and test the
 * macro rather than call MPIX_Query_cuda_support. */
#pragma GCC system_header
#include_next <mpi-ext.h>
#undef MPIX_CUDA_AWARE_SUPPORT
#define MPIX_CUDA_AWARE_SUPPORT 1
