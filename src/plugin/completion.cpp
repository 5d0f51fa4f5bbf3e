// Starting, testing, waiting for and freeing requests, ours and the MPI's mixed.
#include <algorithm>

#include "plugin/plugin.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {
namespace {

/// An array of requests, told apart.
class Mixed {
 public:
  Mixed(const char* call, int count, MPI_Request* handles) : call_{call}, handles_{handles} {
    if (running == nullptr || !running->requests().any() || count <= 0 || handles == nullptr)
      return;
    const ProgressLock lock;
    for (int i = 0; i < count; ++i) {
      if (Requests::Entry* entry = running->requests().find(handles[i])) {
        (entry->operation ? active_ : inactive_).push_back({i, entry->operation.get()});
      } else {
        native_indices_.push_back(i);
        native_.push_back(handles[i]);
      }
    }
  }

  bool all_native() const { return active_.empty() && inactive_.empty(); }

  int all(int* flag, MPI_Status* statuses) {
    size_t next = 0;
    const auto ours_done = [&] {
      while (next < active_.size() && active_[next].operation->test()) ++next;
      return next == active_.size();
    };
    std::vector<MPI_Status> seen(native_.size());
    int code = MPI_SUCCESS;
    if (flag == nullptr) {
      poll_until(ours_done);
      if (!native_.empty()) code = PMPI_Waitall(native_count(), native_.data(), seen.data());
    } else {
      *flag = 0;
      if (!poll_once(ours_done)) return MPI_SUCCESS;
      code = PMPI_Testall(native_count(), native_.data(), flag, seen.data());
      if (*flag == 0 && code == MPI_SUCCESS) return code;
    }
    std::vector<Outcome> outcomes;
    for (size_t i = 0; i < native_.size(); ++i) outcomes.push_back(of_native(i, seen[i], code));
    for (const Ours& ours : inactive_)
      outcomes.push_back({ours.index, empty_status(), MPI_SUCCESS});
    for (const Ours& ours : active_) outcomes.push_back(retire(ours));
    return report(outcomes, statuses, nullptr);
  }

  int some(bool block, int* count, int* indices, MPI_Status* statuses) {
    std::vector<Outcome> outcomes;
    std::vector<MPI_Status> seen(native_.size());
    std::vector<Ours> done;
    int native_done = 0;
    const auto attempt = [&] {
      std::copy_if(active_.begin(), active_.end(), std::back_inserter(done),
                   [](const Ours& o) { return o.operation->test(); });
      const int code =
          PMPI_Testsome(native_count(), native_.data(), &native_done, indices, seen.data());
      if (class_of(code) != MPI_ERR_IN_STATUS) pass_on(code);
      for (int i = 0; native_done != MPI_UNDEFINED && i < native_done; ++i)
        outcomes.push_back(of_native(indices[i], seen[i], code));
      return !done.empty() || !outcomes.empty() ||
             (active_.empty() && native_done == MPI_UNDEFINED);
    };
    block ? poll_until(attempt) : static_cast<void>(poll_once(attempt));
    for (const Ours& ours : done) outcomes.push_back(retire(ours));
    *count = active_.empty() && native_done == MPI_UNDEFINED ? MPI_UNDEFINED
                                                             : static_cast<int>(outcomes.size());
    return report(outcomes, statuses, indices);
  }

  int any(int* flag, int* index, MPI_Status* status) {
    auto done = active_.end();
    int code = MPI_SUCCESS;
    *index = MPI_UNDEFINED;
    const auto attempt = [&] {
      done = std::find_if(active_.begin(), active_.end(),
                          [](const Ours& o) { return o.operation->test(); });
      if (done != active_.end()) return true;
      int found = 0;
      int which = MPI_UNDEFINED;
      MPI_Status seen = empty_status();
      code = PMPI_Testany(native_count(), native_.data(), &which, &found, &seen);
      if (which != MPI_UNDEFINED) *index = of_native(which, seen, code).index;
      const bool over =
          which != MPI_UNDEFINED || code != MPI_SUCCESS || (found != 0 && active_.empty());
      if (over) copy_status(seen, status);
      return over;
    };
    if (flag == nullptr) {
      poll_until(attempt);
    } else {
      *flag = poll_once(attempt) ? 1 : 0;
    }
    if (done == active_.end()) return code;
    const Outcome outcome = retire(*done);
    *index = outcome.index;
    copy_status(outcome.status, status);
    return outcome.code;
  }

