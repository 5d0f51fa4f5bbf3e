// Completion queues, shared receive queues and queue pairs.
#include <algorithm>
#include <cerrno>
#include <random>
#include <utility>

#include "doubles/hca/hca.hpp"

namespace soft_hca {
namespace {

/// Where an address vector leads; 0 if nowhere.
int resolve(const ibv_ah_attr& address, bool roce) {
  if (!roce) return address.dlid;
  const uint8_t* gid = address.grh.dgid.raw;
  const bool routable =
      address.grh.sgid_index == kRoutableGid && gid[12] == 10 && address.grh.hop_limit > 1;
  return routable ? gid[14] << 8 | gid[15] : 0;
}

Clock::time_point due_time(size_t size) {
  static std::minstd_rand random{1};
  const double pace = soft_hca_controls.paced_bytes_per_ns;
  if (pace == 0) return Clock::now() + std::chrono::microseconds{random() % 200};
  const std::chrono::nanoseconds on_wire{static_cast<int64_t>(static_cast<double>(size) / pace)};
  hca().link_free = std::max(hca().link_free, Clock::now()) + on_wire;
  return hca().link_free + std::chrono::microseconds{1};
}

}  // namespace

void complete(ibv_cq* queue, const ibv_wc& completion) {
  auto& entries = static_cast<Completions*>(queue)->entries;
  if (entries.size() == static_cast<size_t>(queue->cqe)) misuse("a completion queue overflows");
  entries.push_back(completion);
}

void fail(QueuePair& queue, ibv_wc_status status) {
  queue.state = IBV_QPS_ERR;
  for (const Work& work : queue.work) {
    ibv_wc completion{};
    completion.wr_id = work.request.wr_id;
    completion.status = std::exchange(status, IBV_WC_WR_FLUSH_ERR);
    completion.opcode = IBV_WC_RECV;  // Not valid after a failure, so as misleading as it can be.
    completion.qp_num = queue.qp_num;
    complete(queue.send_cq, completion);
  }
  queue.work.clear();
  queue.gives_up.reset();
}

int post_send(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr**) {
  const Lock lock{hca().mutex};
  auto& queue = *static_cast<QueuePair*>(qp);
  if (qp->state != IBV_QPS_RTS && qp->state != IBV_QPS_ERR) misuse("sending before RTS");
  size_t count = 0;
  for (const ibv_send_wr* request = first; request != nullptr; request = request->next, ++count) {
    if (++queue.slots_used > queue.limits.max_send_wr) misuse("a send queue overflows");
    if (request->num_sge > 1 || request->send_flags != IBV_SEND_SIGNALED ||
        (request->opcode != IBV_WR_RDMA_WRITE && request->opcode != IBV_WR_RDMA_WRITE_WITH_IMM)) {
      misuse("only signalled writes of one range, without inline data, are offered");
    }
    const ibv_sge source = request->num_sge == 1 ? *request->sg_list : ibv_sge{};
    if (request->num_sge == 1 && source.length == 0) misuse("mlx5 reads a length of 0 as 2 GiB");
    if (source.length > soft_hca_controls.largest_message)
      misuse("a message is longer than the port allows");
    queue.work.push_back({*request, source, source.length, due_time(source.length)});
  }
  soft_hca_controls.longest_batch = std::max(soft_hca_controls.longest_batch.load(), count);
  if (qp->state == IBV_QPS_ERR) fail(queue, IBV_WC_WR_FLUSH_ERR);
  ring_doorbell();
  return 0;
}

int post_receive(ibv_srq* srq, ibv_recv_wr* first, ibv_recv_wr**) {
  const Lock lock{hca().mutex};
  auto& queue = *static_cast<SharedQueue*>(srq);
  for (const ibv_recv_wr* request = first; request != nullptr; request = request->next) {
    if (queue.posted.size() == queue.depth) misuse("a receive queue overflows");
    if (request->num_sge != 0) misuse("a receive with a buffer invites scatter-to-CQE");
    queue.posted.push_back(request->wr_id);
  }
  return 0;
}

int poll(ibv_cq* cq, int most, ibv_wc* out) {
  const std::unique_lock lock{hca().mutex, std::try_to_lock};
  if (!lock) return 0;
  auto& entries = static_cast<Completions*>(cq)->entries;
  int count = 0;
  for (; count < most && !entries.empty(); entries.pop_front()) {
    const ibv_wc& completion = out[count++] = entries.front();
    const auto queue = hca().queues.find(completion.qp_num);
    if (queue != hca().queues.end() && completion.opcode != IBV_WC_RECV_RDMA_WITH_IMM)
      --queue->second->slots_used;
  }
  return count;
}

}  // namespace soft_hca

