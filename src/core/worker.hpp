#pragma once

#include <set>

#include "core/lock.hpp"
#include "core/runtime.hpp"
#include "core/transfer.hpp"

namespace gw {

/// What one rank needs in order to move messages among the ranks of a communicator: endpoints,
/// transfers, a pool of requests, and a lock, which every call needs.
class Worker {
 public:
  /// A layer above, which starts transfers.
  class Client {
   public:
    virtual void progress(Clock::time_point now) = 0;
    /// True if a peer may be waiting for this rank to poll.
    virtual bool busy() const = 0;
    /// How many copies on the GPU it expects to cause soon.
    virtual size_t expected_copies() const = 0;
    /// True if it waits for active messages.
    virtual bool awaits_ams() const { return false; }
    /// Adds a line for each thing that is unfinished.
    virtual void describe(std::vector<std::string>& lines) const = 0;

   protected:
    ~Client() = default;
  };

  /// The settings and the map must outlive it. Workers that may not call MPI at the same time
  /// share a mutex.
  Worker(const Settings& given, const NodeMap& nodes, std::shared_ptr<WorkerMutex> mutex);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  /// Call it once the transports are open.
  void watch_transports();
  void attach(Client& client) { clients_.push_back(&client); }

  WorkerMutex& mutex() const { return *mutex_; }
  int rank() const { return map.rank; }
  ActiveMessages& am() { return transports.am; }
  Gpus& gpus() { return runtime->gpus; }
  Link link_to(int rank) const {
    return {rank == map.rank, map.same_node(rank), transports.network_id(),
            rank != map.rank && transports.node.shares_with(rank)};
  }
  Peer& peer(int rank) { return peers_[rank] ? *peers_[rank] : add_peer(rank); }
  /// The ranks that have said goodbye, or that the network has lost.
  const std::set<int>& departed() const { return departed_; }

  template <class T, class... Arguments>
  Pooled<T> make(Arguments&&... arguments) {
    void* block = pool.take(sizeof(T));
    try {
      Pooled<T> made{new (block) T{std::forward<Arguments>(arguments)...}};
      made->pooled_size_ = sizeof(T);
      return made;
    } catch (...) {
      pool.give_back(block, sizeof(T));
      throw;
    }
  }

  /// If true, work that needs CUDA is left to other threads.
  bool in_host_function() const { return uses_cuda && gw::in_host_function(); }

  Lease try_lease(PoolUse use, Gpu* gpu, size_t size);
  /// Has MPI's own waits poll this worker, until it finds nothing to do.
  void mark_busy() {
    if (!busy_.load(std::memory_order_relaxed)) busy_.store(true, std::memory_order_relaxed);
  }
  /// Needs no lock.
  bool may_be_busy() const { return busy_.load(std::memory_order_relaxed); }

  /// True once a transport would notice the loss of some peer. Needs no lock.
  bool may_lose_peers() const { return may_lose_peers_.load(std::memory_order_relaxed); }

  /// Null if the transfer is over.
  Transfer* find(TransferId id) const {
    return index_of(id) < table_.size() && table_[index_of(id)].id == id
               ? table_[index_of(id)].transfer
               : nullptr;
  }
  /// The unfinished ones.
  std::vector<Transfer*> transfers() const;
  size_t sends() const { return sends_; }
  size_t receives() const { return receives_; }
  /// Takes a new transfer through its first step.
  void start(Transfer& transfer) { step(transfer, last_poll_); }
  /// Fails the sends to `peer`, or to every peer, that no receive has matched.
  void fail_unmatched_sends(const Peer* peer, const Error& error);

  /// `waiting` promises another poll, or a submit(), before the call returns to the program.
  void poll(Clock::time_point now, bool waiting = false) noexcept;
  /// Starts all that has been held back to go together.
  void submit() noexcept;
  /// For long work within one poll, which the resident kernel would take for the program's.
  void keep_resident_kernel();
  /// Only runs the handlers of the messages that have come.
  void receive_ams();
  Clock::time_point last_poll() const { return last_poll_; }
  void describe(std::vector<std::string>& lines) const;

  /// Tells the peers of handles that have ended. True once none of them holds such a key.
  bool revoke_dead_keys();
  /// Returns once their mappings are closed.
  void drop_keys();

  /// Throws if progress has stopped for good, which only a failure of the MPI can cause.
  void check_health() const {
    if (broken_) throw Error{*broken_};
  }

  const Settings& settings;
  const NodeMap& map;
  const std::shared_ptr<Runtime> runtime = Runtime::get();
  Counters counters{runtime->counters};
  MemoryPool pool;
  Transports transports{map};
  /// False for the proxy, which must not call CUDA unless it has had to copy.
  bool uses_cuda = true;
  /// False for one that streams wait for, since releasing GPU memory may wait for them.
  bool may_release = true;
  /// Called every few milliseconds of polling, for each peer that has been used.
  std::function<void(Peer&, Clock::time_point)> check_peer;
  /// A call has failed, so the program may leave without doing what its peers expect.
  bool had_error = false;
  /// There has been no poll, wait or test since the latest send.
  bool in_burst = false;

 private:
  friend class Transfer;

  struct Entry {
    Transfer* transfer;
    TransferId id;
  };

  Peer& add_peer(int rank);
  void on_departure(int rank, const Error& error, bool lost);
  void add(Transfer& transfer);
  void remove(Transfer& transfer);
  void wake(Transfer& transfer);
  /// False if the transfer has gone back to the queue that it was the first of.
  bool step(Transfer& transfer, Clock::time_point now, List<Transfer>* from = nullptr);
  void advance_transfers(Clock::time_point now);
  List<Transfer>& queue_for(Transfer& transfer, Step step);
  bool awaits_mpi_ams() const;
  void submit(Clock::time_point now, size_t expected);
  void choose_resident_use(Gpu& gpu);
  void housekeeping(Clock::time_point now);
  bool try_release();
  void confirm_forgotten_keys();

  std::shared_ptr<WorkerMutex> mutex_;
  std::vector<std::unique_ptr<Peer>> peers_;
  std::vector<Peer*> known_peers_;
  std::set<int> departed_;
  std::vector<int> forgotten_keys_;  ///< The rank of each whose owner has yet to be told.
  std::vector<Client*> clients_;
  bool all_have_rings_ = false;

  std::vector<Entry> table_;
  std::vector<uint32_t> free_entries_;
  size_t sends_ = 0;
  size_t receives_ = 0;
  size_t asleep_ = 0;
  List<Transfer> active_;
  /// Only the first of each is polled: those that wait for each pool, for a copy, and on a timer.
  std::array<List<Transfer>, kPoolUses + 2> queues_;

  std::vector<Peer*> blocked_peers_;

  std::atomic<bool> busy_{false};
  std::atomic<bool> may_lose_peers_{false};
  bool polling_ = false;
  uint64_t polls_ = 0;
  Clock::time_point last_poll_;
  uint64_t handles_destroyed_ = 0;
  PeriodicTimer housekeeping_{std::chrono::milliseconds{5}};
  std::optional<Error> broken_;
};

class WorkerLock {
 public:
  explicit WorkerLock(const Worker& worker) : guard_{worker.mutex()} {}

 private:
  std::lock_guard<WorkerMutex> guard_;
};

}  // namespace gw
