#include "transport/outbox.hpp"

#include <list>
#include <mutex>

namespace gw {

Outbox::~Outbox() {
  // A message that nobody received stays with the MPI, which may still read its bytes.
  static std::mutex mutex;
  static auto& orphans = *new std::list<std::vector<std::byte>>;
  const std::lock_guard lock{mutex};
  for (size_t i = 0; i < busy_; ++i) {
    warn_if_mpi_failed(PMPI_Request_free(&letters_[i].request), "MPI_Request_free");
    orphans.push_back(std::move(letters_[i].bytes));
  }
}

void Outbox::send(Bytes bytes, int dest, int tag, MPI_Comm comm) {
  if (busy_ == letters_.size()) letters_.emplace_back();
  Letter& letter = letters_[busy_];
  letter.bytes.assign(bytes.begin(), bytes.end());
  GW_MPI(Isend, letter.bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, dest, tag, comm,
         &letter.request);
  ++busy_;
  if (test_request(letter.request)) --busy_;
  reap();
}

void Outbox::reap() {
  constexpr int kTestsPerCall = 2;
  for (int i = 0; i < kTestsPerCall && busy_ > 0; ++i) {
    next_ %= busy_;
    if (test_request(letters_[next_].request)) {
      std::swap(letters_[next_], letters_[--busy_]);
    } else {
      ++next_;
    }
  }
}

}  // namespace gw
