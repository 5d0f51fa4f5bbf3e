// Posting and polling. While the link is paced, they also do the HCA's work.
#include <utility>

#include "doubles/hca/hca.hpp"

namespace soft_hca {
namespace {

Packet::Operation operation_of(const ibv_send_wr& request) {
  Packet::Operation operation{request.opcode, 0, request.imm_data, 0, 0, 0, 0};
  size_t length = 0;
  for (int i = 0; i < request.num_sge; ++i) {
    if (request.sg_list[i].length == 0) misuse("mlx5 reads a length of 0 as 2 GiB");
    length += request.sg_list[i].length;
  }
  if (length > soft_hca_controls.largest_message)
    misuse("a message is longer than the port allows");
  operation.length = static_cast<uint32_t>(length);
  if (operation.is_atomic()) {
    if (request.num_sge != 1 || length != 8) misuse("an atomic needs one entry of 8 bytes");
    operation.rkey = request.wr.atomic.rkey;
    operation.address = request.wr.atomic.remote_addr;
    operation.compare_add = request.wr.atomic.compare_add;
    operation.swap = request.wr.atomic.swap;
  } else if (operation.is_write() || operation.is_read()) {
    operation.rkey = request.wr.rdma.rkey;
    operation.address = request.wr.rdma.remote_addr;
  } else if (!operation.is_send()) {
    misuse("only sends, writes, reads and atomics are offered");
  }
  return operation;
}

/// The keys do not matter, because the CPU copies.
void take_inline(const QueuePair& queue, Work& work, const Round& round) {
  if (work.operation.fetches()) misuse("a read or an atomic cannot be inline");
  if (work.operation.length > queue.limits.max_inline_data)
    misuse("more inline data than the queue pair was made for");
  for (const ibv_sge& entry : work.entries) {
    if (!round.paced() && faults_on_cpu(entry.addr)) misuse("inline data at a GPU address");
    const auto* bytes = reinterpret_cast<const std::byte*>(entry.addr);
    work.inline_data.insert(work.inline_data.end(), bytes, bytes + entry.length);
  }
  work.entries.clear();
}

void check_fetch(const QueuePair& queue, const Work& work) {
  if (queue.state == IBV_QPS_RTS && queue.settings.max_rd_atomic == 0)
    misuse("a read or an atomic with a max_rd_atomic of 0");
  if (work.operation.length > kScatteredToCqe) return;
  for (const ibv_sge& entry : work.entries) {
    const Region* region = region_for(entry.lkey, queue.pd, entry.addr, entry.length, 0);
    if (region != nullptr && region->on_gpu()) misuse("scatter-to-CQE at a GPU address");
  }
}

bool is_remote(const QueuePair& queue) {
  return process_of(queue.remote_lid) != process_of(queue.own_lid);
}

/// The self-test of GPUDirect compares the times of long loopback reads. A fixed time for each
/// outweighs the CPU's copies, which alone can take twice as long from emulated GPU memory.
Clock::duration loopback_time(const QueuePair& queue, const Packet::Operation& operation) {
  if (is_remote(queue) || !operation.is_read() || operation.length < size_t{1} << 20) return {};
  const bool slow = soft_hca_controls.slow_gpu_reads && faults_on_cpu(operation.address);
  return std::chrono::milliseconds{slow ? 200 : 20};
}

void count_request(const QueuePair& queue, const Packet::Operation& operation) {
  Controls& counters = soft_hca_controls;
  if (operation.length == 0) return;
  const bool remote = is_remote(queue);
  if (operation.is_write()) ++(remote ? counters.writes : counters.loopback_writes);
  if (operation.opcode == IBV_WR_RDMA_WRITE_WITH_IMM &&
      operation.length > counters.longest_write_with_immediate)
    counters.longest_write_with_immediate = operation.length;
  if (operation.is_read()) ++(remote ? counters.reads : counters.loopback_reads);
  if (operation.is_send() && remote) ++counters.sends;
  if (operation.is_atomic() && remote) ++counters.atomics;
}

void add_request(QueuePair& queue, const ibv_send_wr& request, const Round& round) {
  constexpr unsigned kFlags = IBV_SEND_SIGNALED | IBV_SEND_FENCE | IBV_SEND_INLINE;
  Requester& requester = queue.requester;
  if (requester.posted - requester.freed == requester.slots.size())
    misuse("a send queue overflows");
  if ((request.send_flags & ~kFlags) != 0) misuse("a send flag that is not offered");
  if (static_cast<uint32_t>(request.num_sge) > queue.limits.max_send_sge)
    misuse("more entries than the queue pair was made for");

  Work& work = requester.at(requester.posted++);
  work.id = request.wr_id;
  work.operation = operation_of(request);
  work.signalled = queue.signals_all || (request.send_flags & IBV_SEND_SIGNALED) != 0;
  work.fenced = (request.send_flags & IBV_SEND_FENCE) != 0;
  work.entries.assign(request.sg_list, request.sg_list + request.num_sge);
  work.inline_data.clear();
  work.unsent = work.operation.length;
  work.due = round.now + random_delay(round) + loopback_time(queue, work.operation);
  if (queue.lossy) work.due += std::chrono::nanoseconds{int64_t{4096} << queue.settings.timeout};
  work.outcome.reset();
  if ((request.send_flags & IBV_SEND_INLINE) != 0) take_inline(queue, work, round);
  if (work.operation.fetches()) check_fetch(queue, work);
  count_request(queue, work.operation);
}

}  // namespace

int post_send(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr**) {
  std::unique_lock lock{hca().mutex};
  auto& queue = *static_cast<QueuePair*>(qp);
  if (qp->state != IBV_QPS_RTS && qp->state != IBV_QPS_ERR) misuse("sending before RTS");
  Round round;
  size_t count = 0;
  for (const ibv_send_wr* request = first; request != nullptr; request = request->next, ++count)
    add_request(queue, *request, round);
  if (count > soft_hca_controls.longest_batch) soft_hca_controls.longest_batch = count;
  if (qp->state == IBV_QPS_ERR) flush_requests(queue, IBV_WC_WR_FLUSH_ERR);
  if (round.paced()) serve_requester(queue, round);
  const bool sleeps = std::exchange(hca().thread_sleeps, false);
  lock.unlock();
  if (sleeps) wake(queue.own_lid);
  return 0;
}

int post_receive(ibv_srq* srq, ibv_recv_wr* first, ibv_recv_wr**) {
  const Lock lock{hca().mutex};
  auto& queue = *static_cast<SharedQueue*>(srq);
  for (const ibv_recv_wr* request = first; request != nullptr; request = request->next) {
    if (queue.posted.full()) misuse("a receive queue overflows");
    if (static_cast<uint32_t>(request->num_sge) > queue.most_entries)
      misuse("more entries than the receive queue was made for");
    const ibv_sge buffer = request->num_sge == 1 ? *request->sg_list : ibv_sge{};
    if (request->num_sge == 1 && buffer.length == 0) misuse("mlx5 reads a length of 0 as 2 GiB");
    queue.posted.push({request->wr_id, buffer});
    hca().receive_buffer_bytes += buffer.length;
  }
  soft_hca_controls.receive_buffer_bytes = hca().receive_buffer_bytes;
  return 0;
}

Receive take_receive(SharedQueue& queue) {
  const Receive receive = queue.posted.pop();
  soft_hca_controls.receive_buffer_bytes = hca().receive_buffer_bytes -= receive.buffer.length;
  return receive;
}

int poll_completions(ibv_cq* cq, int most, ibv_wc* out) {
  std::unique_lock lock{hca().mutex, std::try_to_lock};
  if (!lock && hca().flushed) lock.lock();
  if (!lock) return 0;
  if (is_paced()) {
    hca().polled.store(true, std::memory_order_relaxed);
    if (Round round; round.paced()) serve_all(round);
  }
  auto& entries = static_cast<Completions*>(cq)->entries;
  int count = 0;
  while (count < most && !entries.empty()) {
    const Completion completion = entries.pop();
    out[count++] = completion.report;
    if (completion.sender != nullptr) completion.sender->requester.freed = completion.work + 1;
  }
  return count;
}

}  // namespace soft_hca
