/* Rank 0 sends a buffer to rank 1, from C.
 *
 *   mpicc hello.c $(pkg-config --cflags --libs gpuwire) -o hello && mpirun -n 2 ./hello */
#include <gpuwire/gpuwire.h>
#include <stdio.h>

static void check(gpuwire_result result) {
  if (result == GPUWIRE_SUCCESS) return;
  fprintf(stderr, "%s\n", gpuwire_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char** argv) {
  const size_t size = 1 << 20;
  int rank = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);

  gpuwire_context context = NULL;
  void* buffer = NULL;
  gpuwire_status status;
  check(gpuwire_context_create(MPI_COMM_WORLD, &context));
  if (gpuwire_alloc(context, size, GPUWIRE_MEMORY_DEVICE, &buffer) != GPUWIRE_SUCCESS)
    check(gpuwire_alloc(context, size, GPUWIRE_MEMORY_PAGEABLE, &buffer)); /* There is no GPU. */
  if (rank == 0) check(gpuwire_send(context, buffer, size, 1, 0, NULL));
  if (rank == 1) {
    check(gpuwire_recv(context, buffer, size, 0, 0, &status));
    printf("%zu bytes by %s\n", status.size, gpuwire_path_name(status.route.path));
  }
  check(gpuwire_context_destroy(context));

  return MPI_Finalize();
}
