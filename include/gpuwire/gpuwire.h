/* gpuwire: moves GPU and host memory between MPI ranks.
 *
 * A buffer must be ready when the call is made: synchronize the stream that fills it first.
 * Received data is visible to every stream once the receive completes.
 * Any thread may call. After a failure, gpuwire_last_error() gives the cause and the cure. */
#ifndef GPUWIRE_GPUWIRE_H
#define GPUWIRE_GPUWIRE_H

#include <gpuwire/types.h>
#include <mpi.h>

/* NOLINTBEGIN(modernize-*): this header is C. */
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct gpuwire_context_s* gpuwire_context;
/* NULL is a request that has already completed. */
typedef struct gpuwire_request_s* gpuwire_request;

/* Collective over comm. Ranks are those of comm; messages never mix with the program's own.
 * Touches no GPU, so a rank may pick its GPU before or after. */
gpuwire_result gpuwire_context_create(MPI_Comm comm, gpuwire_context* context);
/* Collective. Drops unfinished requests and frees what gpuwire_alloc returned.
 * MPI_Finalize closes any context that is still open; destroying it afterwards is allowed. */
gpuwire_result gpuwire_context_destroy(gpuwire_context context);

/* Optional. Keeps a buffer ready for the fastest path, outside the bounds of the cache, until it
 * is deregistered. Deregister it, by the same pointer, before freeing it. */
gpuwire_result gpuwire_register(gpuwire_context context, void* buffer, size_t size);
gpuwire_result gpuwire_deregister(gpuwire_context context, void* buffer);

/* Allocates registered memory: DEVICE or PINNED on the calling thread's GPU, or PAGEABLE. */
gpuwire_result gpuwire_alloc(gpuwire_context context, size_t size, gpuwire_memory memory,
                             void** buffer);
gpuwire_result gpuwire_free(gpuwire_context context, void* buffer);

/* Exports GPU memory as a dma-buf, so that the driver of another PCIe device can reach it.
 * The dma-buf is whole pages, and the buffer starts `offset` bytes into it. Close `fd` when done.
 */
gpuwire_result gpuwire_export_dmabuf(gpuwire_context context, void* buffer, size_t size, int* fd,
                                     size_t* offset);

/* Messages match by source and tag, in MPI's order. Every status pointer may be NULL. */
gpuwire_result gpuwire_send(gpuwire_context context, const void* buffer, size_t size, int dest,
                            int tag, gpuwire_status* status);
gpuwire_result gpuwire_recv(gpuwire_context context, void* buffer, size_t capacity, int source,
                            int tag, gpuwire_status* status);
/* The status is that of the receive. */
gpuwire_result gpuwire_sendrecv(gpuwire_context context, const void* send_buffer, size_t size,
                                int dest, int send_tag, void* recv_buffer, size_t capacity,
                                int source, int recv_tag, gpuwire_status* status);
gpuwire_result gpuwire_isend(gpuwire_context context, const void* buffer, size_t size, int dest,
                             int tag, gpuwire_request* request);
gpuwire_result gpuwire_irecv(gpuwire_context context, void* buffer, size_t capacity, int source,
                             int tag, gpuwire_request* request);

/* The same for `count` elements of an MPI datatype, which a kernel packs and unpacks. The two ends
 * need not use the same type, or any. The status counts bytes. */
gpuwire_result gpuwire_isend_typed(gpuwire_context context, const void* buffer, size_t count,
                                   MPI_Datatype type, int dest, int tag, gpuwire_request* request);
gpuwire_result gpuwire_irecv_typed(gpuwire_context context, void* buffer, size_t count,
                                   MPI_Datatype type, int source, int tag,
                                   gpuwire_request* request);

/* A request that completes, well or badly, is freed and set to NULL. */
gpuwire_result gpuwire_test(gpuwire_request* request, int* done, gpuwire_status* status);
gpuwire_result gpuwire_wait(gpuwire_request* request, gpuwire_status* status);
/* Waits for all, even if some fail, and returns the first failure. */
gpuwire_result gpuwire_waitall(size_t count, gpuwire_request* requests, gpuwire_status* statuses);

/* The route that a send of this buffer would take to memory of the given kind on dest.
 * The status of a finished transfer holds the route that it did take. */
gpuwire_result gpuwire_query_route(gpuwire_context context, const void* buffer, size_t size,
                                   int dest, gpuwire_memory dest_memory, gpuwire_route* route);
/* Reads one of this rank's counters, such as "ipc.sent_bytes" or "registrations". */
gpuwire_result gpuwire_get_counter(gpuwire_context context, const char* name, uint64_t* value);

const char* gpuwire_path_name(gpuwire_path path);
/* The text of the calling thread's latest failure; valid until its next one. */
const char* gpuwire_last_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
#endif
