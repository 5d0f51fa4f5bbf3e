#pragma once

#include <deque>

#include "collective/scratch.hpp"
#include "rma/wire.hpp"

namespace gw {

/// The target's part in an Access that the endpoint cannot do alone. Needs the lock.
class Service {
 public:
  /// With an `error`, it only tells the origin.
  Service(Session& session, int origin, const AccessHeader& header, Buffer target,
          std::optional<Error> error);

  void on_operand(const Envelope& envelope) { operands_.push_back(envelope); }
  /// True once it has told the origin that it is over.
  bool advance() noexcept;

 private:
  /// The steps for one fragment. Each starts once the one before has ended.
  enum class Step : uint8_t { load, combine, store, next, done };

  bool try_step();
  bool load();
  bool load_for_gpu();
  void load_for_cpu();
  void combine();
  void combine_on_cpu();
  void receive(const Buffer& buffer);
  bool combines() const { return op_ != MPI_NO_OP && (op_ != MPI_REPLACE || compares()); }
  bool compares() const { return header_.kind == AccessKind::compare_and_swap; }
  /// One of the three arrays in `on_host_`.
  Buffer host_array(size_t index);

  Session& session_;
  int origin_;
  AccessHeader header_;
  MPI_Op op_;
  MPI_Datatype element_;
  Buffer target_;
  Buffer fragment_;
  size_t offset_ = 0;
  Step step_ = Step::load;
  std::deque<Envelope> operands_;
  AccessTransfers transfers_;
  Event copied_;
  std::optional<Scratch> scratch_;  ///< The operand, and then the fragment if it is strided.
  std::vector<std::byte> on_host_;  ///< The operand, the fragment, and what to compare it with.
  std::optional<Error> error_;
};

}  // namespace gw
