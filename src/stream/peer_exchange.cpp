#include "stream/peer_exchange.hpp"

namespace gw {
namespace {

constexpr size_t kReadSize = 256;

struct Offer {
  uint64_t address = 0;  ///< 0 if there is nothing to read.
  PackedKey key{};
};

struct Read {
  int rank = 0;
  std::unique_ptr<RemoteKey> key;
  Completion completion;
};

}  // namespace

PackedKey packed_key(const MemHandle& handle) {
  const std::vector<std::byte> bytes = handle.pack();
  PackedKey key{};
  std::copy_n(bytes.begin(), std::min(bytes.size(), key.size()), key.begin());
  return key;
}

void PeerExchange::await(const std::function<bool()>& done) const {
  poll_until(worker_, [&] {
    const auto held = proxy_.lock();
    proxy_.poll_all();
    return done();
  });
}

void PeerExchange::barrier() const {
  MPI_Request everyone = MPI_REQUEST_NULL;
  GW_MPI(Ibarrier, comm_, &everyone);
  await([&] { return test_request(everyone); });
}

void PeerExchange::try_reads(Transport& transport, const Local& memory,
                             std::map<int, bool>& reached) const {
  Offer own;
  if (memory.handle != nullptr && transport.caps().get) {
    own.key = packed_key(*memory.handle);
    own.address = memory.range.begin() + kReadSize;
  }
  std::map<int, Offer> offers;
  for (const auto& entry : reached) offers[entry.first] = own;
  offers = swap(offers);

  std::list<Read> reads;
  for (const auto& entry : offers) {
    if (own.address == 0 || entry.second.address == 0) continue;
    const auto held = proxy_.lock();
    Read& read = reads.emplace_back();
    read.rank = entry.first;
    const auto refusal = error_of([&] {
      read.key = transport.unpack(entry.second.key);
      transport.endpoint(read.rank).get(
          {memory.range.part(0, kReadSize), memory.kind, memory.gpu, memory.handle},
          {read.key.get(), entry.second.address}, read.completion);
    });
    if (refusal) reads.pop_back();
  }
  await([&] {
    std::erase_if(reads, [&](const Read& read) {
      bool& done = reached[read.rank];
      return error_of([&] { done = read.completion.done(); }) || done;
    });
    return reads.empty();
  });
  for (const auto& [rank, theirs] : swap(reached)) reached[rank] = reached[rank] && theirs;
}

}  // namespace gw
