! An ordinary MPI program with OpenACC, which passes GPU arrays round a ring.
!
!   mpif90 -acc ring.f90 -o ring_f && mpirun -n 2 gpuwire-run ./ring_f
program ring
  use mpi_f08
  implicit none
  integer, parameter :: n = 100000
  integer :: outgoing(n), incoming(n)
  integer :: rank, ranks, left, right

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  left = modulo(rank - 1, ranks)
  right = modulo(rank + 1, ranks)
  outgoing = rank

  !$acc data copyin(outgoing) copyout(incoming)
  !$acc host_data use_device(outgoing, incoming)
  call MPI_Sendrecv(outgoing, n, MPI_INTEGER, right, 0, incoming, n, MPI_INTEGER, left, 0, &
                    MPI_COMM_WORLD, MPI_STATUS_IGNORE)
  !$acc end host_data
  !$acc end data

  if (any(incoming /= left)) error stop 'wrong message'
  call MPI_Finalize()
end program
