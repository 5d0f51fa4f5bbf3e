#include "transport/verbs/lanes.hpp"

namespace gw {
namespace {

class Chooser {
 public:
  Chooser(Wireup& wireup, const LaneRequest& request)
      : wireup_{wireup},
        domain_{wireup.domain()},
        request_{request},
        memory_{request.handle != nullptr ? request.handle->params() : MemParams{}} {
    if (request.key != nullptr)
      keyed_ = {request.key->packed.rails.data(),
                request.first_remote_rail_only ? 1 : request.key->packed.count};
  }

  Lanes choose() {
    may_cross_ = !domain_.rails_seem_isolated();
    if (take_nearest() || take_any()) return lanes_;
    // GPU memory has `pinned` to fall back on, which is better than more silences.
    if (!std::exchange(may_cross_, true) && !on_gpu(memory_.kind) && !take_nearest()) take_any();
    return lanes_;
  }

 private:
  size_t taken() const { return lanes_.count + lanes_.awaited; }

  /// Each rail serves once: with the peer's rail of the same position, or of the same index, or
  /// any. Further lanes are the other paths of those pairs.
  bool take_nearest() {
    if (request_.handle == nullptr) return false;
    const Rails& own = request_.handle->rails();
    std::array<RailPair, kMostRails> pairs{};
    size_t count = 0;
    for (size_t i = 0; i < own.size() && count < request_.most; ++i) {
      const auto take_with = [&](uint8_t theirs) {
        const bool free = std::none_of(pairs.begin(), pairs.begin() + count,
                                       [&](auto& p) { return p.theirs == theirs; });
        if (!free || !take(*own[i], theirs)) return false;
        pairs[count++] = {request_.peer, own[i]->index(), theirs};
        return true;
      };
      const bool same = std::count(keyed_.begin(), keyed_.end(), own[i]->index()) > 0;
      if ((i < keyed_.size() && take_with(keyed_[i])) || (same && take_with(own[i]->index())))
        continue;
      for (size_t other = 0; count == 0 && other < keyed_.size(); ++other) take_with(keyed_[other]);
    }
    for (uint8_t path = 1; path < kMostRails; ++path) {
      for (const RailPair& pair : std::span{pairs.data(), count}) {
        const Rail& rail = *domain_.rail(pair.own);
        if (path < rail.port().paths && taken() < request_.most) take(rail, pair.theirs, path);
      }
    }
    return count > 0;
  }

  /// Rails of the same index are the likeliest to share a fabric. Those of the key need no word
  /// from the peer.
  bool take_any() {
    const Rails& ranked = domain_.ranked(memory_.gpu);
    const auto take_far = [&](const Rail* rail, size_t theirs) {
      return rail != nullptr && domain_.may_use(*rail, memory_) &&
             take(*rail, static_cast<uint8_t>(theirs));
    };
    for (const uint8_t theirs : keyed_) {
      if (take_far(domain_.rail(theirs), theirs)) return true;
    }
    for (const bool compute : {true, false}) {
      for (const Rail* rail : ranked) {
        if (rail->port().facts.compute == compute && take_far(rail, rail->index())) return true;
      }
      for (const Rail* rail : ranked) {
        if (rail->port().facts.compute != compute) continue;
        for (const uint8_t theirs : keyed_) {
          if (take_far(rail, theirs)) return true;
        }
        for (size_t theirs = 0; theirs < wireup_.port_count_of(request_.peer); ++theirs) {
          if (take_far(rail, theirs)) return true;
        }
      }
    }
    return false;
  }

  /// True if the pair is now among the open or the awaited lanes.
  bool take(const Rail& own, uint8_t theirs, uint8_t path = 0) {
    const RailPair pair{request_.peer, own.index(), theirs, path};
    Connection* connection = wireup_.connections().find(pair);
    if (own.down ||
        (connection == nullptr && ((pair.crosses() && !may_cross_) || wireup_.has_failed(pair))))
      return false;
    auto [answer, rkey] = rkey_on(request_.key, theirs);
    if (answer == PeerKey::Answer::refused) return false;
    const auto [word_answer, word_rkey] = rkey_on(request_.word_key, theirs);
    if (word_answer == PeerKey::Answer::refused) return false;
    if (word_answer != PeerKey::Answer::given) answer = word_answer;
    uint32_t lkey = 0;
    if (answer == PeerKey::Answer::given) {
      if (request_.handle != nullptr && error_of([&] { lkey = request_.handle->on(own).lkey; }))
        return false;
      if (connection == nullptr && (connection = wireup_.connect(pair)) == nullptr) return false;
    }
    if (answer == PeerKey::Answer::given && connection->is_open()) {
      lanes_.open[lanes_.count++] = {connection, lkey, rkey, word_rkey};
    } else {
      ++lanes_.awaited;
    }
    return true;
  }

  std::pair<PeerKey::Answer, uint32_t> rkey_on(const std::shared_ptr<PeerKey>& key, uint8_t rail) {
    if (key == nullptr) return {PeerKey::Answer::given, 0};
    const size_t count = request_.first_remote_rail_only ? 1 : key->packed.count;
    for (size_t i = 0; i < count; ++i) {
      if (key->packed.rails[i] == rail) return {PeerKey::Answer::given, key->packed.rkeys[i]};
    }
    if (request_.first_remote_rail_only) return {PeerKey::Answer::refused, 0};
    const auto [entry, is_new] = key->asked.try_emplace(rail, PeerKey::Answer::awaited, 0);
    if (is_new) wireup_.ask_for_rkey(request_.peer, key, rail);
    return entry->second;
  }

  Wireup& wireup_;
  VerbsDomain& domain_;
  const LaneRequest& request_;
  MemParams memory_;
  std::span<const uint8_t> keyed_;  ///< The peer's rails in its key.
  bool may_cross_ = true;
  Lanes lanes_;
};

}  // namespace

Lanes choose_lanes(Wireup& wireup, const LaneRequest& request) {
  return Chooser{wireup, request}.choose();
}

}  // namespace gw