 private:
  struct Ours {
    int index;
    Operation* operation;
  };
  struct Outcome {
    int index;
    MPI_Status status;
    int code;
  };

  static int class_of(int code) {
    if (code != MPI_SUCCESS) GW_MPI(Error_class, code, &code);
    return code;
  }
  int native_count() const { return static_cast<int>(native_.size()); }

  Outcome of_native(size_t i, const MPI_Status& status, int code) {
    handles_[native_indices_[i]] = native_[i];
    return {native_indices_[i], status,
            class_of(code) == MPI_ERR_IN_STATUS ? status.MPI_ERROR : code};
  }

  Outcome retire(const Ours& ours) {
    const Outcome outcome{ours.index, ours.operation->status(), ours.operation->conclude(call_)};
    const ProgressLock lock;
    running->requests().retire(handles_[ours.index]);
    return outcome;
  }

  /// With `indices`, the statuses are packed at the front.
  static int report(const std::vector<Outcome>& outcomes, MPI_Status* statuses, int* indices) {
    const bool failed = std::any_of(outcomes.begin(), outcomes.end(),
                                    [](const Outcome& o) { return o.code != MPI_SUCCESS; });
    for (size_t i = 0; i < outcomes.size(); ++i) {
      if (indices != nullptr) indices[i] = outcomes[i].index;
      if (statuses == MPI_STATUSES_IGNORE) continue;
      MPI_Status& status = statuses[indices != nullptr ? i : outcomes[i].index];
      copy_status(outcomes[i].status, &status);
      if (failed) status.MPI_ERROR = outcomes[i].code;
    }
    return failed ? MPI_ERR_IN_STATUS : MPI_SUCCESS;
  }

  const char* call_;
  MPI_Request* handles_;
  std::vector<Ours> active_;
  std::vector<Ours> inactive_;
  std::vector<MPI_Request> native_;
  std::vector<int> native_indices_;
};

/// Runs `ours` on the entry of a request of the plugin's, or else `native`.
int on_request(const char* call, const MPI_Request* handle, const auto& native, const auto& ours) {
  Requests::Entry* entry = nullptr;
  if (running != nullptr && running->requests().any() && handle != nullptr) {
    const ProgressLock lock;
    entry = running->requests().find(*handle);
  }
  if (entry == nullptr) return native();
  return guarded(call, Blame::comm(MPI_COMM_WORLD), [&] { return ours(*entry); });
}

int on_array(const char* call, int count, MPI_Request* handles, const auto& native,
             const auto& ours) {
  return guarded(call, Blame::comm(MPI_COMM_WORLD), [&] {
    Mixed mixed{call, count, handles};
    return mixed.all_native() ? native() : ours(mixed);
  });
}

/// With a `flag` it only tests. Without a `handle` it leaves the request as it is.
int finish_one(const char* call, Requests::Entry& entry, MPI_Request* handle, int* flag,
               MPI_Status* status) {
  Operation* operation = entry.operation.get();
  if (flag != nullptr) {
    *flag = operation == nullptr || poll_once([&] { return operation->test(); }) ? 1 : 0;
    if (*flag == 0) return MPI_SUCCESS;
  }
  if (operation == nullptr) {
    copy_status(empty_status(), status);
    return MPI_SUCCESS;
  }
  const int code = complete(*operation, call, status);
  if (handle != nullptr) {
    const ProgressLock lock;
    running->requests().retire(*handle);
  }
  return code;
}

}  // namespace
}  // namespace gw::plugin

using namespace gw;
using namespace gw::plugin;
using Entry = Requests::Entry;

GW_EXPORT int MPI_Wait(MPI_Request* request, MPI_Status* status) {
  return on_request(
      "MPI_Wait", request, [&] { return PMPI_Wait(request, status); },
      [&](Entry& entry) { return finish_one("MPI_Wait", entry, request, nullptr, status); });
}