using namespace soft_hca;

ibv_cq* ibv_create_cq(ibv_context* context, int size, void*, ibv_comp_channel*, int) {
  if (soft_hca_controls.lockable < size_t{1} << 20) {
    errno = ENOMEM;
    return nullptr;
  }
  auto* queue = new Completions{};
  queue->context = context;
  queue->cqe = size;
  ++context_of(context).children;
  return queue;
}

int ibv_destroy_cq(ibv_cq* cq) {
  if (static_cast<Completions*>(cq)->users != 0)
    misuse("destroying a completion queue that is in use");
  --context_of(cq->context).children;
  delete static_cast<Completions*>(cq);
  return 0;
}

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* attributes) {
  auto* queue = new SharedQueue{};
  queue->context = pd->context;
  queue->pd = pd;
  queue->depth = attributes->attr.max_wr;
  ++static_cast<Domain*>(pd)->children;
  return queue;
}

int ibv_destroy_srq(ibv_srq* srq) {
  if (static_cast<SharedQueue*>(srq)->users != 0)
    misuse("destroying a receive queue that is in use");
  --static_cast<Domain*>(srq->pd)->children;
  delete static_cast<SharedQueue*>(srq);
  return 0;
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* shape) {
  const Lock lock{hca().mutex};
  if (shape->qp_type != IBV_QPT_RC || shape->srq == nullptr || shape->send_cq != shape->recv_cq) {
    misuse("only RC with a shared receive queue and one completion queue is offered");
  }
  if (soft_hca_controls.refuse_queue_pairs) {
    errno = ENOMEM;
    return nullptr;
  }
  auto* queue = new QueuePair{};
  queue->context = pd->context;
  queue->pd = pd;
  queue->send_cq = queue->recv_cq = shape->send_cq;
  queue->srq = shape->srq;
  queue->qp_num = hca().last_number += 2;
  queue->limits = shape->cap;
  ++static_cast<Completions*>(queue->send_cq)->users;
  ++static_cast<SharedQueue*>(queue->srq)->users;
  return hca().queues[queue->qp_num] = queue;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* change, int mask) {
  const Lock lock{hca().mutex};
  auto& queue = *static_cast<QueuePair*>(qp);
  const bool roce = context_of(qp->context).roce;
  const auto step = [&](ibv_qp_state from, ibv_qp_state to, int required) {
    return qp->state == from && change->qp_state == to && mask == (IBV_QP_STATE | required);
  };
  if (step(IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)) {
    if (change->port_num != 1 || change->pkey_index != (roce ? 0 : 1))
      misuse("a wrong port, or a limited partition key");
    queue.settings.qp_access_flags = change->qp_access_flags;
  } else if (step(IBV_QPS_INIT, IBV_QPS_RTR,
                  IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)) {
    if (roce && (change->ah_attr.is_global == 0 || change->path_mtu > IBV_MTU_1024))
      misuse("RoCE needs a global address and its own MTU");
    queue.remote_lid = resolve(change->ah_attr, roce);
    queue.settings.dest_qp_num = change->dest_qp_num;
    queue.settings.rq_psn = change->rq_psn;
  } else if (step(IBV_QPS_RTR, IBV_QPS_RTS,
                  IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                      IBV_QP_MAX_QP_RD_ATOMIC)) {
    if (change->timeout == 0) misuse("a timeout of 0 waits for ever");
    queue.settings.sq_psn = change->sq_psn;
    queue.settings.timeout = change->timeout;
    queue.settings.retry_cnt = change->retry_cnt;
  } else {
    misuse("a change of state that is not allowed, or has the wrong attributes");
  }
  qp->state = change->qp_state;
  return 0;
}

int ibv_destroy_qp(ibv_qp* qp) {
  const Lock lock{hca().mutex};
  hca().queues.erase(qp->qp_num);
  --static_cast<Completions*>(qp->send_cq)->users;
  --static_cast<SharedQueue*>(qp->srq)->users;
  delete static_cast<QueuePair*>(qp);
  return 0;
}
