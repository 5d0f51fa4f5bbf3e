#include "rma/windows.hpp"

namespace gw {

Window::Window(Windows& all, uint64_t id, std::vector<int> peers)
    : all_{all}, id_{id}, peers_{std::move(peers)} {
  all.windows_.emplace(id, this);
}

Window::~Window() {
  all_.attached_ -= attached_.size();
  all_.windows_.erase(id_);
}

void Window::attach(const Buffer& buffer, const Region::Note& note) {
  Session& session = all_.session_;
  const auto [place, added] = attached_.emplace(buffer.range.begin(), Attached{buffer});
  if (!added) throw Error{GPUWIRE_ERR_ARGUMENT, "that memory is attached already."};
  ++all_.attached_;
  session.worker.mark_busy();
  Attached& attached = place->second;
  for (const int rank : peers_) {
    Peer& peer = session.worker.peer(rank);
    Region region{id_, buffer.range.begin(), buffer.range.size, 0, 0, note};
    PreparedSide own = session.selector().prepare_send(buffer, peer);
    region.has_key = own.side.readable ? 1 : 0;
    if (own.side.readable && own.ref.get() != nullptr) {
      region.key = peer.export_key(own.transport, *own.ref.get());
      attached.has_network_key = attached.has_network_key || own.transport != TransportId::ipc;
      if (std::none_of(attached.registrations.begin(), attached.registrations.end(),
                       [&](const MemRef& kept) { return kept.get() == own.ref.get(); }))
        attached.registrations.push_back(std::move(own.ref));
    }
    session.worker.am().post(rank, kRegionAm, region);
    unaware_.insert(rank);
  }
}

void Window::require_alive(int peer) const {
  Worker& worker = all_.session_.worker;
  const std::optional<Departure>& departure = worker.peer(peer).departure;
  if (departure && departure->is_final(worker.last_poll())) throw Error{departure->error};
}

bool Window::is_announced() const {
  if (!unaware_.empty()) require_alive(*unaware_.begin());
  return unaware_.empty();
}

bool Window::detach(const void* base) {
  if (attached_.erase(address_of(base)) == 0) return false;
  --all_.attached_;
  ActiveMessages& am = all_.session_.worker.am();
  for (const int rank : peers_)
    am.post(rank, kRegionAm, Region{id_, address_of(base), 0, 0, 0, {}});
  am.submit();
  return true;
}

void Window::synchronize_memory() const {
  for (const auto& [address, attached] : attached_) {
    attached.buffer.await_blocking_copies();
    if (!attached.has_network_key) continue;
    attached.buffer.gpu->flush_remote_writes();
    attached.buffer.gpu->flush_remote_writes_for_peers();
  }
}

void Window::on_region(int peer, const Region& region) {
  if (region.size > 0) {
    regions_[peer].insert_or_assign(region.address, region);
    first_fence_ = std::min(first_fence_, region.note.fences);
  } else if (regions_[peer].erase(region.address); regions_[peer].empty()) {
    regions_.erase(peer);
  }
}

const Region* Window::region_at(int peer, uint64_t address, uint64_t size) const {
  const auto regions = regions_.find(peer);
  if (regions == regions_.end()) return nullptr;
  const auto after = regions->second.lower_bound(address + size);
  if (after == regions->second.begin()) return nullptr;
  const Region& region = std::prev(after)->second;
  return region.address + region.size > address ? &region : nullptr;
}

void Window::post(int peer) { all_.session_.worker.am().post(peer, kPostAm, id_); }

uint64_t Window::posts_of(int peer) {
  require_alive(peer);
  return posts_[peer];
}

std::shared_ptr<Access> Window::start(Access::Params params) {
  const uint64_t id = ++all_.last_access_;
  auto access = std::make_shared<Access>(all_.session_, id, std::move(params));
  all_.accesses_.emplace_hint(all_.accesses_.end(), id, access);
  ++unfinished_;
  ++unfinished_for_[access->params().peer];
  all_.session_.worker.mark_busy();
  return access;
}

Buffer Window::target_of(const AccessHeader& header, std::shared_ptr<const Layout> layout) const {
  const auto [low, high] = layout ? layout->bounds(divide_up(header.size, layout->size()))
                                  : std::pair<int64_t, int64_t>{0, header.size};
  const Range whole{pointer_to(header.address + low), static_cast<size_t>(high - low)};
  const auto after = attached_.upper_bound(whole.begin());
  if (after == attached_.begin() || !std::prev(after)->second.buffer.range.covers(whole))
    throw Error{GPUWIRE_ERR_ARGUMENT, "the access lies outside the memory that is attached."};
  const Attached& attached = std::prev(after)->second;
  attached.buffer.await_blocking_copies();
  if (attached.has_network_key) attached.buffer.gpu->flush_remote_writes();
  Buffer target = attached.buffer;
  target.range = {pointer_to(header.address), header.size};
  target.layout = std::move(layout);
  return target;
}

Windows::Windows(Session& session) : session_{session} {
  listen_as_origin();
  listen_as_target();
  session.worker.attach(*this);
}

Window* Windows::find(uint64_t id) const {
  const auto found = windows_.find(id);
  return found != windows_.end() ? found->second : nullptr;
}

void Windows::listen_as_origin() {
  ActiveMessages& am = session_.worker.am();
  am.listen(kRegionAm, [this](AmMessage& message) {
    const auto region = take<Region>(message.bytes);
    if (Window* window = find(region.window)) window->on_region(message.peer, region);
    if (region.size > 0) session_.worker.am().post(message.peer, kRegionSeenAm, region.window);
  });
  am.listen(kPostAm, [this](AmMessage& message) {
    if (Window* window = find(take<uint64_t>(message.bytes))) ++window->posts_[message.peer];
  });
  am.listen(kResultAm, [this](AmMessage& message) {
    if (const auto access = accesses_.find(take<uint64_t>(message.bytes));
        access != accesses_.end())
      access->second->on_result(take<Envelope>(message.bytes));
  });
  am.listen(kAccessDoneAm, [this](AmMessage& message) {
    const auto access = accesses_.find(take<uint64_t>(message.bytes));
    if (access == accesses_.end()) return;
    std::optional<Error> error;
    if (!message.bytes.empty())
      error.emplace(GPUWIRE_ERR_PEER, "a one-sided call has failed at its target, rank ",
                    message.peer, ": ", text_in(message.bytes));
    access->second->on_target_done(error);
  });
}

void Windows::listen_as_target() {
  ActiveMessages& am = session_.worker.am();
  am.listen(kRegionSeenAm, [this](AmMessage& message) {
    Window* window = find(take<uint64_t>(message.bytes));
    if (window != nullptr && window->unaware_.contains(message.peer))
      window->unaware_.erase(window->unaware_.find(message.peer));
  });
  am.listen(kLayoutAm, [this](AmMessage& message) {
    take<int>(message.bytes);
    std::vector<std::byte>& layout = layouts_[message.peer];
    layout.insert(layout.end(), message.bytes.begin(), message.bytes.end());
  });
  am.listen(kAccessAm, [this](AmMessage& message) {
    const auto header = take<AccessHeader>(message.bytes);
    const auto layout = layouts_.extract(message.peer);
    Buffer target;
    const auto error = error_of([&] {
      const Window* window = find(header.window);
      if (window == nullptr) throw Error{GPUWIRE_ERR_ARGUMENT, "the window has been freed."};
      target = window->target_of(header, layout ? layout_from(layout.mapped()) : nullptr);
    });
    const ServiceId id{message.peer, header.id};
    if (services_.try_emplace(id, session_, message.peer, header, std::move(target), error).second)
      header.is_atomic() ? atomic_.push_back(id) : plain_.push_back(id);
  });
  am.listen(kOperandAm, [this](AmMessage& message) {
    const auto service = services_.find({message.peer, take<uint64_t>(message.bytes)});
    if (service != services_.end()) service->second.on_operand(take<Envelope>(message.bytes));
  });
}

void Windows::progress(Clock::time_point) {
  if ((accesses_.empty() && services_.empty()) || session_.worker.in_host_function()) return;
  const auto has_ended = [&](const ServiceId& id) {
    return services_.at(id).advance() && services_.erase(id) > 0;
  };
  plain_.remove_if(has_ended);
  while (!atomic_.empty() && has_ended(atomic_.front())) atomic_.pop_front();
  std::erase_if(accesses_, [&](const auto& entry) {
    Access& access = *entry.second;
    if (!access.advance()) return false;
    if (Window* window = find(access.params().region.window)) {
      --window->unfinished_;
      --window->unfinished_for_[access.params().peer];
      if (!window->error_) window->error_ = access.error();
    }
    return true;
  });
}

void Windows::describe(std::vector<std::string>& lines) const {
  std::map<int, size_t> counts;
  for (const auto& entry : accesses_) ++counts[entry.second->params().peer];
  for (const auto& [peer, count] : counts)
    lines.push_back(
        cat(count, " one-sided calls to rank ", peer, ", which may have to be in an MPI call"));
}

}  // namespace gw
