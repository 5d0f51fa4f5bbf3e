// The wire: a thread in each process, and Unix datagrams between them. A queue pair has one packet
// under way at a time. A packet that a real HCA would drop is never sent again.
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <thread>
#include <vector>

#include "doubles/hca/hca.hpp"

namespace soft_hca {
namespace {

constexpr size_t kPayload = size_t{128} << 10;

struct Header {
  enum Kind { write, done, not_ready, denied } kind;
  int from_lid;
  int to_lid;
  uint32_t from_queue;
  uint32_t to_queue;
  uint32_t sequence;
  uint32_t rkey = 0;
  uint64_t address = 0;  ///< Of the whole write.
  size_t length = 0;
  size_t offset = 0;  ///< Of this packet in it.
  size_t size = 0;
  std::optional<uint32_t> immediate{};
};

struct Packet {
  Header header;
  std::array<std::byte, kPayload> payload;
};

class Fabric {
 public:
  Fabric() {
    while (!at_address(
        slot_, [&](sockaddr* name, socklen_t size) { return bind(socket_, name, size) == 0; })) {
      if (++slot_ > 4000) misuse("cannot join the fabric");
    }
    const int room = 4 << 20;
    setsockopt(socket_, SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
    std::thread{[this] { run(); }}.detach();
  }

  int lid_of(int device) const { return slot_ * kMostDevices + device; }
  void ring() const {
    if (soft_hca_controls.paced_bytes_per_ns == 0) eventfd_write(doorbell_, 1);
  }

 private:
  template <class Use>
  static bool at_address(int slot, const Use& use) {
    sockaddr_un name{AF_UNIX, {}};
    const int length = std::snprintf(name.sun_path + 1, sizeof name.sun_path - 1,
                                     "gpuwire-soft-hca-%u-%d", getuid(), slot);
    return use(reinterpret_cast<sockaddr*>(&name),
               static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length));
  }

  /// False if it must be tried again. A packet to nowhere counts as sent.
  bool transmit(const void* packet, size_t size, int lid) const {
    if (lid == 0 || soft_hca_controls.link_down) return true;
    return at_address(lid / kMostDevices, [&](sockaddr* name, socklen_t length) {
      return sendto(socket_, packet, size, MSG_DONTWAIT, name, length) >= 0 || errno != EAGAIN;
    });
  }

