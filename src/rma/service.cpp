#include "rma/service.hpp"

#include "collective/packed_type.hpp"
#include "collective/reduce_op.hpp"
#include "layout/datatype.hpp"
#include "memory/staging.hpp"

namespace gw {

Service::Service(Session& session, int origin, const AccessHeader& header, Buffer target,
                 std::optional<Error> error)
    : session_{session},
      origin_{origin},
      header_{header},
      op_{MPI_Op_f2c(header.op)},
      element_{MPI_Type_f2c(header.element)},
      target_{std::move(target)},
      transfers_{session, origin},
      error_{std::move(error)} {}

void Service::receive(const Buffer& buffer) {
  transfers_.receive(buffer, operands_.front());
  operands_.pop_front();
}

bool Service::load() {
  if (operands_.size() < (compares() ? 2 : op_ != MPI_NO_OP ? 1 : 0)) return false;
  fragment_ = target_.part(offset_, std::min(header_.fragment_size(), header_.size - offset_));
  if (header_.fetches != 0) transfers_.add_send(fragment_);
  transfers_.start_sends(kResultAm, header_.id);
  if (combines() && !load_for_gpu()) load_for_cpu();
  return true;
}

bool Service::load_for_gpu() {
  const auto op = reduce_op_of(op_, element_);
  if (!op || kernel::is_padded(op->data_type) || !target_.gpu->has_kernels()) return false;
  const size_t size = fragment_.range.size;
  const size_t wanted = round_up(size, sizeof(kernel::Wide)) * (fragment_.layout ? 2 : 1);
  if (!scratch_) error_of([&] { scratch_.emplace(session_, *target_.gpu, wanted); });
  if (!scratch_ || scratch_->buffer.range.size < wanted) {
    scratch_.reset();
    return false;
  }
  receive(scratch_->buffer.part(0, size));
  if (fragment_.layout)
    copied_ = copy_out(fragment_, 0, scratch_->buffer.range.part(wanted / 2, size),
                       GPUWIRE_MEMORY_DEVICE);
  return true;
}

Buffer Service::host_array(size_t index) {
  const size_t count = fragment_.range.size / bytes_in(element_);
  const size_t size = count * extent_of(element_);
  on_host_.resize(3 * size);
  return host_buffer(&on_host_[index * size], count, datatype_of(element_));
}

void Service::load_for_cpu() {
  if (!compares()) {
    warn_once("accumulate",
              "an accumulate copies GPU data through the host, for want of GPU scratch "
              "or of this operation on the GPU. Use a pair that docs/collectives.md lists.");
  }
  receive(host_array(0));
  if (compares()) receive(host_array(2));
}

void Service::combine_on_cpu() {
  Worker& worker = session_.worker;
  const Buffer operand = host_array(0);
  const Buffer value = host_array(1);
  download(fragment_, value, worker.runtime->pools, worker.settings);
  if (!compares()) {
    GW_MPI(Reduce_local, operand.range.data, value.range.data,
           static_cast<int>(value.range.size / bytes_in(element_)), element_, op_);
  } else if (std::memcmp(value.range.data, host_array(2).range.data, value.range.size) != 0) {
    return;
  }
  upload(fragment_, compares() ? operand : value, worker.runtime->pools, worker.settings);
}

void Service::combine() {
  if (op_ == MPI_NO_OP) return;
  if (!combines()) return receive(fragment_);
  if (!scratch_) return combine_on_cpu();
  const size_t size = fragment_.range.size;
  std::byte* operand = scratch_->buffer.range.data;
  std::byte* value =
      fragment_.layout ? operand + round_up(size, sizeof(kernel::Wide)) : fragment_.range.data;
  copied_ = target_.gpu->reduce(
      {{}, {value}, {value, operand}, size, 1, 2, *reduce_op_of(op_, element_)});
}

bool Service::try_step() {
  const size_t size = fragment_.range.size;
  if (step_ == Step::load && !load()) return false;
  if (step_ == Step::combine) combine();
  if (step_ == Step::store && scratch_ && fragment_.layout) {
    copied_ = copy_in(fragment_, 0,
                      {scratch_->buffer.range.data + round_up(size, sizeof(kernel::Wide)), size},
                      GPUWIRE_MEMORY_DEVICE);
  }
  if (step_ == Step::next) offset_ += size;
  step_ = step_ == Step::next ? Step::load : static_cast<Step>(static_cast<int>(step_) + 1);
  return true;
}

bool Service::advance() noexcept {
  for (bool goes_on = true; goes_on;) {
    const auto failure = error_of([&] {
      bool at_rest = transfers_.reap(error_);
      if (const Event event = std::exchange(copied_, {}); !event.passed()) {
        copied_ = event;
        at_rest = false;
      }
      if (at_rest && (error_ || offset_ == header_.size)) step_ = Step::done;
      goes_on = at_rest && step_ != Step::done && try_step();
    });
    if (!error_) error_ = failure;
  }
  if (step_ != Step::done) return false;
  session_.worker.am().post(origin_, kAccessDoneAm, header_.id,
                            error_ ? text_of(*error_) : Bytes{});
  return true;
}

}  // namespace gw
