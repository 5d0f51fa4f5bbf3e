#include "p2p/posted_recv.hpp"

#include <climits>

#include "core/staged_call.hpp"

namespace gw {

PostedRecv::PostedRecv(Matcher& matcher, const Buffer& buffer, const Landing& landing)
    : Request{matcher.worker()}, matcher_{matcher}, buffer_{buffer}, landing_{landing} {
  if (landing.in_place) {
    copy_out(buffer_, 0, {head_.data(), sizeof(Envelope)});
  } else {
    bounce_size_ = std::bit_ceil(std::max(landing.largest_plain, head_.size()));
  }
}

PostedRecv::~PostedRecv() {
  if (in_mpi())
    error_of([&] { withdraw(Error{GPUWIRE_ERR_ARGUMENT, "the receive was dropped."}); });
}

std::byte* PostedRecv::bounce() {
  if (bounce_size_ <= head_.size()) return head_.data();
  if (bounce_size_ <= MemoryPool::kLargest) {
    if (small_.data() == nullptr) small_ = {worker().pool, bounce_size_};
    return small_.data();
  }
  if (large_.data() == nullptr) large_ = BounceBuffer{bounce_size_};
  return large_.data();
}

template <class Receiver>
int PostedRecv::land(const Receiver& receive) {
  if (landing_.in_place)
    return receive(buffer_.range.data, static_cast<int>(landing_.largest_plain), MPI_BYTE);
  if (bounce_size_ <= INT_MAX) return receive(bounce(), static_cast<int>(bounce_size_), MPI_BYTE);
  MPI_Datatype gibibyte = MPI_DATATYPE_NULL;
  GW_MPI(Type_contiguous, GiB, MPI_BYTE, &gibibyte);
  return receive(bounce(), static_cast<int>(bounce_size_ / GiB), OwnedType{gibibyte}.get());
}

void PostedRecv::track(MPI_Request request) {
  matcher_.posted_.add(request, *this);
  if (buffer_.gpu != nullptr)
    matcher_.most_on_gpu_ = std::max(matcher_.most_on_gpu_, ++matcher_.posted_on_gpu_);
  worker().mark_busy();
}

void PostedRecv::post(const Address& from) {
  from_ = from;
  ProbedMessages& probed = matcher_.probed();
  if (const auto found = probed.any() ? probed.take(from.rank, from.tag, from.comm) : std::nullopt)
    return accept(*found);
  MPI_Request request = MPI_REQUEST_NULL;
  pass_on(land([&](void* data, int count, MPI_Datatype type) {
    return PMPI_Irecv(data, count, type, from.rank, from.tag, from.comm, &request);
  }));
  track(request);
}

void PostedRecv::accept(Probed probed) {
  if (probed.message == MPI_MESSAGE_NULL) {
    landing_.in_place = false;
    bounce_size_ = head_.size();
    std::copy(probed.bytes.begin(), probed.bytes.end(), head_.begin());
    return on_arrival(probed.status, MPI_SUCCESS);
  }
  MPI_Request request = MPI_REQUEST_NULL;
  pass_on(land([&](void* data, int count, MPI_Datatype type) {
    return PMPI_Imrecv(data, count, type, &probed.message, &request);
  }));
  track(request);
}

void PostedRecv::on_complete(const MPI_Status& status, int code) {
  if (buffer_.gpu != nullptr && --matcher_.posted_on_gpu_ == 0) matcher_.most_on_gpu_ = 0;
  outcome_.cancelled = code == MPI_SUCCESS && cancelling_ && was_cancelled(status);
  if (outcome_.cancelled) return finish();
  on_arrival(status, code);
}

void PostedRecv::on_arrival(const MPI_Status& status, int code) {
  if (landing_.matched != nullptr) ++*landing_.matched;
  outcome_.peer = status.MPI_SOURCE;
  outcome_.tag = status.MPI_TAG;
  try {
    outcome_.size = byte_count(status);
    pass_on(code);
    on_message(outcome_.size);
  } catch (const Error& error) {
    outcome_.error = error;
  }
  if (!recv_) finish();
}

void PostedRecv::on_message(size_t size) {
  const bool in_place = landing_.in_place;
  std::optional<Envelope> envelope;
  if (size == sizeof(Envelope)) {
    std::array<std::byte, sizeof(Envelope)> landed;
    if (in_place) copy_out(buffer_, 0, {landed.data(), landed.size()});
    envelope = envelope_in({in_place ? landed.data() : bounce(), size}, matcher_.magic_);
  }
  if (envelope && in_place)
    copy_in(buffer_, 0, {head_.data(), sizeof(Envelope)}, GPUWIRE_MEMORY_PAGEABLE);

  if (!envelope) {
    if (large_.data() != nullptr) large_.note_written(size);
    if (in_place || (buffer_.gpu == nullptr && size <= buffer_.range.size)) {
      if (!in_place && size > 0) copy_in(buffer_, 0, {bounce(), size}, GPUWIRE_MEMORY_PAGEABLE);
      if (landing_.matched != nullptr) worker().counters.received[GPUWIRE_PATH_EAGER].add(size);
      return;
    }
  }
  if (envelope) {
    recv_ = matcher_.receive(buffer_, *envelope, outcome_.peer, outcome_.tag);
    return;
  }
  staged_ = landing_.call != nullptr && size > worker().settings.eager_limit;
  recv_ = worker().make<Recv>(matcher_.dispatcher_, buffer_, Bytes{bounce(), size}, outcome_.peer,
                              outcome_.tag);
  worker().start(*recv_);
}

void PostedRecv::cancel() {
  cancelling_ = true;
  if (in_mpi()) matcher_.posted_.cancel(*this);
}

void PostedRecv::withdraw(const Error& why) {
  cancel();
  while (in_mpi()) matcher_.posted_.test(*this);
  if (!std::exchange(outcome_.cancelled, false)) return;
  outcome_.error = why;
  outcome_.peer = from_.rank == MPI_ANY_SOURCE ? GPUWIRE_ANY_SOURCE : from_.rank;
  outcome_.tag = from_.tag == MPI_ANY_TAG ? GPUWIRE_ANY_TAG : from_.tag;
}

std::string PostedRecv::description() const { return unmatched_text(from_, buffer_.range.size); }

/// The copies of a burst are better served by one launch.
void PostedRecv::on_wait() {
  if (!std::exchange(has_waited_, true) && buffer_.gpu != nullptr &&
      matcher_.expected_copies() == 0 && !worker().in_host_function())
    buffer_.gpu->expect_copy(buffer_.range.size);
}

bool PostedRecv::try_finish() {
  if (in_mpi() && !matcher_.posted_.test(*this)) {
    on_wait();
    return false;
  }
  if (!recv_) return true;
  if (!recv_->done()) return false;
  outcome_ = recv_->outcome();
  recv_.reset();
  if (staged_ && !outcome_.error)
    report_staged(worker(), {landing_.call, StagedCall::host_sender}, outcome_.size);
  return true;
}

}  // namespace gw
