// A ChannelSet in use: watching for failures, releasing streams after one, and closing.
#include "stream/channel_set.hpp"

#include "base/shared_file.hpp"

namespace gw {
namespace {

uint32_t load(uint32_t& word) { return std::atomic_ref{word}.load(); }

bool is_marked(kernel::abi::Status* status) {
  return status != nullptr &&
         (load(status->failed) | load(status->mismatch) | load(status->out_of_range)) != 0;
}

[[noreturn]] void throw_peer_failure(int rank) {
  throw Error{GPUWIRE_ERR_PEER, "rank ", rank, " has failed. Look for the error there."};
}

}  // namespace

ChannelSet::Peer& ChannelSet::peer(int rank) {
  const auto found = peers_.find(rank);
  if (found != peers_.end()) return found->second;
  throw Error{GPUWIRE_ERR_ARGUMENT, "rank ", rank, " is not a peer here. Name it at creation."};
}

void ChannelSet::check() {
  if (!is_marked(&status()) && std::none_of(peers_.begin(), peers_.end(), [](const auto& p) {
        return is_marked(p.second.status);
      }))
    return;
  const auto held = proxy_.lock();
  if (error_) throw Error{*error_};
  look_for_failure(Clock::now());
  // Its proxy thread has not seen it yet. If we failed first, it would take that for the cause.
  for (const auto& [rank, peer] : peers_) {
    if (is_marked(peer.status)) throw_peer_failure(rank);
  }
}

void ChannelSet::wait_for(const UserStream& stream, const kernel::Condition& condition,
                          uint32_t* waiting, bool fills) const {
  StreamWork& work = gpu_.stream_work();
  const bool reports = session_.worker.settings.stall_report > 0;
  if (reports)
    work.store(stream, waiting,
               fills ? kernel::abi::kWaitingForRoom : kernel::abi::kWaitingForData);
  work.wait_for(stream, condition);
  if (reports) work.store(stream, waiting, kernel::abi::kNotWaiting);
}

void ChannelSet::look_for_failure(Clock::time_point now) {
  if (const uint32_t target = load(status().out_of_range); target != 0) {
    throw Error{GPUWIRE_ERR_ARGUMENT,
                "a kernel's put to rank ",
                target - 1,
                " lies outside a buffer, and wrote nothing. The buffer has ",
                params_.buffer.range.size,
                " bytes here and ",
                peer(static_cast<int>(target - 1)).buffer_size,
                " there."};
  }
  // A wait that a failure has ended shows a wrong slot header too. The peer has marked its failure
  // before, so the mismatch is read first and reported last.
  const uint32_t culprit = load(status().mismatch);
  const bool check_liveness = liveness_check_.due(now);
  for (auto& [rank, peer] : peers_) {
    if (peer.status == nullptr || peer.status == &status()) continue;
    if (load(peer.status->failed) != 0) throw_peer_failure(rank);
    if (check_liveness && SharedFile::owner_is_gone(peer.file)) {
      throw Error{GPUWIRE_ERR_PEER, "the process of rank ", rank, " has ended."};
    }
  }
  if (culprit != 0) {
    throw Error{GPUWIRE_ERR_TRUNCATED, "a message from rank ", culprit - 1,
                " differs in size from its receive. Both ends must give the same sizes, in the "
                "same order."};
  }
}

/// Each new wait writes its word afresh, so one that still has our mark is the same wait.
void ChannelSet::report_stalls(Clock::time_point now) {
  constexpr uint32_t kSeen = 0x100;
  for (auto& [rank, peer] : peers_) {
    const uint32_t waiting = std::atomic_ref{peer.host_words->waiting}.fetch_or(kSeen);
    if (waiting <= kSeen) {
      peer.waits_since = now;
      peer.stall_reports = 0;
    }
    const std::chrono::seconds due{session_.worker.settings.stall_report << peer.stall_reports};
    if (now - peer.waits_since < due) continue;
    ++peer.stall_reports;
    print_line(cat("the GPU has waited ", due.count(), " s for rank ", rank, " to ",
                   waiting - kSeen == kernel::abi::kWaitingForRoom ? "receive"
                   : has_buffer()                                  ? "signal"
                                                                   : "send",
                   " on a ", params_.name, " (", peer.route.text(), ")."));
  }
}

bool ChannelSet::progress(Clock::time_point now) noexcept {
  bool has_work = false;
  const auto error = error_of([&] {
    if (error_) return;
    look_for_failure(now);
    if (network_ != nullptr) proxy_.check_health();
    for (auto& [rank, peer] : peers_) {
      if (peer.connection) has_work = peer.connection->advance() || has_work;
      if (peer.inbox) has_work = peer.inbox->advance() || has_work;
    }
    if (session_.worker.settings.stall_report > 0 && stall_check_.due(now)) report_stalls(now);
  });
  if (error) {
    error_ = error;
    // Before the slots' words, so that a peer can tell why.
    std::atomic_ref{status().failed}.store(1);
    log(LogLevel::warn, "stream-ordered transfers have failed: ", error->what());
    for (auto& entry : peers_) {
      if (entry.second.connection) error_of([&] { entry.second.connection->report_failure(); });
    }
  }
  if (!error_) return has_work;
  has_work = false;
  for (const auto& [rank, peer] : peers_) {
    for (const SlotRing* ring : {&peer.in, &peer.out}) has_work = ring->force_ready() || has_work;
  }
  return has_work;
}

/// After a failure a peer may never come, so then time is limited.
void ChannelSet::await(const std::function<bool()>& done) {
  const auto deadline =
      Clock::now() + std::chrono::seconds{session_.worker.settings.link_timeout + 2};
  exchange_.await([&] { return done() || (error_ && Clock::now() > deadline); });
}

void ChannelSet::barrier() {
  MPI_Request everyone = MPI_REQUEST_NULL;
  GW_MPI(Ibarrier, comm_.get(), &everyone);
  await([&] { return test_request(everyone); });
}

void ChannelSet::close() {
  const auto fault = error_of([&] { gpu_.stream_work().synchronize(); });
  barrier();
  // Every rank has had all that it asked for. What is still in the slots is dropped.
  await([&] {
    bool all = true;
    for (auto& entry : peers_) {
      std::optional<ProxyConnection>& connection = entry.second.connection;
      if (!connection) continue;
      const WorkerLock lock{network_->worker};
      const auto error = error_of([&] { all = connection->try_close() && all; });
      if (error) connection.reset();
      if (!error_) error_ = error;
    }
    return all;
  });
  barrier();
  {
    const auto held = proxy_.lock();
    proxy_.remove(*this);
    for (auto& [rank, peer] : peers_) peer.connection.reset();
  }
  for (auto* memory : {&registered_words_, &registered_host_slots_, &registered_gpu_data_})
    memory->reset();
  peers_.clear();
  gpu_.releases().drain();
  barrier();  // Nobody has our slots mapped any more.
  if (fault) throw Error{*fault};
}

}  // namespace gw
