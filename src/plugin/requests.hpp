#pragma once

#include <algorithm>
#include <memory_resource>
#include <unordered_map>

#include "plugin/errors.hpp"
#include "plugin/host_recv.hpp"
#include "plugin/status.hpp"

namespace gw::plugin {

/// A request of the MPI's own, which was made for the program.
class NativeRequest : public Request {
 public:
  /// With `tells_envelope`, its status has the source and the tag that the MPI gives.
  NativeRequest(Worker& worker, MPI_Request request, bool tells_envelope = false)
      : Request{worker}, request_{request}, tells_envelope_{tells_envelope} {}

  void cancel() override {
    if (request_ != MPI_REQUEST_NULL) pass_on(PMPI_Cancel(&request_));
  }

 protected:
  bool try_finish() override;

 private:
  MPI_Request request_;
  bool tells_envelope_;
};

/// The requests that the plugin has handed out. Each handle is a real one of the MPI's, so it is
/// unique and converts to Fortran. That of a receive into host memory is the receive itself, and
/// the MPI completes it until the first envelope has come to such a receive. The others are
/// generalized or persistent requests that never run. Needs the lock, except any().
class Requests {
 public:
  struct Entry {
    /// Null while a persistent request is inactive, and in a spare entry.
    Request* active() const { return host_is_active ? host.get() : request.get(); }

    MPI_Request handle;
    ErrorTarget target{};
    RequestPtr request{};
    std::unique_ptr<std::function<RequestPtr()>> start{};  ///< Makes `request`, if persistent.
    Pooled<HostRecv> host{};                               ///< In place of both.
    bool host_is_active = false;
    bool persistent = false;
    int raised = MPI_SUCCESS;  ///< The code with which the error handler has been called.
  };

  /// A receive that the MPI has completed, but that an envelope or an error leaves to the plugin.
  struct Unfinished {
    HostRecv* recv;
    ErrorTarget target;
    Pooled<HostRecv> owner;
  };

  Requests(Worker& worker, HostReceives& hosts) : hosts_{hosts}, entries_{&worker.pool} {}
  Requests(const Requests&) = delete;
  Requests& operator=(const Requests&) = delete;
  ~Requests();

  bool any() const { return count_.load(std::memory_order_relaxed) > 0; }
  /// False if the MPI can complete every request.
  bool any_ours() const { return ours_ > 0 || hosts_.envelopes_seen(); }
  /// True if the request is active, and the MPI cannot complete it.
  bool is_ours(const Entry& entry) const {
    return entry.request ||
           (entry.host_is_active && (hosts_.envelopes_seen() || !entry.host->exposed()));
  }

  MPI_Request add(RequestPtr request, const ErrorTarget& target);
  MPI_Request add(Pooled<HostRecv> posted, const ErrorTarget& target);
  /// `handle` is a persistent request with the program's own arguments, which is never started.
  /// It keeps their datatype alive, and their communicator too, except on Open MPI's `pml ucx`.
  void add_persistent(MPI_Request handle, const ErrorTarget& target,
                      std::function<RequestPtr()> start);
  MPI_Request add_persistent(Pooled<HostRecv> recv, const ErrorTarget& target);

  /// Null if the plugin has nothing to do with the handle.
  Entry* find(MPI_Request handle) {
    const auto found = entries_.find(handle);
    return found != entries_.end() &&
                   (found->second.active() != nullptr || found->second.persistent)
               ? &found->second
               : nullptr;
  }
  bool any_persistent_on(MPI_Comm comm) const {
    return std::any_of(entries_.begin(), entries_.end(), [&](const auto& item) {
      return item.second.persistent && item.second.target.on_comm == comm;
    });
  }
  /// As MPI_Start. It takes the lock itself.
  void start(Entry& entry, Worker& worker);
  /// For a request that is done. Gives its status and its code, and leaves it as it is.
  static int report(Entry& entry, MPI_Status* status, Failures& failures);
  /// The same, but frees it, and the handle too unless it is persistent.
  int complete(Entry& entry, MPI_Request& handle, MPI_Status* status, Failures& failures);
  /// The MPI has completed a copy of any `handle`, and has made it `after`.
  std::optional<Unfinished> on_completed(MPI_Request& handle, MPI_Request after,
                                         const MPI_Status& status, bool failed);
  /// The MPI has freed a copy of any `handle`, and has not said how it ended.
  void on_freed(MPI_Request& handle);
  /// As MPI_Request_free: the request runs on unwatched.
  void free(MPI_Request& handle);
  void reap_orphans();

 private:
  Entry& insert(Entry entry);
  void deactivate(Entry& entry, MPI_Request& handle);
  void erase(MPI_Request handle);
  void add_to_count(size_t change) {
    count_.store(count_.load(std::memory_order_relaxed) + change, std::memory_order_relaxed);
  }

  HostReceives& hosts_;
  std::pmr::unordered_map<MPI_Request, Entry> entries_;
  std::vector<Entry*> spares_;  ///< They keep their handles and their places.
  std::atomic<size_t> count_{0};
  size_t ours_ = 0;  ///< The active requests that are not exposed receives.
  List<Request> orphans_;
  std::vector<Pooled<HostRecv>> lost_;  ///< The MPI may still write to them.
};

}  // namespace gw::plugin
