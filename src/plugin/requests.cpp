#include "plugin/requests.hpp"

namespace gw::plugin {
namespace {

MPI_Request new_handle() {
  MPI_Request handle = MPI_REQUEST_NULL;
  GW_MPI(
      Grequest_start, [](void*, MPI_Status*) -> int { return MPI_SUCCESS; },
      [](void*) -> int { return MPI_SUCCESS; }, [](void*, int) -> int { return MPI_SUCCESS; },
      nullptr, &handle);
  return handle;
}

}  // namespace

Requests::~Requests() {
  while (!entries_.empty()) {
    MPI_Request handle = entries_.begin()->first;
    erase(handle);
  }
  for (MPI_Request& handle : spare_handles_) {
    warn_if_mpi_failed(PMPI_Grequest_complete(handle), "MPI_Grequest_complete");
    warn_if_mpi_failed(PMPI_Request_free(&handle), "MPI_Request_free");
  }
}

MPI_Request Requests::add(OperationPtr operation) {
  if (spare_handles_.empty()) spare_handles_.push_back(new_handle());
  MPI_Request handle = spare_handles_.back();
  spare_handles_.pop_back();
  entries_.emplace(handle, Entry{std::move(operation), {}});
  count_.store(entries_.size(), std::memory_order_relaxed);
  return handle;
}

void Requests::add_persistent(MPI_Request handle, std::function<OperationPtr()> start) {
  entries_.emplace(handle, Entry{nullptr, std::move(start)});
  count_.store(entries_.size(), std::memory_order_relaxed);
}

Requests::Entry* Requests::find(MPI_Request handle) {
  const auto found = entries_.find(handle);
  return found == entries_.end() ? nullptr : &found->second;
}

void Requests::erase(MPI_Request& handle) {
  const auto entry = entries_.extract(handle);
  count_.store(entries_.size(), std::memory_order_relaxed);
  if (entry.mapped().start) {
    warn_if_mpi_failed(PMPI_Request_free(&handle), "MPI_Request_free");
  } else {
    spare_handles_.push_back(std::exchange(handle, MPI_REQUEST_NULL));
  }
}

OperationPtr Requests::retire(MPI_Request& handle) {
  Entry& entry = *find(handle);
  OperationPtr operation = std::move(entry.operation);
  if (!entry.start) erase(handle);
  return operation;
}

void Requests::free(MPI_Request& handle) {
  if (OperationPtr& operation = find(handle)->operation) orphans_.push_back(std::move(operation));
  erase(handle);
  reap_orphans();
}

/// One at a time, in turn.
void Requests::reap_orphans() {
  while (!orphans_.empty() && orphans_.front()->test()) orphans_.pop_front();
  if (!orphans_.empty()) orphans_.splice(orphans_.end(), orphans_, orphans_.begin());
}

}  // namespace gw::plugin
