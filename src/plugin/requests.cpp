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

bool NativeRequest::try_finish() {
  int done = 0;
  MPI_Status status{};
  pass_on(PMPI_Test(&request_, &done, &status));
  if (done == 0) return false;
  outcome_.size = byte_count(status);
  outcome_.cancelled = was_cancelled(status);
  if (tells_envelope_)
    std::tie(outcome_.peer, outcome_.tag) = std::pair{status.MPI_SOURCE, status.MPI_TAG};
  return true;
}

/// The program may still free its own handles, from the callback of an attribute.
Requests::~Requests() {
  while (!orphans_.empty()) Request::Delete{}(&orphans_.front());
  for (auto& [handle, entry] : entries_) {
    if (entry.host) {
      static_cast<void>(
          entry.host.release());  // NOLINT(bugprone-unused-return-value): the MPI may write to it.
    } else if (!entry.persistent) {
      warn_if_mpi_failed(PMPI_Grequest_complete(handle), "MPI_Grequest_complete");
    }
  }
  for (Entry* spare : spares_)
    warn_if_mpi_failed(PMPI_Request_free(&spare->handle), "MPI_Request_free");
}

Requests::Entry& Requests::insert(Entry entry) {
  const auto [place, added] = entries_.emplace(entry.handle, std::move(entry));
  if (!added) throw Error{GPUWIRE_ERR_UNSUPPORTED, "an error handler cannot make this request."};
  add_to_count(1);
  return place->second;
}

void Requests::erase(MPI_Request handle) {
  entries_.erase(handle);
  add_to_count(-1);
}

MPI_Request Requests::add(RequestPtr request, const ErrorTarget& target) {
  if (spares_.empty()) {
    MPI_Request handle = new_handle();
    spares_.push_back(&entries_.emplace(handle, Entry{handle}).first->second);
  }
  Entry& entry = *spares_.back();
  spares_.pop_back();
  entry.request = std::move(request);
  entry.target = target;
  ++ours_;
  add_to_count(1);
  return entry.handle;
}

MPI_Request Requests::add(Pooled<HostRecv> posted, const ErrorTarget& target) {
  MPI_Request handle = posted->handle();
  if (handle != MPI_REQUEST_NULL) {
    // Inside an error handler, the failed request may still have its entry but not its handle.
    if (const auto [place, added] = entries_.try_emplace(handle, Entry{handle, target}); added) {
      posted->expose();
      place->second.host = std::move(posted);
      place->second.host_is_active = true;
      add_to_count(1);
      return handle;
    }
  }
  return add(RequestPtr{std::move(posted)}, target);
}

void Requests::add_persistent(MPI_Request handle, const ErrorTarget& target,
                              std::function<RequestPtr()> start) {
  insert({.handle = handle,
          .target = target,
          .start = std::make_unique<std::function<RequestPtr()>>(std::move(start)),
          .persistent = true});
}

MPI_Request Requests::add_persistent(Pooled<HostRecv> recv, const ErrorTarget& target) {
  MPI_Request handle = recv->make_persistent();
  insert({.handle = handle, .target = target, .host = std::move(recv), .persistent = true});
  return handle;
}

void Requests::start(Entry& entry, Worker& worker) {
  if (!entry.persistent || entry.active() != nullptr)
    throw Error{GPUWIRE_ERR_ARGUMENT, "the request is active, or is not persistent."};
  RequestPtr request = entry.start ? (*entry.start)() : nullptr;  // A send may wait.
  const WorkerLock lock{worker};
  if (entry.host) entry.host->start(entry.handle);
  entry.request = std::move(request);
  entry.host_is_active = entry.host != nullptr;
  if (!entry.host || !entry.host->exposed()) ++ours_;
}

void Requests::deactivate(Entry& entry, MPI_Request& handle) {
  entry.request.reset();
  entry.host_is_active = false;
  entry.raised = MPI_SUCCESS;
  --ours_;
  if (entry.persistent) return;
  spares_.push_back(&entry);
  handle = MPI_REQUEST_NULL;
  add_to_count(-1);
}

int Requests::report(Entry& entry, MPI_Status* status, Failures& failures) {
  const Outcome& outcome = entry.active()->outcome();
  copy_status(outcome, status);
  if (!outcome.error) return MPI_SUCCESS;
  return entry.raised = entry.raised != MPI_SUCCESS ? failures.add_raised(entry.raised)
                                                    : failures.add(*outcome.error, entry.target);
}

int Requests::complete(Entry& entry, MPI_Request& handle, MPI_Status* status, Failures& failures) {
  if (!entry.host || !entry.host->exposed()) {
    const int code = report(entry, status, failures);
    deactivate(entry, handle);
    return code;
  }
  // The MPI may free the handle and then call the error handler, which may throw or get it again.
  auto node = entries_.extract(std::exchange(handle, MPI_REQUEST_NULL));
  add_to_count(-1);
  Entry& taken = node.mapped();
  const std::optional<Error>& error = taken.host->outcome().error;
  if (!taken.persistent && error && error->mpi_code() != MPI_SUCCESS) {
    taken.host->free();  // To complete it would call the error handler again.
  } else {
    handle = taken.host->complete();
  }
  const int code = report(taken, status, failures);
  if (handle == MPI_REQUEST_NULL) return code;
  taken.host_is_active = false;
  taken.raised = MPI_SUCCESS;
  entries_.insert(std::move(node));
  add_to_count(1);
  return code;
}

std::optional<Requests::Unfinished> Requests::on_completed(MPI_Request& handle, MPI_Request after,
                                                           const MPI_Status& status, bool failed) {
  Entry* entry = find(std::exchange(handle, after));
  if (entry == nullptr || !std::exchange(entry->host_is_active, false)) return std::nullopt;
  std::optional<Unfinished> rest;
  if (!entry->host->on_completed(status, failed))
    rest = {entry->host.get(), entry->target, nullptr};
  entry->raised = MPI_SUCCESS;
  if (after != MPI_REQUEST_NULL) return rest;
  if (rest) rest->owner = std::move(entry->host);
  erase(entry->handle);
  return rest;
}

void Requests::on_freed(MPI_Request& handle) {
  Entry* entry = find(std::exchange(handle, MPI_REQUEST_NULL));
  if (entry == nullptr) return;
  if (entry->host_is_active) {
    entry->host->on_completed(empty_status(), true);
    lost_.push_back(std::move(entry->host));
  }
  erase(entry->handle);
}

void Requests::free(MPI_Request& handle) {
  Entry& entry = *find(handle);
  if (entry.host_is_active && entry.host->exposed()) {
    entry.host->free();
    orphans_.push_back(*entry.host.release());
    erase(std::exchange(handle, MPI_REQUEST_NULL));
    return reap_orphans();
  }
  const bool persistent = entry.persistent;
  if (entry.active() != nullptr) {
    orphans_.push_back(entry.host ? *entry.host.release() : *entry.request.release());
    deactivate(entry, handle);
  }
  if (persistent) {
    erase(handle);
    warn_if_mpi_failed(PMPI_Request_free(&handle), "MPI_Request_free");
  }
  reap_orphans();
}

/// One at a time, in turn.
void Requests::reap_orphans() {
  while (!orphans_.empty() && orphans_.front().test()) Request::Delete{}(&orphans_.front());
  if (!orphans_.empty()) orphans_.push_back(orphans_.front());
}

}  // namespace gw::plugin
