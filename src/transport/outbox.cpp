#include "transport/outbox.hpp"

#include <algorithm>
#include <list>
#include <mutex>

namespace gw {
namespace {

void keep_for_ever(std::vector<std::byte> bytes) {
  static std::mutex mutex;
  static auto& kept = *new std::list<std::vector<std::byte>>;
  const std::lock_guard lock{mutex};
  kept.push_back(std::move(bytes));
}

}  // namespace

Outbox::~Outbox() {
  // A message that nobody received stays with the MPI, which may still read its bytes.
  for (size_t i = 0; i < busy_; ++i) {
    warn_if_mpi_failed(PMPI_Request_free(&letters_[i].request), "MPI_Request_free");
    keep_for_ever(std::move(letters_[i].bytes));
  }
}

void Outbox::send(Bytes bytes, int dest, int tag, MPI_Comm comm) {
  if (busy_ == letters_.size()) letters_.emplace_back();
  Letter& letter = letters_[busy_];
  letter.dest = dest;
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

bool Outbox::holds_any_for(int dest) const {
  const std::span in_flight{letters_.data(), busy_};
  return std::any_of(in_flight.begin(), in_flight.end(),
                     [&](const Letter& l) { return l.dest == dest; });
}

}  // namespace gw
