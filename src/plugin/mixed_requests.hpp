#pragma once

#include <algorithm>

#include "plugin/plugin.hpp"

namespace gw::plugin {

/// An array of requests, ours and the MPI's, told apart.
class MixedRequests {
 public:
  MixedRequests(const char* call, int count, MPI_Request* handles)
      : call_{call}, handles_{handles} {
    if (running == nullptr || !running->requests().any() || count <= 0 || handles == nullptr)
      return;
    active_.reserve(count);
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
    outcomes.reserve(native_.size() + inactive_.size() + active_.size());
    for (size_t i = 0; i < native_.size(); ++i) outcomes.push_back(of_native(i, seen[i], code));
    for (const Ours& ours : inactive_)
      outcomes.push_back({ours.index, empty_status(), MPI_SUCCESS});
    retire(active_, outcomes);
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
    retire(done, outcomes);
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
    std::vector<Outcome> outcomes;
    retire({done, 1}, outcomes);
    const Outcome& outcome = outcomes.front();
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

  void retire(std::span<const Ours> done, std::vector<Outcome>& outcomes) {
    for (const Ours& ours : done)
      outcomes.push_back({ours.index, ours.operation->status(), ours.operation->conclude(call_)});
    const ProgressLock lock;
    for (const Ours& ours : done) running->requests().retire(handles_[ours.index]);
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

}  // namespace gw::plugin
