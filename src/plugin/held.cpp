#include "plugin/held.hpp"

#include <algorithm>

#include "plugin/operation.hpp"

namespace gw::plugin {

std::deque<Held>::iterator HeldMessages::find(int source, int tag, MPI_Comm comm) {
  return std::find_if(queue_.begin(), queue_.end(), [&](const Held& held) {
    return held.comm == comm && (source == MPI_ANY_SOURCE || source == held.status.MPI_SOURCE) &&
           (tag == MPI_ANY_TAG || tag == held.status.MPI_TAG);
  });
}

MPI_Status HeldMessages::true_status(Held& held) const {
  MPI_Status status = held.status;
  if (byte_count(status) != sizeof(Offer)) return status;
  if (held.message != MPI_MESSAGE_NULL) {
    pass_on(
        PMPI_Mrecv(held.bytes.data(), sizeof(Offer), MPI_BYTE, &held.message, MPI_STATUS_IGNORE));
  }
  if (const auto offer = offer_in(held.bytes, magic_)) set_byte_count(status, offer->size);
  return status;
}

std::optional<MPI_Status> HeldMessages::probe(int source, int tag, MPI_Comm comm) {
  if (const auto held = find(source, tag, comm); held != queue_.end()) return true_status(*held);
  int found = 0;
  MPI_Status seen{};
  pass_on(PMPI_Iprobe(source, tag, comm, &found, &seen));
  if (found == 0) return std::nullopt;
  if (byte_count(seen) != sizeof(Offer)) return seen;
  for (;;) {
    Held next{comm, {}, MPI_MESSAGE_NULL};
    pass_on(PMPI_Improbe(seen.MPI_SOURCE, MPI_ANY_TAG, comm, &found, &next.message, &next.status));
    if (found == 0) return std::nullopt;  // Its sender has cancelled it.
    queue_.push_back(next);
    recount();
    if (next.status.MPI_TAG == seen.MPI_TAG) return true_status(queue_.back());
  }
}

std::optional<Held> HeldMessages::take(int source, int tag, MPI_Comm comm) {
  const auto found = find(source, tag, comm);
  if (found == queue_.end()) return std::nullopt;
  const Held held = *found;
  queue_.erase(found);
  recount();
  return held;
}

bool HeldMessages::match(int source, int tag, MPI_Comm comm, const Communicator& self,
                         MPI_Message& handle, MPI_Status& status) {
  std::optional<Held> held = take(source, tag, comm);
  if (!held) {
    int found = 0;
    held = Held{comm, {}, MPI_MESSAGE_NULL};
    pass_on(PMPI_Improbe(source, tag, comm, &found, &held->message, &held->status));
    if (found == 0) return false;
  }
  status = true_status(*held);
  handle = held->message;
  if (handle != MPI_MESSAGE_NULL) return true;
  // The real handle went with the bytes, so an empty message to ourselves supplies another.
  MPI_Request sent = MPI_REQUEST_NULL;
  GW_MPI(Isend, nullptr, 0, MPI_BYTE, self.rank(), 0, self.get(), &sent);
  GW_MPI(Request_free, &sent);
  GW_MPI(Mprobe, self.rank(), 0, self.get(), &handle, MPI_STATUS_IGNORE);
  matched_.emplace(handle, *held);
  recount();
  return true;
}

std::optional<Held> HeldMessages::redeem(MPI_Message& handle) {
  const auto entry = matched_.extract(handle);
  if (!entry) return std::nullopt;
  recount();
  GW_MPI(Mrecv, nullptr, 0, MPI_BYTE, &handle, MPI_STATUS_IGNORE);
  return entry.mapped();
}

}  // namespace gw::plugin
