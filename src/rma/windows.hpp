// The GPU memory of windows. The MPI keeps their host memory, and their synchronization.
#pragma once

#include "rma/access.hpp"
#include "rma/service.hpp"

namespace gw {

class Windows;

/// Ranks are the session's. Needs the lock, also to end.
class Window {
 public:
  /// All the `peers` give the same `id`, and must have made theirs before any of them goes on.
  Window(Windows& all, uint64_t id, std::vector<int> peers);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  const std::vector<int>& peers() const { return peers_; }

  /// Tells all peers of the memory. They know of it once is_announced() is true.
  void attach(const Buffer& buffer, const Region::Note& note);
  bool is_announced() const;
  /// False if it is not attached.
  bool detach(const void* base);
  /// Makes what peers have written and what the program has copied visible to both.
  void synchronize_memory() const;

  /// The one of a peer's regions that has any of these bytes, or null.
  const Region* region_at(int peer, uint64_t address, uint64_t size) const;
  bool has_regions(int peer) const { return regions_.contains(peer); }
  /// The least Region::Note::fences that any peer has given.
  uint64_t first_fence() const { return first_fence_; }

  /// Tells an origin that this rank has opened an exposure epoch for it.
  void post(int peer);
  /// How often the peer has done so. Throws if it is lost.
  uint64_t posts_of(int peer);

  std::shared_ptr<Access> start(Access::Params params);
  size_t unfinished() const { return unfinished_; }
  size_t unfinished(int peer) const {
    return unfinished_for_.contains(peer) ? unfinished_for_.at(peer) : 0;
  }
  /// The first error of an access since the last call.
  std::optional<Error> take_error() { return std::exchange(error_, {}); }

 private:
  friend class Windows;

  struct Attached {
    Buffer buffer;
    std::vector<MemRef> registrations{};
    bool has_network_key = false;
  };

  void require_alive(int peer) const;
  void on_region(int peer, const Region& region);
  Buffer target_of(const AccessHeader& header, std::shared_ptr<const Layout> layout) const;

  Windows& all_;
  uint64_t id_;
  std::vector<int> peers_;
  std::map<uint64_t, Attached> attached_;
  std::multiset<int> unaware_;  ///< The peers that have yet to hear of one.
  std::unordered_map<int, std::map<uint64_t, Region>> regions_;
  uint64_t first_fence_ = UINT64_MAX;
  std::unordered_map<int, uint64_t> posts_;
  size_t unfinished_ = 0;
  std::unordered_map<int, size_t> unfinished_for_;
  std::optional<Error> error_;
};

/// All the windows of one session. Needs the lock.
class Windows final : private Worker::Client {
 public:
  /// Before the session starts.
  explicit Windows(Session& session);

 private:
  friend class Window;

  Window* find(uint64_t id) const;
  void listen_as_origin();
  void listen_as_target();
  void progress(Clock::time_point now) override;
  bool busy() const override { return attached_ > 0 || !accesses_.empty() || !services_.empty(); }
  bool awaits_ams() const override { return busy(); }
  size_t expected_copies() const override { return 0; }
  void describe(std::vector<std::string>& lines) const override;

  Session& session_;
  std::unordered_map<uint64_t, Window*> windows_;
  size_t attached_ = 0;

  uint64_t last_access_ = 0;
  std::map<uint64_t, std::shared_ptr<Access>> accesses_;

  /// An origin, and its number for the access.
  using ServiceId = std::pair<int, uint64_t>;
  std::unordered_map<int, std::vector<std::byte>> layouts_;  ///< For each origin's next access.
  std::map<ServiceId, Service> services_;
  std::list<ServiceId> plain_;
  std::deque<ServiceId> atomic_;  ///< Only the first runs, which makes them atomic and ordered.
};

}  // namespace gw
