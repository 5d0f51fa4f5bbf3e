#include "core/worker.hpp"

namespace gw {

constinit thread_local unsigned WorkerMutex::held_ = 0;

Worker::Worker(const Settings& given, const NodeMap& nodes, std::shared_ptr<WorkerMutex> mutex)
    : settings{given}, map{nodes}, mutex_{std::move(mutex)}, peers_(nodes.size()) {
  treat_managed_as_host(settings.managed_is_host);
  for (const AmId id : {kKeyAm, kForgetKeyAm, kKeyForgottenAm}) {
    am().listen(id, [this, id](AmMessage& message) {
      peer(message.peer).on_key_message(id, message.bytes);
      if (id != kForgetKeyAm) return;
      forgotten_keys_.push_back(message.peer);
      housekeeping_.expire();
    });
  }
  am().listen(kGoodbyeAm, [this](AmMessage& message) {
    on_departure(
        message.peer,
        Error{GPUWIRE_ERR_PEER, "rank ", message.peer,
              " closed its context without posting the other end. Look for an error there."},
        false);
  });
}

Worker::~Worker() {
  runtime->cache.deregister_all(this);
  gpus().for_each([this](Gpu& gpu) { gpu.restrict_resident_kernel(this, std::nullopt); });
}

void Worker::watch_transports() {
  for (Transport* transport : transports.all())
    transport->on_lost = [this](int rank, const Error& why) { on_departure(rank, why, true); };
  all_have_rings_ = map.one_node() && transports.node.ring_to(rank()) != nullptr;
}

Peer& Worker::add_peer(int rank) {
  peers_[rank] = std::make_unique<Peer>(rank, link_to(rank), transports);
  return *known_peers_.emplace_back(peers_[rank].get());
}

void Worker::on_departure(int rank, const Error& error, bool lost) {
  Peer& gone = peer(rank);
  if (!gone.departure) gone.departure = {Clock::now(), error, lost};
  gone.departure->lost |= lost;
  departed_.insert(rank);
}

Lease Worker::try_lease(PoolUse use, Gpu* gpu, size_t size) {
  uses_cuda |= gpu != nullptr;
  return runtime->pools.try_lease(use, gpu, size, settings);
}

void Worker::add(Transfer& transfer) {
  if (free_entries_.empty()) {
    if (table_.size() >> kTransferIndexBits != 0)
      throw Error{GPUWIRE_ERR_NO_MEMORY, "too many messages are unfinished. Wait for some."};
    free_entries_.push_back(static_cast<uint32_t>(table_.size()));
    table_.push_back({nullptr, table_.size()});
  }
  Entry& entry = table_[free_entries_.back()];
  free_entries_.pop_back();
  entry = {&transfer, entry.id + (TransferId{1} << kTransferIndexBits)};
  transfer.id_ = entry.id;
  ++(transfer.sending_ ? sends_ : receives_);
  mark_busy();
}

void Worker::remove(Transfer& transfer) {
  if (find(transfer.id_) == nullptr) return;
  table_[index_of(transfer.id_)].transfer = nullptr;
  free_entries_.push_back(static_cast<uint32_t>(index_of(transfer.id_)));
  --(transfer.sending_ ? sends_ : receives_);
  asleep_ -= std::exchange(transfer.asleep_, false) ? 1 : 0;
  transfer.ListNode<Transfer>::unlink();
}

void Worker::wake(Transfer& transfer) {
  if (find(transfer.id_) == nullptr) return;
  asleep_ -= std::exchange(transfer.asleep_, false) ? 1 : 0;
  active_.push_back(transfer);
}

std::vector<Transfer*> Worker::transfers() const {
  std::vector<Transfer*> all;
  for (const Entry& entry : table_) {
    if (entry.transfer != nullptr) all.push_back(entry.transfer);
  }
  return all;
}

bool Worker::step(Transfer& transfer, Clock::time_point now, List<Transfer>* from) {
  transfer.ListNode<Transfer>::unlink();
  transfer.refused_pool_.reset();
  Step next = Step::poll;
  try {
    if (!in_host_function() || !transfer.on_gpu()) next = transfer.advance(now);
  } catch (const Error& error) {
    transfer.fail(error);
  }

  if (next == Step::done) {
    remove(transfer);
    transfer.conclude();
  } else if (next == Step::poll) {
    active_.push_back(transfer);
  } else if (transfer.ListNode<Transfer>::linked()) {
    // It has been woken during its own step.
  } else if (next == Step::sleep && !transfer.refused_pool_) {
    asleep_ += std::exchange(transfer.asleep_, true) ? 0 : 1;
  } else {
    List<Transfer>& queue = queue_for(transfer, next);
    &queue == from ? queue.push_front(transfer) : queue.push_back(transfer);
    return &queue != from;
  }
  return true;
}

List<Transfer>& Worker::queue_for(Transfer& transfer, Step step) {
  if (step == Step::credit) return transfer.peer_->without_credit;
  if (step == Step::copy) return queues_[kPoolUses];
  if (step == Step::timer) return queues_.back();
  if (step == Step::sleep) return queues_[static_cast<size_t>(*transfer.refused_pool_)];
  if (std::find(blocked_peers_.begin(), blocked_peers_.end(), transfer.peer_) ==
      blocked_peers_.end())
    blocked_peers_.push_back(transfer.peer_);
  return transfer.peer_->blocked;
}

void Worker::advance_transfers(Clock::time_point now) {
  if (sends_ + receives_ == 0) return;
  List<Transfer> due;
  due.take_all(active_);
  // A copy that is held up on one GPU must not hide the end of those on another.
  List<Transfer>& copying = queues_[kPoolUses];
  while (polls_ % 256 == 0 && !copying.empty()) due.push_back(copying.front());
  while (!due.empty()) step(due.front(), now);
  const auto serve = [&](List<Transfer>& queue) {
    while (!queue.empty() && step(queue.front(), now, &queue)) {
    }
  };
  for (List<Transfer>& queue : queues_) serve(queue);
  // NOLINTNEXTLINE(modernize-loop-convert): it may grow.
  for (size_t i = 0; i < blocked_peers_.size(); ++i) serve(blocked_peers_[i]->blocked);
  std::erase_if(blocked_peers_, [](const Peer* peer) { return peer->blocked.empty(); });
}

void Worker::fail_unmatched_sends(const Peer* peer, const Error& error) {
  for (Transfer* transfer : transfers()) {
    if (transfer->unmatched() && (peer == nullptr || peer == transfer->peer()))
      transfer->fail(error);
  }
}

/// The MPI's progress loop is slow beside a ring or a completion queue, and over TCP it makes a
/// system call. So it runs for active messages only now and then, unless one is due to come by it.
bool Worker::awaits_mpi_ams() const {
  constexpr uint64_t kPeriod = 16;
  if (polls_ % kPeriod == 0) return true;
  if (all_have_rings_ || !active_.empty()) return false;
  return asleep_ > 0 ||
         std::any_of(clients_.begin(), clients_.end(), std::mem_fn(&Client::awaits_ams));
}

void Worker::receive_ams() {
  transports.node.receive_ams();
  if (transports.mpi() != nullptr) transports.mpi()->receive_ams();
}

void Worker::poll(Clock::time_point now, bool waiting) noexcept {
  if (broken_ || std::exchange(polling_, true)) return;
  const bool after_a_pause = now - std::exchange(last_poll_, now) > std::chrono::microseconds{50};
  ++polls_;
  in_burst = false;
  try {
    for (Client* client : clients_) client->progress(now);
    am().submit();  // A sender may be waiting for the answer to a new match.
    transports.node.receive_ams();
    for (Transport* transport : transports.all()) transport->progress(now);
    if (transports.mpi() != nullptr && (after_a_pause || awaits_mpi_ams()))
      transports.mpi()->receive_ams();
    advance_transfers(now);

    size_t expected = 0;
    bool busy = sends_ + receives_ > 0;
    for (const Client* client : clients_) {
      expected += client->expected_copies();
      busy = busy || client->busy();
    }
    if (!may_lose_peers() && transports.network_id() != TransportId::mpi)
      may_lose_peers_.store(transports.network().watches_peers(), std::memory_order_relaxed);
    if (housekeeping_.due(now)) housekeeping(now);
    submit(now, waiting ? expected : 0);
    busy_.store(busy, std::memory_order_relaxed);
  } catch (const Error& error) {
    broken_ = error;
  }
  polling_ = false;
}

void Worker::submit(Clock::time_point now, size_t expected) {
  if (transports.network_id() != TransportId::mpi) transports.network().submit();
  am().submit();
  if (uses_cuda && !in_host_function()) runtime->gpus.submit(now, expected);
}

void Worker::submit() noexcept {
  if (broken_ || polling_) return;
  try {
    submit(last_poll_, 0);
  } catch (const Error& error) {
    broken_ = error;
  }
}

void Worker::keep_resident_kernel() {
  if (uses_cuda && !in_host_function()) runtime->gpus.submit(Clock::now(), 1);
}

/// A kernel that stays would keep the ranks of a time-sliced GPU waiting. And where the GPU does
/// not order an HCA's writes, only a launch is sure to see those in our own buffers. Those of
/// gdrcopy are flushed, if the GPU can do that.
void Worker::choose_resident_use(Gpu& gpu) {
  const RdmaFacts& rdma = gpu.rdma();
  const bool sees_writes = rdma.orders_writes || (transports.network_id() == TransportId::mpi &&
                                                  (rdma.needs_flush || !rdma.supported));
  const bool suits =
      sees_writes && (gpu.under_mps() || transports.node.is_sole_user(gpu.identity()));
  gpu.restrict_resident_kernel(this, suits ? settings.resident_kernel : ResidentUse::never);
}

void Worker::housekeeping(Clock::time_point now) {
  if (uses_cuda) gpus().for_each([this](Gpu& gpu) { choose_resident_use(gpu); });
  if (uses_cuda) runtime->cache.sweep_if_due(now);
  if (handles_destroyed_ != MemHandle::destroyed()) revoke_dead_keys();
  if (try_release()) confirm_forgotten_keys();
  for (Peer* known : known_peers_) {
    if (check_peer) check_peer(*known, now);
  }
  for (const int rank : departed_) {
    Peer& gone = peer(rank);
    fail_unmatched_sends(&gone, gone.departure->error);
    if (!gone.departure->lost) continue;
    for (Transfer* transfer : transfers()) {
      if (transfer->peer() == &gone) transfer->fail(gone.departure->error);
    }
    for (const TransportId id : {TransportId::mpi, transports.network_id()}) {
      if (transports.is_open(id)) gone.endpoint(id).abort(gone.departure->error);
    }
  }
}

bool Worker::revoke_dead_keys() {
  handles_destroyed_ = MemHandle::destroyed();
  bool all = true;
  for (Peer* known : known_peers_) {
    known->revoke_dead_keys();
    all = all && known->keys_revoked();
  }
  return all;
}

/// True if nothing is left to release.
bool Worker::try_release() {
  bool all = true;
  gpus().for_releases([&](ReleaseQueue& queue) {
    if (!queue.empty() && may_release && !in_host_function()) queue.progress();
    all = all && queue.empty();
  });
  return all;
}

/// The peer may free its memory once it hears this, so the mappings must have been closed.
void Worker::confirm_forgotten_keys() {
  while (!forgotten_keys_.empty()) {
    const int rank = forgotten_keys_.back();
    forgotten_keys_.pop_back();
    am().post(rank, kKeyForgottenAm, 0);
  }
}

void Worker::drop_keys() {
  for (Peer* known : known_peers_) known->drop_keys();
  forgotten_keys_.clear();
  gpus().for_releases(&ReleaseQueue::drain);
}

void Worker::describe(std::vector<std::string>& lines) const {
  for (const Transfer* transfer : transfers()) lines.push_back(transfer->description());
  for (const Client* client : clients_) client->describe(lines);
}

}  // namespace gw
