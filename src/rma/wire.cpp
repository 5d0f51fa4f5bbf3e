#include "rma/wire.hpp"

#include "collective/packed_type.hpp"

namespace gw {
namespace {

struct LayoutHeader {
  int64_t extent;
  uint64_t runs;
  uint64_t loops;
};

}  // namespace

size_t AccessHeader::fragment_size() const {
  return is_atomic() ? round_down(1 * MiB, bytes_in(MPI_Type_f2c(element))) : size;
}

void post_layout(ActiveMessages& am, int peer, const Layout& layout) {
  constexpr size_t kLongest = 8 * KiB;
  const LayoutHeader header{layout.extent(), layout.runs().size(), layout.loops().size()};
  for (Bytes rest :
       {bytes_of(header), std::as_bytes(layout.runs()), std::as_bytes(layout.loops())}) {
    for (size_t size = 0; (size = std::min(kLongest, rest.size())) > 0; rest = rest.subspan(size))
      am.post(peer, kLayoutAm, 0, rest.first(size));
  }
}

std::shared_ptr<const Layout> layout_from(Bytes bytes) {
  const auto header = take<LayoutHeader>(bytes);
  const auto layout = std::make_shared<Layout>();
  auto run = take<kernel::Run>(bytes);
  for (uint64_t i = 1; i < header.runs; ++i) {
    const auto next = take<kernel::Run>(bytes);
    layout->append(Layout::bytes(next.start - run.start), run.offset, 1);
    run = next;
  }
  for (uint64_t i = 0; i < header.loops; ++i) {
    const auto loop = take<kernel::Loop>(bytes);
    layout->repeat(loop.count, loop.stride);
  }
  layout->set_extent(header.extent);
  if (layout->size() == 0) throw_malformed("a layout");
  return layout;
}

void AccessTransfers::add_send(const Buffer& buffer) {
  Worker& worker = session_.worker;
  unstarted_.emplace_back(session_.selector(), worker, buffer, worker.peer(peer_), peer_, kNoTag,
                          SendOptions{.revocable = true});
}

void AccessTransfers::start_sends(WindowAm id, uint64_t access) {
  while (!unstarted_.empty()) {
    sends_.splice(sends_.end(), unstarted_, unstarted_.begin());
    session_.worker.am().post(peer_, id, access, bytes_of(sends_.back().envelope()));
    session_.worker.start(sends_.back());
  }
}

void AccessTransfers::receive(const Buffer& buffer, const Envelope& envelope) {
  session_.worker.start(
      receives_.emplace_back(session_.dispatcher, buffer, envelope, peer_, kNoTag));
}

bool AccessTransfers::reap(std::optional<Error>& error) {
  const auto has_ended = [&](const Transfer& transfer) {
    if (transfer.done() && !error) error = transfer.outcome().error;
    return transfer.done();
  };
  sends_.remove_if(has_ended);
  receives_.remove_if(has_ended);
  const std::optional<Departure>& departure = session_.worker.peer(peer_).departure;
  if (!error && departure && departure->is_final(session_.worker.last_poll()))
    error = departure->error;
  for (Send& send : sends_) {
    if (error && send.unmatched()) send.fail(*error);
  }
  return sends_.empty() && receives_.empty();
}

}  // namespace gw
