// A ChannelSet in use: watching for failures, releasing streams after one, and closing.
#include "stream/channel_set.hpp"

#include "base/shared_file.hpp"

namespace gw {
namespace {

uint32_t load(uint32_t& word) { return std::atomic_ref{word}.load(); }

}  // namespace

ChannelSet::Peer& ChannelSet::peer(int rank) {
  const auto found = peers_.find(rank);
  if (found != peers_.end()) return found->second;
  throw Error{GPUWIRE_ERR_ARGUMENT, "rank ", rank, " is not a peer here. Name it at creation."};
}

void ChannelSet::check() {
  const auto marked = [](Header* h) {
    return h != nullptr && (load(h->failed) != 0 || load(h->mismatch) != 0);
  };
  if (!marked(&header()) && std::none_of(peers_.begin(), peers_.end(),
                                         [&](const auto& p) { return marked(p.second.header); }))
    return;
  const auto held = proxy_.lock();
  if (error_) throw Error{*error_};
  look_for_failure(Clock::now());
}

void ChannelSet::look_for_failure(Clock::time_point now) {
  // A semaphore that a failed peer has forced shows a wrong slot header too. That peer has marked
  // its failure before, so the mismatch is read first and reported last.
  const uint32_t culprit = load(header().mismatch);
  const bool check_liveness = liveness_check_.due(now);
  for (auto& [rank, peer] : peers_) {
    if (peer.header == nullptr || peer.header == &header()) continue;
    if (load(peer.header->failed) != 0) {
      throw Error{GPUWIRE_ERR_PEER, "rank ", rank, " has failed. Look for the error there."};
    }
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

bool ChannelSet::progress(Clock::time_point now) noexcept {
  bool has_work = false;
  const auto error = error_of([&] {
    if (!error_) look_for_failure(now);
    for (auto& [rank, peer] : peers_) {
      if (!peer.connection) continue;
      network_->worker.check_health();
      if (error_) peer.connection->report_failure();
      has_work = peer.connection->advance() || has_work;
    }
  });
  if (error && !error_) {
    error_ = error;
    // Before the semaphores, so that a peer can tell why.
    std::atomic_ref{header().failed}.store(1);
    log(LogLevel::warn, "stream-ordered transfers have failed: ", error->what());
  }
  if (!error_) return has_work;
  has_work = false;
  for (const auto& [rank, peer] : peers_) {
    for (const SlotRing* channel : {&peer.in, &peer.out})
      has_work = channel->force_ready() || has_work;
  }
  return has_work;
}

/// After a failure a peer may never come, so then time is limited.
void ChannelSet::await(const std::function<bool()>& done) {
  const auto deadline =
      Clock::now() + std::chrono::seconds{session_.worker.settings.link_timeout + 2};
  poll_until(session_.worker, [&] {
    const auto held = proxy_.lock();
    return done() || (error_ && Clock::now() > deadline);
  });
}

void ChannelSet::barrier() {
  MPI_Request everyone = MPI_REQUEST_NULL;
  GW_MPI(Ibarrier, comm_.get(), &everyone);
  await([&] { return test_request(everyone); });
}

bool ChannelSet::all_connections(const std::function<bool(ProxyConnection&)>& check) {
  bool all = true;
  for (auto& [rank, peer] : peers_) all = (!peer.connection || check(*peer.connection)) && all;
  return all;
}

void ChannelSet::close() {
  const auto fault = error_of([&] { gpu_.stream_work().synchronize(); });
  barrier();
  // Every rank has had all that it asked for. What is still on its way is dropped.
  await([&] {
    if (messages_) messages_->cancel_receives();
    return all_connections([](ProxyConnection& connection) {
      connection.stop();
      return connection.received_all();
    });
  });
  barrier();
  await([&] {
    return all_connections(&ProxyConnection::abandon_sends) &&
           (!messages_ || messages_->try_drain());
  });
  {
    const auto held = proxy_.lock();
    proxy_.remove(*this);

    for (auto& [rank, peer] : peers_) peer.connection.reset();
    messages_.reset();
  }
  registered_.clear();
  peers_.clear();
  gpu_.releases().drain();
  barrier();  // Nobody has our slots mapped any more.
  if (fault) throw Error{*fault};
}

}  // namespace gw
