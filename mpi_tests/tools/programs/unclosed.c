// Leaves two contexts open at MPI_Finalize, and with an argument also a queue with a step on it.
#define _GNU_SOURCE
#include <gpuwire/gpuwire.h>
#include <gpuwire/stream.h>
#include <mpi.h>
#include <stdatomic.h>
#include <unistd.h>

#include "checks.h"

#ifndef FINALIZE
#define FINALIZE MPI_Finalize
#endif

static const size_t size = kCount * sizeof(int);
static atomic_int tests_by_threads;
static gpuwire_context contexts[2];
static int rank;

#ifndef OPEN_MPI
// The progress thread and the proxy thread poll the MPI with these.
int PMPI_Test(MPI_Request* request, int* done, MPI_Status* status) {
  tests_by_threads += gettid() != getpid();
  return ((__typeof__(&PMPI_Test))dlsym(RTLD_NEXT, __func__))(request, done, status);
}

int PMPI_Testsome(int count, MPI_Request* requests, int* done, int* indices, MPI_Status* statuses) {
  tests_by_threads += gettid() != getpid();
  return ((__typeof__(&PMPI_Testsome))dlsym(RTLD_NEXT, __func__))(count, requests, done, indices,
                                                                  statuses);
}
#endif

static void check(gpuwire_result result) {
  require(result == GPUWIRE_SUCCESS, gpuwire_last_error());
}

/// MPI_Finalize calls this before it closes the contexts.
static int on_finalize(MPI_Comm comm, int key, void* incoming, void* state) {
  const int before = tests_by_threads;
  usleep(50000);
  require(tests_by_threads == before, "call of the MPI by a thread during MPI_Finalize");
  gpuwire_status status;
  check(gpuwire_sendrecv(contexts[0], gpu_integers(kCount, rank + 1), size, 1 - rank, 0, incoming,
                         size, 1 - rank, 0, &status));
  printf("message by %s\n", gpuwire_path_name(status.route.path));
  return MPI_SUCCESS;
}

static gpuwire_queue start_step(void* incoming) {
  const int peer = 1 - rank;
  gpuwire_queue queue = NULL;
  check(gpuwire_queue_create(contexts[1], 1, &peer, &queue));
  gpuwire_route route;
  check(gpuwire_queue_route(queue, peer, &route));
  printf("queue by %s\n", gpuwire_path_name(route.path));
  const gpuwire_transfer step[] = {{GPUWIRE_SEND, peer, gpu_integers(kCount, rank + 3), size},
                                   {GPUWIRE_RECEIVE, peer, incoming, size}};
  if (rank == 1) usleep(20000);  // Rank 0's step is unfinished when it finalizes.
  check(gpuwire_queue_group(queue, 2, step, NULL));
  return queue;
}

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  for (int i = 0; i < 2; ++i) check(gpuwire_context_create(MPI_COMM_WORLD, &contexts[i]));
#ifndef OPEN_MPI
  while (tests_by_threads == 0) usleep(100);
#endif
  void* by_message = gpu_integers(kCount, 0);
  void* by_queue = gpu_integers(kCount, 0);
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, NULL);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, by_message);
  MPI_Comm_free_keyval(&key);
  gpuwire_queue queue = argc > 1 ? start_step(by_queue) : NULL;

  require(FINALIZE() == MPI_SUCCESS, "result of MPI_Finalize");
  require(all_equal(by_message, kCount, 2 - rank), "message");
  require(queue == NULL || all_equal(by_queue, kCount, 4 - rank), "step");
  check(gpuwire_queue_destroy(queue));
  for (int i = 0; i < 2; ++i) check(gpuwire_context_destroy(contexts[i]));
  return 0;
}
