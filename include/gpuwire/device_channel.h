/* gpuwire: what a kernel needs in order to reach one peer of a channel. See gpuwire/device.cuh. */
#ifndef GPUWIRE_DEVICE_CHANNEL_H
#define GPUWIRE_DEVICE_CHANNEL_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stddef.h>
#include <stdint.h>

enum {
  GPUWIRE_DEVICE_NO_PEER,
  GPUWIRE_DEVICE_SAME_GPU,
  GPUWIRE_DEVICE_MAPPED,
  GPUWIRE_DEVICE_RDMA,
  GPUWIRE_DEVICE_PINNED
};

/* Pass it to kernels by value, or copy it to GPU memory. Its fields are the library's own. */
typedef struct gpuwire_device_channel {
  char* local;
  char* remote;
  uint64_t local_size;
  uint64_t remote_size;
  uint64_t* signals;
  uint64_t* remote_signals;
  uint32_t* out_words;
  uint32_t* in_words;
  char* out_slots;
  char* in_slots;
  void* state;
  void* status;
  uint32_t* waiting;
  int32_t peer;
  int32_t path;
} gpuwire_device_channel;
/* NOLINTEND(modernize-*) */
#endif
