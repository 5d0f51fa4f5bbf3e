#include "transport/node/node_memory.hpp"

#include <unistd.h>

#include "transport/signals.hpp"

namespace gw {

NodeMemory::NodeMemory(const NodeMap& map, ActiveMessages& am)
    : map_{map},
      am_{am},
      own_{map.local_rank(map.rank)},
      memory_{map_pages(count() * sizeof(Words))},
      neighbours_(count()) {
  am.listen(kTimelineAm, [this](AmMessage& message) { import_timeline(message); });
}

void NodeMemory::connect(const Bootstrap& bootstrap) {
  if (bootstrap.settings.all_remote) return;
  const Communicator& node = bootstrap.node;
  token_ = bootstrap.magic + own_;
  const Process own{getpid(), token_, address_of(&token_)};
  processes_.resize(count());
  GW_MPI(Allgather, &own, sizeof own, MPI_BYTE, processes_.data(), sizeof own, MPI_BYTE,
         node.get());
  std::optional<SharedSegment> segment;
  SegmentName name{};
  Owned memory;
  const auto error = error_of([&] {
    node.together([&] {
      if (own_ == 0)
        name = segment.emplace(count() * (sizeof(Words) + count() * sizeof(Ring))).name();
    });
    GW_MPI(Bcast, &name, sizeof name, MPI_BYTE, 0, node.get());
    node.together([&] { memory = SharedSegment::attach(name); });
  });
  if (error)
    return warn_once("rings",
                     cat("control messages within the node take the MPI: ", error->what()));
  memory_ = std::move(memory);
  shared_ = true;
}

Ring* NodeMemory::ring_to(int peer) const {
  if (!shared_ || !map_.same_node(peer)) return nullptr;
  return rings() + map_.local_rank(peer) * count() + own_;
}

void NodeMemory::receive_ams() {
  for (size_t i = 0; shared_ && i < count(); ++i)
    rings()[own_ * count() + i].read(
        [&](Bytes packet) { am_.deliver(map_.neighbours[i], packet); });
}

bool NodeMemory::is_sole_user(uint64_t gpu) {
  if (!shared_) return false;
  const std::span all{reinterpret_cast<Words*>(memory_.get()), count()};
  const auto uses_it = [&](const Words& words) {
    return std::find(words.gpus.begin(), words.gpus.end(), gpu) != words.gpus.end();
  };
  if (uses_it(all[own_])) return std::count_if(all.begin(), all.end(), uses_it) == 1;
  auto& own = all[own_].gpus;
  if (auto* free = std::find(own.begin(), own.end(), 0); free != own.end()) *free = gpu;
  return false;
}

bool NodeMemory::raise(int owner, size_t word, uint64_t value) {
  if (!shares_with(owner) || word >= kWords) throw_malformed("an envelope");
  std::atomic<uint64_t>& target =
      reinterpret_cast<Words*>(memory_.get())[map_.local_rank(owner)].words[word];
  for (uint64_t old = target.load(std::memory_order_relaxed); old < value;) {
    if (target.compare_exchange_weak(old, value)) return true;
  }
  return false;
}

bool NodeMemory::read(int peer, uintptr_t address, Range into) {
  if (!shared_ || !map_.same_node(peer)) return false;
  const Process& process = processes_[map_.local_rank(peer)];
  const auto id = static_cast<pid_t>(process.id);
  std::optional<bool>& readable = neighbours_[map_.local_rank(peer)].readable;
  if (uint64_t token = 0; !readable) {
    const Range word{reinterpret_cast<std::byte*>(&token), sizeof token};
    readable = read_process(id, process.token_address, word) && token == process.token;
  }
  return *readable && read_process(id, address, into);
}

SharedEvent NodeMemory::share(int peer, const Event& event) {
  if (event.timeline == nullptr) return {};
  std::vector<const Timeline*>& known = neighbours_[map_.local_rank(peer)].exported;
  const auto place = std::find(known.begin(), known.end(), event.timeline) - known.begin();
  if (place == std::ssize(known)) {
    known.push_back(event.timeline);
    const SharedSegment& segment = *event.timeline->segment;
    am_.post(
        peer, kTimelineAm,
        TimelineName{segment.name(), address_of(event.timeline->flag) - segment.range().begin()});
  }
  return {static_cast<uint32_t>(place + 1), event.value};
}

void NodeMemory::import_timeline(AmMessage& message) {
  const auto name = take<TimelineName>(message.bytes);
  if (!shares_with(message.peer) || name.offset % sizeof(uint32_t) != 0 ||
      name.offset >= round_down(name.segment.size, sizeof(uint32_t))) {
    throw_malformed("a control message");
  }
  Owned memory = SharedSegment::attach(name.segment);
  const auto* flag = reinterpret_cast<const std::atomic<uint32_t>*>(memory.get() + name.offset);
  neighbours_[map_.local_rank(message.peer)].imported.push_back({std::move(memory), {flag}});
}

Event NodeMemory::event_of(int peer, const SharedEvent& event) {
  if (event.timeline == 0) return {};
  if (!shares_with(peer) || event.timeline > neighbours_[map_.local_rank(peer)].imported.size())
    throw_malformed("a control message");
  return {&neighbours_[map_.local_rank(peer)].imported[event.timeline - 1].timeline, event.value};
}

}  // namespace gw