GW_EXPORT int MPI_Test(MPI_Request* request, int* flag, MPI_Status* status) {
  return on_request(
      "MPI_Test", request, [&] { return PMPI_Test(request, flag, status); },
      [&](Entry& entry) { return finish_one("MPI_Test", entry, request, flag, status); });
}

GW_EXPORT int MPI_Request_get_status(MPI_Request request, int* flag, MPI_Status* status) {
  return on_request(
      __func__, &request, [&] { return PMPI_Request_get_status(request, flag, status); },
      [&](Entry& entry) {
        return finish_one("MPI_Request_get_status", entry, nullptr, flag, status);
      });
}

GW_EXPORT int MPI_Start(MPI_Request* request) {
  return on_request(
      __func__, request, [&] { return PMPI_Start(request); },
      [&](Entry& entry) {
        if (!entry.start || entry.operation)
          throw Error{GPUWIRE_ERR_ARGUMENT, "the request is active, or is not persistent."};
        entry.operation = entry.start();
        return MPI_SUCCESS;
      });
}

GW_EXPORT int MPI_Startall(int count, MPI_Request* requests) {
  return on_array(
      __func__, count, requests, [&] { return PMPI_Startall(count, requests); },
      [&](Mixed&) {
        for (int i = 0; i < count; ++i) pass_on(MPI_Start(&requests[i]));
        return MPI_SUCCESS;
      });
}

GW_EXPORT int MPI_Cancel(MPI_Request* request) {
  return on_request(
      __func__, request, [&] { return PMPI_Cancel(request); },
      [&](Entry& entry) {
        const ProgressLock lock;
        if (entry.operation) entry.operation->cancel();
        return MPI_SUCCESS;
      });
}

GW_EXPORT int MPI_Request_free(MPI_Request* request) {
  return on_request(
      __func__, request, [&] { return PMPI_Request_free(request); },
      [&](Entry&) {
        const ProgressLock lock;
        running->requests().free(*request);
        return MPI_SUCCESS;
      });
}

GW_EXPORT int MPI_Waitall(int count, MPI_Request* requests, MPI_Status* statuses) {
  return on_array(
      __func__, count, requests, [&] { return PMPI_Waitall(count, requests, statuses); },
      [&](Mixed& mixed) { return mixed.all(nullptr, statuses); });
}

GW_EXPORT int MPI_Testall(int count, MPI_Request* requests, int* flag, MPI_Status* statuses) {
  return on_array(
      __func__, count, requests, [&] { return PMPI_Testall(count, requests, flag, statuses); },
      [&](Mixed& mixed) { return mixed.all(flag, statuses); });
}

GW_EXPORT int MPI_Waitany(int count, MPI_Request* requests, int* index, MPI_Status* status) {
  return on_array(
      __func__, count, requests, [&] { return PMPI_Waitany(count, requests, index, status); },
      [&](Mixed& mixed) { return mixed.any(nullptr, index, status); });
}

GW_EXPORT int MPI_Testany(int count, MPI_Request* requests, int* index, int* flag,
                          MPI_Status* status) {
  return on_array(
      __func__, count, requests, [&] { return PMPI_Testany(count, requests, index, flag, status); },
      [&](Mixed& mixed) { return mixed.any(flag, index, status); });
}

GW_EXPORT int MPI_Waitsome(int count, MPI_Request* requests, int* done, int* indices,
                           MPI_Status* statuses) {
  return on_array(
      __func__, count, requests,
      [&] { return PMPI_Waitsome(count, requests, done, indices, statuses); },
      [&](Mixed& mixed) { return mixed.some(true, done, indices, statuses); });
}

GW_EXPORT int MPI_Testsome(int count, MPI_Request* requests, int* done, int* indices,
                           MPI_Status* statuses) {
  return on_array(
      __func__, count, requests,
      [&] { return PMPI_Testsome(count, requests, done, indices, statuses); },
      [&](Mixed& mixed) { return mixed.some(false, done, indices, statuses); });
}
