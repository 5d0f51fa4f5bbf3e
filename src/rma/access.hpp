#pragma once

#include "rma/wire.hpp"

namespace gw {

/// A one-sided call on a peer's GPU memory, at its origin. A put or a get is the endpoint's own
/// where that reaches both buffers; otherwise the target takes part. Needs the lock.
class Access {
 public:
  struct Params {
    AccessKind kind;
    int peer;
    Region region;
    Buffer target;  ///< Only its range and its layout.
    // Each of these is empty, or has as many bytes as the target.
    Buffer operand{};
    Buffer compare{};
    Buffer result{};
    MPI_Op op = MPI_REPLACE;
    MPI_Datatype element = MPI_BYTE;
  };

  /// Starts it. If this throws, it has had no effect.
  Access(Session& session, uint64_t id, Params params);

  const Params& params() const { return params_; }
  void on_result(const Envelope& envelope);
  void on_target_done(const std::optional<Error>& error);
  /// True once the access is over at both ends.
  bool advance() noexcept;
  bool done() const { return done_; }
  const std::optional<Error>& error() const { return error_; }

 private:
  const Buffer& own() const {
    return params_.kind == AccessKind::put ? params_.operand : params_.result;
  }
  bool try_endpoint();
  bool start_on_ipc(const Remote& remote);
  bool start_on_network(const Remote& remote);
  bool poll_endpoint();
  void ask_target();

  Session& session_;
  Params params_;
  AccessHeader header_;
  std::optional<TransportId> transport_;  ///< Set while the endpoint does it.
  MemRef registration_;
  Completion completion_;
  AccessTransfers transfers_;
  size_t fetched_ = 0;
  bool awaits_target_ = false;
  bool done_ = false;
  std::optional<Error> error_;
};

}  // namespace gw
