#include "transport/verbs/connection.hpp"

#include <arpa/inet.h>

#include <algorithm>

namespace gw {

void Connection::add(const Write& write) {
  writes_.push_back(write);
  if (write.piece != nullptr) ++write.piece->pending;
}

bool Connection::post(uint64_t tag) {
  const size_t count =
      std::min({writes_.size() - posted_, QueuePair::kDepth - posted_, rail_.free_sends});
  if (!open_ || count == 0) return writes_.size() == posted_;
  std::array<ibv_send_wr, QueuePair::kDepth> batch;
  for (size_t i = 0; i < count; ++i) {
    Write& write = writes_[posted_ + i];
    ibv_send_wr& request = batch[i] = {};
    request.wr_id = tag;
    request.next = i + 1 < count ? &batch[i + 1] : nullptr;
    request.sg_list = &write.source;
    request.num_sge = write.source.length > 0 ? 1 : 0;
    request.opcode = write.immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
    request.send_flags = IBV_SEND_SIGNALED;
    request.imm_data = htonl(write.immediate.value_or(0));
    request.wr.rdma = {write.target, write.rkey};
  }
  ibv_send_wr* bad = nullptr;
  check_verbs(ibv_post_send(queue_->get(), batch.data(), &bad), "ibv_post_send");
  posted_ += count;
  rail_.free_sends -= count;
  return writes_.size() == posted_;
}

void Connection::complete() {
  if (Piece* piece = writes_.front().piece) --piece->pending;
  writes_.pop_front();
  --posted_;
  ++rail_.free_sends;
  quiet_ = false;
}

bool Connection::probe_if_quiet() {
  const bool due = std::exchange(quiet_, true) && open_ && writes_.empty();
  if (due) add({});
  return due;
}

void Connection::abort(const Error& error) {
  queue_.reset();
  for (const Write& write : writes_) {
    if (write.piece == nullptr) continue;
    write.piece->error = error;
    --write.piece->pending;
  }
  writes_.clear();
}

}  // namespace gw