  [[noreturn]] void run() {
    for (bool busy = false;;) {
      std::array<pollfd, 2> events{{{socket_, POLLIN, 0}, {doorbell_, POLLIN, 0}}};
      const timespec nap{0, busy ? 50'000 : 100'000'000};
      eventfd_t rings = 0;
      if (soft_hca_controls.paced_bytes_per_ns == 0 && ppoll(events.data(), 2, &nap, nullptr) > 0) {
        eventfd_read(doorbell_, &rings);
      }
      for (ssize_t size = 0; (size = recv(socket_, &packet_, sizeof packet_, MSG_DONTWAIT)) > 0;) {
        const Lock lock{hca().mutex};
        if (!soft_hca_controls.link_down) on_packet(size - sizeof(Header));
      }
      std::erase_if(answers_, [&](const Header& h) { return transmit(&h, sizeof h, h.to_lid); });
      const Lock lock{hca().mutex};
      busy = !answers_.empty();
      std::for_each(hca().queues.rbegin(), hca().queues.rend(),
                    [&](const auto& entry) { busy |= serve(*entry.second); });
    }
  }

  int own_lid(const QueuePair& queue) const { return lid_of(context_of(queue.context).index); }

  /// True while the queue pair has work.
  bool serve(QueuePair& queue) {
    if (queue.work.empty()) return false;
    if (queue.gives_up && Clock::now() > *queue.gives_up) fail(queue, IBV_WC_RETRY_EXC_ERR);
    if (queue.work.empty() || queue.gives_up || Clock::now() < queue.work.front().due) return true;

    const Work& work = queue.work.front();
    const bool paced = soft_hca_controls.paced_bytes_per_ns != 0;
    const size_t size = paced ? work.unsent : std::min(work.unsent, kPayload);
    Header& header = packet_.header = {Header::write,
                                       own_lid(queue),
                                       queue.remote_lid,
                                       queue.qp_num,
                                       queue.settings.dest_qp_num,
                                       queue.settings.sq_psn,
                                       work.request.wr.rdma.rkey,
                                       work.request.wr.rdma.remote_addr,
                                       work.source.length,
                                       work.unsent - size,
                                       size};
    if (header.offset == 0 && work.request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
      header.immediate = work.request.imm_data;
    if (size > 0) {
      const Region* region =
          region_for(work.source.lkey, queue.pd, work.source.addr, work.source.length);
      if (region == nullptr || soft_hca_controls.writes_until_failure-- == 0 ||
          (!paced &&
           !read_memory(*region, work.source.addr + header.offset, packet_.payload.data(), size))) {
        fail(queue, IBV_WC_LOC_PROT_ERR);
        return false;
      }
    }
    if (transmit(&packet_, sizeof header + (paced ? 0 : size), header.to_lid)) {
      const std::chrono::nanoseconds per_try{int64_t{4096} << queue.settings.timeout};
      queue.gives_up = Clock::now() + per_try * (queue.settings.retry_cnt + 1);
    }
    return true;
  }

  void on_packet(size_t carried) {
    const Header& header = packet_.header;
    const auto found = hca().queues.find(header.to_queue);
    if (found == hca().queues.end()) return;
    QueuePair& queue = *found->second;
    if (queue.state == IBV_QPS_INIT)
      misuse("a packet came before its queue pair was ready to receive");
    if (queue.state == IBV_QPS_ERR || header.to_lid != own_lid(queue) ||
        header.from_lid != queue.remote_lid || header.from_queue != queue.settings.dest_qp_num) {
      return;
    }
    if (header.kind != Header::write) return on_answer(queue, header);
    if (header.sequence != queue.settings.rq_psn) return;
    answers_.push_back({place(queue, header, carried), header.to_lid, header.from_lid,
                        header.to_queue, header.from_queue, 0, 0, 0, 0, 0, header.size});
  }

  Header::Kind place(QueuePair& queue, const Header& header, size_t carried) {
    auto& receives = static_cast<SharedQueue*>(queue.srq)->posted;
    if (header.immediate && receives.empty()) return Header::not_ready;
    if ((queue.settings.qp_access_flags & IBV_ACCESS_REMOTE_WRITE) == 0) return Header::denied;
    if (header.length > 0) {
      const Region* region = region_for(header.rkey - 1, queue.pd, header.address, header.length);
      if (region == nullptr || (region->access & IBV_ACCESS_REMOTE_WRITE) == 0 ||
          (carried > 0 && !write_memory(*region, header.address + header.offset,
                                        packet_.payload.data(), carried))) {
        return Header::denied;
      }
    }
    if (header.immediate) {
      ibv_wc completion{};
      completion.wr_id = receives.front();
      completion.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
      completion.imm_data = *header.immediate;
      completion.qp_num = queue.qp_num;
      receives.pop_front();
      complete(queue.recv_cq, completion);
    }
    return Header::done;
  }

  static void on_answer(QueuePair& queue, const Header& answer) {
    queue.gives_up.reset();
    if (answer.kind == Header::denied) return fail(queue, IBV_WC_REM_ACCESS_ERR);
    Work& work = queue.work.front();
    if (answer.kind == Header::not_ready) {
      work.due = Clock::now() + std::chrono::milliseconds{1};
      return;
    }
    soft_hca_controls.bytes_sent[context_of(queue.context).index] += answer.size;
    if ((work.unsent -= answer.size) > 0) return;
    ibv_wc completion{};
    completion.wr_id = work.request.wr_id;
    completion.opcode = IBV_WC_RDMA_WRITE;
    completion.qp_num = queue.qp_num;
    queue.work.pop_front();
    complete(queue.send_cq, completion);
  }

  int socket_ = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  int doorbell_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  int slot_ = 1;
  Packet packet_{};
  std::vector<Header> answers_;
};

Fabric& fabric() {
  static Fabric& once = *new Fabric;
  return once;
}

}  // namespace

int lid_of(int device) { return fabric().lid_of(device); }
void ring_doorbell() { fabric().ring(); }

}  // namespace soft_hca
