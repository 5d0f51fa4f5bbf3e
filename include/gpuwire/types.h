/* gpuwire: result codes, paths and statuses. Programs include gpuwire.h or gpuwire.hpp. */
#ifndef GPUWIRE_TYPES_H
#define GPUWIRE_TYPES_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stddef.h>
#include <stdint.h>

#define GPUWIRE_VERSION_MAJOR 1
#define GPUWIRE_VERSION_MINOR 1
#define GPUWIRE_VERSION_PATCH 0

#define GPUWIRE_ANY_SOURCE (-1)
#define GPUWIRE_ANY_TAG (-1)

typedef enum gpuwire_result {
  GPUWIRE_SUCCESS = 0,
  GPUWIRE_ERR_ARGUMENT = 1,  /* The call was refused and had no effect. */
  GPUWIRE_ERR_SETTING = 2,   /* A GPUWIRE_* variable is wrong, or the ranks disagree on one. */
  GPUWIRE_ERR_TRUNCATED = 3, /* The message is longer than the receive buffer. */
  GPUWIRE_ERR_NO_MEMORY = 4, /* Host, pinned or GPU memory ran out. */
  /* This machine or build cannot do it, or GPUWIRE_STRICT forbids it. */
  GPUWIRE_ERR_UNSUPPORTED = 5,
  GPUWIRE_ERR_CUDA = 6,
  GPUWIRE_ERR_MPI = 7,
  GPUWIRE_ERR_NETWORK = 8,
  GPUWIRE_ERR_PEER = 9 /* The other end of the transfer failed; the text says how. */
} gpuwire_result;

typedef enum gpuwire_path {
  GPUWIRE_PATH_EAGER = 0,  /* A small message, buffered and sent without a handshake. */
  GPUWIRE_PATH_IPC = 1,    /* GPU to GPU within a node. */
  GPUWIRE_PATH_RDMA = 2,   /* The network card reads and writes GPU memory. */
  GPUWIRE_PATH_PINNED = 3, /* A pipeline of pinned host chunks. */
  GPUWIRE_PATH_HOST = 4    /* Host memory at both ends. */
} gpuwire_path;

typedef enum gpuwire_memory {
  GPUWIRE_MEMORY_PAGEABLE = 0, /* malloc, new, the stack */
  GPUWIRE_MEMORY_PINNED = 1,   /* cudaMallocHost, cudaHostRegister */
  GPUWIRE_MEMORY_DEVICE = 2,   /* cudaMalloc */
  GPUWIRE_MEMORY_MANAGED = 3,  /* cudaMallocManaged */
  GPUWIRE_MEMORY_POOL = 4,     /* cudaMallocAsync */
  GPUWIRE_MEMORY_VMM = 5       /* cuMemMap */
} gpuwire_memory;

/* How a transfer moves, and why. The strings stay valid for the life of the process. */
typedef struct gpuwire_route {
  gpuwire_path path;
  const char* transport;
  const char* reason;
} gpuwire_route;

typedef struct gpuwire_status {
  gpuwire_result result;
  int peer; /* The source of a receive, the destination of a send. */
  int tag;
  size_t size; /* Bytes written to the receive buffer, or sent. */
  gpuwire_route route;
} gpuwire_status;

/* NOLINTEND(modernize-*) */
#endif
