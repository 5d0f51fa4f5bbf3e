#include "transport/host_mpi/host_mpi.hpp"

namespace gw {
namespace {

class HostMpi final : public Transport {
 public:
  explicit HostMpi(MPI_Comm comm) : comm_{comm} {}

  bool needs_region(gpuwire_memory, bool) const override { return false; }

  void receive(Piece& piece, Ticket&) override {
    GW_MPI(Irecv, piece.range.data, static_cast<int>(piece.range.size), MPI_BYTE, piece.peer,
           tag_of(piece), comm_, &piece.request);
  }

  void send(Piece& piece, const Ticket&) override {
    GW_MPI(Isend, piece.range.data, static_cast<int>(piece.range.size), MPI_BYTE, piece.peer,
           tag_of(piece), comm_, &piece.request);
  }

  void cancel(Piece& piece) override { GW_MPI(Cancel, &piece.request); }
  bool test(Piece& piece) override { return test_request(piece.request); }

 private:
  int tag_of(const Piece& piece) const {
    return Control::kFirstFreeTag + static_cast<int>(piece.id % tags_);
  }

  MPI_Comm comm_;
  uint32_t tags_ = static_cast<uint32_t>(max_tag() - Control::kFirstFreeTag);
};

}  // namespace

std::unique_ptr<Transport> open_host_mpi(Control& control) {
  return std::make_unique<HostMpi>(control.comm().get());
}

}  // namespace gw
