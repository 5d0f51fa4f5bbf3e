/* gpuwire: transfers that are ordered on CUDA streams, so that the CPU need not wait for the GPU.
 *
 * A call returns at once. The transfer starts when earlier work on the stream is done, and later
 * work sees the data. Buffers are memory of the GPU that was current at creation. A peer of
 * MPI_PROC_NULL is skipped. Every call that takes a stream can be captured in a CUDA graph.
 * MPI must run at MPI_THREAD_MULTIPLE only if a peer is reached neither within the node nor by
 * verbs or UCX.
 *
 * If a peer or a link fails, the streams are released with the buffers undefined, and every later
 * call returns the error. So check after synchronizing, before trusting a result. */
#ifndef GPUWIRE_STREAM_H
#define GPUWIRE_STREAM_H

#include <gpuwire/device_channel.h>
#include <gpuwire/gpuwire.h>

/* NOLINTBEGIN(modernize-*): this header is C. */
#ifdef __cplusplus
extern "C" {
#endif

/* The same type as cudaStream_t and CUstream. */
typedef struct CUstream_st* gpuwire_stream;

#pragma GCC visibility push(default)

typedef struct gpuwire_queue_s* gpuwire_queue;
typedef struct gpuwire_plan_s* gpuwire_plan;
typedef struct gpuwire_reducer_s* gpuwire_reducer;
typedef struct gpuwire_channel_s* gpuwire_channel;

typedef enum gpuwire_direction { GPUWIRE_SEND = 0, GPUWIRE_RECEIVE = 1 } gpuwire_direction;

typedef struct gpuwire_transfer {
  gpuwire_direction direction;
  int peer;
  void* buffer;
  size_t size;
} gpuwire_transfer;

/* Collective over the context. Connects this rank with its peers, and with ranks that name it. */
gpuwire_result gpuwire_queue_create(gpuwire_context context, size_t count, const int* peers,
                                    gpuwire_queue* queue);
/* Collective. Waits for all work on the GPU. Call it before the context is destroyed. */
gpuwire_result gpuwire_queue_destroy(gpuwire_queue queue);
/* The n-th send to a peer matches that peer's n-th receive from this rank, on whichever streams,
 * and their sizes must be equal. */
gpuwire_result gpuwire_queue_send(gpuwire_queue queue, const void* buffer, size_t size, int dest,
                                  gpuwire_stream stream);
gpuwire_result gpuwire_queue_recv(gpuwire_queue queue, void* buffer, size_t size, int source,
                                  gpuwire_stream stream);
/* Interleaves the transfers, so that ranks which send and receive in a ring cannot deadlock. */
gpuwire_result gpuwire_queue_group(gpuwire_queue queue, size_t count,
                                   const gpuwire_transfer* transfers, gpuwire_stream stream);
gpuwire_result gpuwire_queue_check(gpuwire_queue queue);
gpuwire_result gpuwire_queue_route(gpuwire_queue queue, int peer, gpuwire_route* route);

/* `count` elements of any MPI datatype. Pieces match by their order for each peer. */
typedef struct gpuwire_piece {
  gpuwire_direction direction;
  int peer;
  void* buffer;
  size_t count;
  MPI_Datatype type;
} gpuwire_piece;

/* Each field is an array in C order of cells[i] + 2 * width elements along axis i. */
typedef struct gpuwire_grid {
  int cells[3]; /* Without the ghost cells; one entry for each dimension of the communicator. */
  int width;
  int corners; /* Non-zero to fill the ghost cells of edges and corners too. */
  MPI_Datatype element;
  size_t field_count;
  void* const* fields;
} gpuwire_grid;

/* Collective over the context. If the ranks' pieces disagree, it fails on all and names one. */
gpuwire_result gpuwire_plan_create(gpuwire_context context, size_t count,
                                   const gpuwire_piece* pieces, gpuwire_plan* plan);
/* The same for the halo of a grid. `cartesian` comes from MPI_Cart_create, and says which edges
 * are periodic. */
gpuwire_result gpuwire_plan_create_halo(gpuwire_context context, MPI_Comm cartesian,
                                        const gpuwire_grid* grid, gpuwire_plan* plan);
/* Collective. Waits for all work on the GPU. Call it before the context is destroyed. */
gpuwire_result gpuwire_plan_destroy(gpuwire_plan plan);
/* Start reads the outgoing pieces, and finish writes the incoming ones. Work between the two
 * overlaps the transfer. Two steps may be in flight. The starts must run in their order, and so
 * must the finishes. One thread at a time may call. */
gpuwire_result gpuwire_plan_start(gpuwire_plan plan, gpuwire_stream stream);
gpuwire_result gpuwire_plan_finish(gpuwire_plan plan, gpuwire_stream stream);
gpuwire_result gpuwire_plan_check(gpuwire_plan plan);
gpuwire_result gpuwire_plan_route(gpuwire_plan plan, int peer, gpuwire_route* route);

/* Collective over the context. */
gpuwire_result gpuwire_reducer_create(gpuwire_context context, gpuwire_reducer* reducer);
/* Collective. Waits for all work on the GPU. Call it before the context is destroyed. */
gpuwire_result gpuwire_reducer_destroy(gpuwire_reducer reducer);
/* As gpuwire_allreduce, with the same bits, for the operations and types that the GPU has.
 * The calls of one reducer run in their order, on whichever streams. */
gpuwire_result gpuwire_reducer_allreduce(gpuwire_reducer reducer, const void* in, void* out,
                                         size_t count, MPI_Datatype type, MPI_Op op,
                                         gpuwire_stream stream);
gpuwire_result gpuwire_reducer_check(gpuwire_reducer reducer);

/* Collective over the context. Registers a buffer, which the peers can then write into. Ranks must
 * name each other, and their buffers may differ in size. */
gpuwire_result gpuwire_channel_create(gpuwire_context context, size_t count, const int* peers,
                                      void* buffer, size_t size, gpuwire_channel* channel);
/* Collective. Waits for all work on the GPU. Call it before the buffer is freed. */
gpuwire_result gpuwire_channel_destroy(gpuwire_channel channel);
/* Copies `size` bytes from offset `from` in this rank's buffer to offset `to` in the peer's, which
 * may read them once it has waited for a later signal. Later work on the stream may write the
 * source. Nothing tells whether the peer still needs the bytes that are overwritten. */
gpuwire_result gpuwire_channel_put(gpuwire_channel channel, int peer, size_t to, size_t from,
                                   size_t size, gpuwire_stream stream);
/* The same, and then one signal. With a size of 0 it only signals. */
gpuwire_result gpuwire_channel_put_signal(gpuwire_channel channel, int peer, size_t to, size_t from,
                                          size_t size, gpuwire_stream stream);
/* Holds the stream until the next `count` signals of the peer have come, and uses them up. */
gpuwire_result gpuwire_channel_wait(gpuwire_channel channel, int peer, size_t count,
                                    gpuwire_stream stream);
/* The handle for the calls of gpuwire/device.cuh. It lasts as long as the channel. */
gpuwire_result gpuwire_channel_device(gpuwire_channel channel, int peer,
                                      gpuwire_device_channel* device);
gpuwire_result gpuwire_channel_check(gpuwire_channel channel);
gpuwire_result gpuwire_channel_route(gpuwire_channel channel, int peer, gpuwire_route* route);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
#endif
