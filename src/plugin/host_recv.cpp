#include "plugin/host_recv.hpp"

namespace gw::plugin {
namespace {

/// Without a text, since the MPI would print none.
Error truncation() { return Error{GPUWIRE_ERR_TRUNCATED, ""}; }

}  // namespace

HostRecv::HostRecv(HostReceives& all, HostBuffer buffer, const Address& from)
    : Request{all.matcher_.worker()}, all_{all}, buffer_{std::move(buffer)}, from_{from} {}

HostRecv::~HostRecv() {
  if (request_ == MPI_REQUEST_NULL && !in_mpi()) return;
  error_of([&] {
    cancel();
    if (in_mpi()) request_ = all_.freed_.release(*this);
    // The MPI must not write to head_ later.
    for (int done = arrived_ || !buffer_.is_short() ? 1 : 0; done == 0;)
      pass_on(PMPI_Request_get_status(request_, &done, MPI_STATUS_IGNORE));
  });
  if (!exposed_) warn_if_mpi_failed(PMPI_Request_free(&request_), "MPI_Request_free");
}

int HostRecv::land(const auto& receive) {
  const Typed landing = buffer_.landing(head_, from_);
  return receive(pointer_to(address_of(landing.origin)), static_cast<WidestCount>(landing.count),
                 landing.type);
}

void HostRecv::watch() {
  all_.unseen_.push_back(*this);
  if (all_.envelopes_seen_) worker().mark_busy();
}

void HostRecv::receive_in_mpi() {
  buffer_.read_head(head_);
  MPI_Status status{};
  const int code = land([&](void* data, WidestCount count, MPI_Datatype type) {
    return GW_COUNTED(Recv)(data, count, type, from_.rank, from_.tag, from_.comm, &status);
  });
  on_complete(status, code);
}

bool HostRecv::accept_probed() {
  ProbedMessages& probed = all_.matcher_.probed();
  const auto found = probed.any() ? probed.take(from_.rank, from_.tag, from_.comm) : std::nullopt;
  if (found) accept(*found);
  return found.has_value();
}

void HostRecv::post() {
  if (accept_probed()) return;
  buffer_.read_head(head_);
  pass_on(land([&](void* data, WidestCount count, MPI_Datatype type) {
    return GW_COUNTED(Irecv)(data, count, type, from_.rank, from_.tag, from_.comm, &request_);
  }));
  watch();
}

void HostRecv::accept(Probed probed) {
  if (probed.message == MPI_MESSAGE_NULL) {
    arrived_ = true;
    outcome_.peer = probed.status.MPI_SOURCE;
    outcome_.tag = probed.status.MPI_TAG;
    outcome_.size = probed.bytes.size();
    return on_short_message(probed.bytes, false);
  }
  buffer_.read_head(head_);
  pass_on(land([&](void* data, WidestCount count, MPI_Datatype type) {
    return GW_COUNTED(Imrecv)(data, count, type, &probed.message, &request_);
  }));
  watch();
}

MPI_Request HostRecv::make_persistent() {
  return init_receive(buffer_.landing(head_, from_), from_);
}

void HostRecv::start(MPI_Request persistent) {
  restart();
  arrived_ = cancelling_ = exposed_ = persistent_ = false;
  if (accept_probed()) return;
  buffer_.read_head(head_);
  pass_on(PMPI_Start(&persistent));
  request_ = persistent;
  persistent_ = true;
  expose();
  watch();
}

/// Only the first call reaches the MPI: Open MPI crashes on a second.
void HostRecv::cancel() {
  if (arrived_ || std::exchange(cancelling_, true)) return;
  if (in_mpi()) return all_.freed_.cancel(*this);
  if (request_ != MPI_REQUEST_NULL) pass_on(PMPI_Cancel(&request_));
}

void HostRecv::free() {
  exposed_ = false;
  if (arrived_) return free_if_persistent(request_);
  ListNode<HostRecv>::unlink();  // The program may free the buffer without telling us.
  all_.freed_.add(std::exchange(request_, MPI_REQUEST_NULL), *this);
  all_.any_freed_.store(true, std::memory_order_relaxed);
}

/// MPICH's MPI_Request_get_status would raise the error of a persistent request on MPI_COMM_WORLD,
/// where its tests raise it on the request's communicator. They keep such a request, so one may
/// complete it as soon as the program's own calls no longer go to the MPI.
bool HostRecv::may_test() const {
#ifndef OPEN_MPI
  if (persistent_ && all_.envelopes_seen_) return true;
#endif
  return !exposed_;
}

/// Leaves the program its handle.
void HostRecv::look() {
  int done = 0;
  MPI_Status status{};
  const int code = may_test() ? PMPI_Test(&request_, &done, &status)
                              : PMPI_Request_get_status(request_, &done, &status);
  if (done != 0 || code != MPI_SUCCESS) on_complete(status, code);
}

/// Any call of any thread may come here, so this must not call the error handler of a failed
/// receive. MPI_Test would, and so would MPICH's MPI_Request_get_status. Therefore those are
/// called only once the bytes look like an envelope.
void HostRecv::look_for_envelope() {
#ifdef OPEN_MPI
  if (exposed_) return look();
  int done = 0;
  GW_MPI(Request_get_status, request_, &done, MPI_STATUS_IGNORE);
  if (done == 0) return;
  ListNode<HostRecv>::unlink();
#endif
  HostBuffer::Head landed = head_;
  if (!buffer_.is_short()) buffer_.read_head(landed);
  if (envelope_in(landed, all_.matcher_.magic())) look();
}

void HostRecv::withdraw(const Error& why) {
  all_.envelopes_seen_ = true;  // The MPI's status no longer tells all.
  cancel();
  while (!arrived_) look();
  if (!std::exchange(outcome_.cancelled, false)) return;
  outcome_.error = why;
  outcome_.peer = from_.rank == MPI_ANY_SOURCE ? GPUWIRE_ANY_SOURCE : from_.rank;
  outcome_.tag = from_.tag == MPI_ANY_TAG ? GPUWIRE_ANY_TAG : from_.tag;
}

MPI_Request HostRecv::complete() {
  exposed_ = false;
  MPI_Request request = std::exchange(request_, MPI_REQUEST_NULL);
  if (const int code = PMPI_Wait(&request, MPI_STATUS_IGNORE); code != MPI_SUCCESS)
    outcome_.error = raised_error(code);
  return request;
}

bool HostRecv::on_completed(const MPI_Status& status, bool failed) {
  exposed_ = false;
  request_ = MPI_REQUEST_NULL;
  if (!arrived_) on_arrival(status, failed);
  // Open MPI's MPI_Testall and MPI_Testany, which stand in for its waits, overlook the error of a
  // persistent request.
  if (!failed && !recv_ && outcome_.size > buffer_.size()) outcome_.error = truncation();
  return failed || (!recv_ && !outcome_.error);
}

void HostRecv::on_complete(const MPI_Status& status, int code) {
  on_arrival(status, code != MPI_SUCCESS);
  if (code != MPI_SUCCESS) outcome_.error = raised_error(code);
}

void HostRecv::on_arrival(const MPI_Status& status, bool failed) {
  arrived_ = true;
  ListNode<HostRecv>::unlink();
  try {
    outcome_.cancelled = cancelling_ && was_cancelled(status);
    if (outcome_.cancelled) return finish();
    outcome_.peer = status.MPI_SOURCE;
    outcome_.tag = status.MPI_TAG;
    outcome_.size = byte_count(status);
    if (buffer_.is_short()) return on_short_message(head_, failed);
    if (outcome_.size != sizeof(Envelope) || failed) return finish();
    HostBuffer::Head envelope;
    buffer_.read_head(envelope);
    if (!envelope_in(envelope, all_.matcher_.magic())) return finish();
    buffer_.write_head(head_, head_.size());
    on_short_message(envelope, failed);
  } catch (const Error& error) {
    outcome_.error = error;
    finish();
  }
}

/// For a message that is not in the buffer.
void HostRecv::on_short_message(const HostBuffer::Head& message, bool failed) {
  const auto envelope = outcome_.size == message.size() && !failed
                            ? envelope_in(message, all_.matcher_.magic())
                            : std::nullopt;
  if (envelope) {
    const WorkerLock lock{worker()};
    all_.envelopes_seen_ = true;
    recv_ = all_.matcher_.receive(buffer_.whole(), *envelope, outcome_.peer, outcome_.tag);
    return;
  }
  buffer_.write_head(message, outcome_.size);
  if (outcome_.size > buffer_.size() && outcome_.size <= message.size() && !failed) {
#ifndef OPEN_MPI  // Whose status tells the size of the whole message.
    outcome_.size = buffer_.size();
#endif
    outcome_.error = truncation();
  }
  finish();
}

bool HostRecv::try_finish() {
  if (!arrived_ && request_ != MPI_REQUEST_NULL) look();
  if (!recv_ || !recv_->done()) return arrived_ && !recv_;
  outcome_ = recv_->outcome();
  recv_.reset();
  return true;
}

HostReceives::HostReceives(Matcher& matcher) : matcher_{matcher} { matcher.worker().attach(*this); }

bool HostReceives::busy() const {
  return envelopes_seen_ && (!seen_.empty() || !unseen_.empty() || freed_.size() > 0);
}

void HostReceives::test_freed() {
  freed_.test_all();
  any_freed_.store(freed_.size() > 0, std::memory_order_relaxed);
}

/// Messages mostly come in order, so the oldest receive is looked at every time.
void HostReceives::look_at_next(size_t count) {
  for (HostRecv* oldest = nullptr; !seen_.empty() && oldest != &seen_.front();) {
    oldest = &seen_.front();
    oldest->look_for_envelope();
  }
  if (unseen_.empty()) unseen_.take_all(seen_);
  for (; count > 0 && !unseen_.empty(); --count) {
    HostRecv& recv = unseen_.front();
    seen_.push_back(recv);
    recv.look_for_envelope();
  }
}

void HostReceives::close() {
  closed_ = true;
  test_freed();
  if (!matcher_.envelopes_announced()) return;
  for (const List<HostRecv>* list : {&seen_, &unseen_})
    list->for_each([](HostRecv& recv) { recv.look_for_envelope(); });
}

void HostReceives::progress(Clock::time_point now) {
  if (closed_) return;
  if (freed_.size() > 0) freed_.poll();
  if (seen_.empty() && unseen_.empty()) return;
  if (envelopes_seen_) {
    look_at_next(4);
  } else if (matcher_.envelopes_announced() && first_envelope_check_.due(now)) {
    look_at_next(256);
  }
  if (matcher_.worker().departed().empty() || !departure_check_.due(now)) return;
  for (const List<HostRecv>* list : {&seen_, &unseen_}) {
    list->for_each([&](HostRecv& recv) {
      if (const Error* why = matcher_.departure_of(recv.from_, now)) recv.withdraw(*why);
    });
  }
}

void HostReceives::describe(std::vector<std::string>& lines) const {
  for (const List<HostRecv>* list : {&seen_, &unseen_}) {
    list->for_each([&](const HostRecv& recv) {
      lines.push_back(unmatched_text(recv.from_, recv.buffer_.size()));
    });
  }
}

}  // namespace gw::plugin
