! GPU buffers through one of MPI's three Fortran bindings, chosen by a macro.
program exchange
  use, intrinsic :: iso_c_binding
#if defined(USE_MPI_F08)
  use mpi_f08
#elif defined(USE_MPI)
  use mpi
#endif
  implicit none
#if defined(USE_MPI_F08)
  type(MPI_Request) :: requests(2)
  type(MPI_Status) :: statuses(2)
#define SECOND_STATUS statuses(2)
#else
#if !defined(USE_MPI)
  include 'mpif.h'
#endif
  integer :: requests(2), statuses(MPI_STATUS_SIZE, 2)
#define SECOND_STATUS statuses(:, 2)
#endif
  interface
    type(c_ptr) function gpu_integers(count, value) bind(c)
      import
      integer(c_int), value :: count, value
    end function
    integer(c_int) function all_equal(data, count, value) bind(c)
      import
      type(c_ptr), value :: data
      integer(c_int), value :: count, value
    end function
    integer(c_int) function gpuwire_mpi_get_counter(name, value) bind(c)
      import
      character(kind=c_char) :: name(*)
      integer(c_int64_t) :: value
    end function
  end interface
  integer, parameter :: n = 50000
  integer, pointer, contiguous :: outgoing(:), incoming(:)
  integer :: rank, count, error
  integer(c_int64_t) :: bytes

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call c_f_pointer(gpu_integers(n, rank + 1), outgoing, [n])
  call c_f_pointer(gpu_integers(n, 0), incoming, [n])

  call MPI_Isend(outgoing, n, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, requests(1), error)
  call MPI_Irecv(incoming, n, MPI_INTEGER, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, requests(2), error)
  call MPI_Waitall(2, requests, statuses, error)
  call MPI_Get_count(SECOND_STATUS, MPI_INTEGER, count, error)
  if (count /= n .or. all_equal(c_loc(incoming), n, 2 - rank) == 0) error stop 'wrong message'
  if (gpuwire_mpi_get_counter('ipc.received_bytes'//c_null_char, bytes) /= 0) error stop 'no plugin'
  if (bytes /= 4*n) error stop 'wrong path'

  call MPI_Allreduce(MPI_IN_PLACE, incoming, n, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  if (all_equal(c_loc(incoming), n, 3) == 0) error stop 'wrong sum'
  call MPI_Finalize(error)
end program
