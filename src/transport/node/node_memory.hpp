#pragma once

#include <deque>

#include "bootstrap/bootstrap.hpp"
#include "transport/active_messages.hpp"
#include "transport/node/ring.hpp"

namespace gw {

/// An Event of one rank, as it tells a neighbour of it.
struct SharedEvent {
  uint32_t timeline = 0;  ///< 0 if there is nothing to wait for.
  uint32_t value = 0;
};

/// The memory that the ranks of a node share: a ring from each to each, words on which two ranks
/// settle a race, and the words on which their GPUs count finished copies.
class NodeMemory {
 public:
  /// The words that each rank owns.
  static constexpr size_t kWords = 16384;

  /// Shares with nobody.
  NodeMemory(const NodeMap& map, ActiveMessages& am);
  /// Collective. If some rank cannot share memory, this still shares with nobody.
  void connect(const Bootstrap& bootstrap);

  /// True for this rank itself too.
  bool shares_with(int peer) const {
    return peer == map_.rank || (shared_ && map_.same_node(peer));
  }
  /// Null if there is none.
  Ring* ring_to(int peer) const;
  /// Hands what has arrived in the rings to the handlers.
  void receive_ams();

  /// Raises a word of `owner` to `value`. False if it was that high already.
  bool raise(int owner, size_t word, uint64_t value);

  /// Tells the neighbours that this rank uses the GPU. True if it has told them before, and none of
  /// them has said the same.
  bool is_sole_user(uint64_t gpu);

  /// Copies from a neighbour's private host memory. False if the kernel does not allow that.
  bool read(int peer, uintptr_t address, Range into);

  /// Lets a peer that shares memory see the copy end, without any further call of this rank.
  SharedEvent share(int peer, const Event& event);
  Event event_of(int peer, const SharedEvent& event);

 private:
  struct Words {
    std::array<std::atomic<uint64_t>, kWords> words;
    alignas(128) std::array<std::atomic<uint64_t>, 16> gpus;  ///< Their identities, and then zeros.
  };

  struct TimelineName {
    SegmentName segment;
    size_t offset;
  };

  struct Imported {
    Owned memory;
    Timeline timeline;
  };

  /// In another PID namespace the id names a stranger, who lacks the token.
  struct Process {
    int64_t id;
    uint64_t token;
    uintptr_t token_address;
  };

  struct Neighbour {
    std::optional<bool> readable;
    std::vector<const Timeline*> exported;
    std::deque<Imported> imported;
  };

  size_t count() const { return map_.neighbours.size(); }
  Ring* rings() const { return reinterpret_cast<Ring*>(memory_.get() + count() * sizeof(Words)); }
  void import_timeline(AmMessage& message);

  const NodeMap& map_;
  ActiveMessages& am_;
  size_t own_;
  Owned memory_;
  bool shared_ = false;
  std::vector<Neighbour> neighbours_;
  std::vector<Process> processes_;
  uint64_t token_ = 0;
};

}  // namespace gw
