// A software HCA behind the libibverbs interface, stricter than a real one: it checks keys, bounds,
// access flags, state changes and queue depths, and delays and reorders what the specification
// lets it. It offers RC queue pairs with RDMA writes. Processes of one machine form its fabric.
#pragma once

#include <infiniband/verbs.h>

#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "doubles/hca/controls.hpp"

extern "C" soft_hca::Controls soft_hca_controls;

namespace soft_hca {

using Clock = std::chrono::steady_clock;
using Lock = std::lock_guard<std::mutex>;

/// The only GID that can be routed. Before it come link-local and RoCE v1 entries.
inline constexpr int kRoutableGid = 3;

struct Context : ibv_context {
  ibv_device description;
  int index;
  bool roce;
  int children = 0;
};

struct Domain : ibv_pd {
  int children = 0;
};

struct Region : ibv_mr {
  uint64_t iova;
  unsigned access;
  unsigned long long gpu_buffer = 0;  ///< 0 for host memory.
};

struct Completions : ibv_cq {
  std::deque<ibv_wc> entries;
  int users = 0;
};

struct SharedQueue : ibv_srq {
  size_t depth;
  std::deque<uint64_t> posted;
  int users = 0;
};

struct Work {
  ibv_send_wr request;
  ibv_sge source;
  size_t unsent;  ///< The bytes go last first.
  Clock::time_point due;
};

struct QueuePair : ibv_qp {
  ibv_qp_cap limits;
  ibv_qp_attr settings{};
  int remote_lid = 0;  ///< 0 if the address leads nowhere.
  std::deque<Work> work;
  size_t slots_used = 0;  ///< A slot is free only once its completion has been polled.
  std::optional<Clock::time_point> gives_up;  ///< Set while a packet awaits its answer.
};

struct Hca {
  std::mutex mutex;
  std::map<uint32_t, Region*> regions;  ///< By local key. The remote key is one more.
  std::map<uint32_t, QueuePair*> queues;
  uint32_t last_number = 0;
  Clock::time_point link_free;
};

// Everything below needs the mutex, except hca() and the GPU's functions.
Hca& hca();
[[noreturn]] void misuse(const std::string& what);
inline Context& context_of(ibv_context* context) { return *static_cast<Context*>(context); }

/// Joins the fabric on first use.
int lid_of(int device);
void ring_doorbell();
void complete(ibv_cq* queue, const ibv_wc& completion);
/// Puts the queue pair in the error state. The oldest work gets `status`; the rest is flushed.
void fail(QueuePair& queue, ibv_wc_status status);

int post_send(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** bad);
int post_receive(ibv_srq* srq, ibv_recv_wr* first, ibv_recv_wr** bad);
int poll(ibv_cq* cq, int most, ibv_wc* out);

/// The region of this key, if it is in the domain and covers the range.
const Region* region_for(uint32_t lkey, const ibv_pd* domain, uint64_t address, size_t size);
/// As DMA does. False if the HCA may not.
bool read_memory(const Region& region, uint64_t address, void* into, size_t size);
bool write_memory(const Region& region, uint64_t address, const void* from, size_t size);

}  // namespace soft_hca
