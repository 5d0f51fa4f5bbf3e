// Uses the library around MPI_Finalize and in a callback on MPI_COMM_SELF. The argument says how.
#define _GNU_SOURCE
#include <gpuwire/gpuwire.h>
#include <gpuwire/stream.h>
#include <mpi.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "checks.h"

static const size_t size = kCount * sizeof(int);
static gpuwire_context contexts[2];
static MPI_Comm comms[2];
static int peer;
static const char* how;
static _Thread_local int is_slow;

static int is(const char* name) { return strcmp(how, name) == 0; }

static void check(gpuwire_result result) {
  require(result == GPUWIRE_SUCCESS, gpuwire_last_error());
}

int PMPI_Allreduce(const void* from, void* into, int count, MPI_Datatype type, MPI_Op operation,
                   MPI_Comm comm) {
  const int code = ((__typeof__(&PMPI_Allreduce))dlsym(RTLD_NEXT, __func__))(from, into, count,
                                                                             type, operation, comm);
  if (is_slow) usleep(50000);
  return code;
}

/// The two ranks finish these in opposite orders.
static void* create_in_thread(void* comm) {
  const ptrdiff_t index = (MPI_Comm*)comm - comms;
  is_slow = index == peer;
  check(gpuwire_context_create(comms[index], &contexts[index]));
  return NULL;
}

static void create_in_threads(void) {
  pthread_t threads[2];
  for (int i = 0; i < 2; ++i) MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
  for (int i = 0; i < 2; ++i) pthread_create(&threads[i], NULL, create_in_thread, &comms[i]);
  for (int i = 0; i < 2; ++i) pthread_join(threads[i], NULL);
}

static void exchange(gpuwire_context context) {
  void* incoming = gpu_integers(kCount, 0);
  gpuwire_status status;
  check(gpuwire_sendrecv(context, gpu_integers(kCount, 2 - peer), size, peer, 0, incoming, size,
                         peer, 0, &status));
  require(all_equal(incoming, kCount, peer + 1), "message");
  printf("message by %s\n", gpuwire_path_name(status.route.path));
}

static gpuwire_result make_and_destroy_a_queue(void) {
  gpuwire_queue queue = NULL;
  const gpuwire_result result = gpuwire_queue_create(contexts[0], 1, &peer, &queue);
  return result == GPUWIRE_SUCCESS ? gpuwire_queue_destroy(queue) : result;
}

static int on_finalize(MPI_Comm comm, int key, void* attribute, void* state) {
  if (is("late_message") && peer == 1) exchange(contexts[0]);
  if (is("destroy")) {
    exchange(contexts[0]);
    check(gpuwire_context_destroy(contexts[0]));
    contexts[0] = NULL;
  }
  if (is("create_context")) {
    check(gpuwire_context_create(MPI_COMM_WORLD, &contexts[1]));
    exchange(contexts[1]);
  }
  if (is("create_queue"))
    printf("%s\n", make_and_destroy_a_queue() == GPUWIRE_SUCCESS ? "made" : gpuwire_last_error());
  return MPI_SUCCESS;
}

static void set_callback(void) {
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, NULL);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
  MPI_Comm_free_keyval(&key);
}

int main(int argc, char** argv) {
  how = argv[1];
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &peer);
  peer = 1 - peer;
  gpu_integers(1, 0);                        // It picks a GPU.
  if (is("create_context")) set_callback();  // It runs once the first context has closed.
  if (is("threads")) {
    create_in_threads();
    exchange(contexts[1]);
  } else {
    check(gpuwire_context_create(MPI_COMM_WORLD, &contexts[0]));
  }
  if (!is("create_context")) set_callback();
  if (is("late_message")) {
    check(make_and_destroy_a_queue());
    if (peer == 0) exchange(contexts[0]);
  }
  require(MPI_Finalize() == MPI_SUCCESS, "result of MPI_Finalize");
  usleep(20000);  // No thread is left to call the MPI.
  if (!is("create_context")) {
    for (int i = 0; i < 2; ++i) check(gpuwire_context_destroy(contexts[i]));
  }
  return 0;
}
