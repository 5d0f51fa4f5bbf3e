#include "core/route.hpp"

namespace gw {

const char* text_of(Reason reason) {
  switch (reason) {
    case Reason::none:
      return "";
    case Reason::small:
      return "the message is within GPUWIRE_EAGER_LIMIT";
    case Reason::host_memory:
      return "both buffers are host memory";
    case Reason::same_node:
      return "both buffers are GPU memory on one node";
    case Reason::one_end_on_host:
      return "one buffer is host memory, on the same node";
    case Reason::gpudirect:
      return "the network card reaches GPU memory";
    case Reason::forced:
      return "GPUWIRE_PATH or GPUWIRE_TRANSPORT asks for it";
    case Reason::staged_collective:
      return "the MPI works on a host copy, because some rank holds host memory or the GPU cannot "
             "do this collective";
    case Reason::strided:
      return "a datatype with gaps is packed or unpacked in a buffer of ours";
    case Reason::not_exportable:
      return "CUDA cannot share pool, VMM or managed memory, so the message passes through a GPU "
             "buffer; cudaMalloc or gpuwire_alloc memory at either end saves that copy";
    case Reason::not_registrable:
      return "a network card cannot reach pool or managed memory, nor VMM memory made without "
             "gpuDirectRDMACapable, so the message passes through a GPU buffer; cudaMalloc or "
             "gpuwire_alloc memory saves that copy";
    case Reason::not_registered:
      return "pageable memory is copied through pinned chunks; gpuwire_register saves that copy";
    case Reason::cache_full:
      return "the allocation does not fit in the registration cache; register the buffer, or "
             "raise GPUWIRE_CACHE_SIZE and GPUWIRE_CACHE_ENTRIES";
    case Reason::registration_failed:
      return "the buffer could not be registered; that rank's warning gives the cause";
    case Reason::no_gpudirect:
      return "GPUDirect RDMA is not available; gpuwire-info gives the cause and the cure";
    case Reason::far_port:
      return "no port that is near enough to the GPU reaches the peer; see "
             "GPUWIRE_GPUDIRECT_DISTANCE";
    case Reason::unordered_writes:
      return "this GPU does not show a network card's writes to work that is already queued";
    case Reason::proxy_over_ucx:
      return "UCX may call CUDA to move GPU memory, which the proxy thread of streams must "
             "not; GPUWIRE_NETWORK=verbs needs no such call";
    case Reason::transport_refused:
      return "a faster transport failed to start; the warning of one of the two ranks gives the "
             "cause";
  }
  return "unknown";
}

}  // namespace gw
