#include "transport/mapped/mapped_transport.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace gw {

class MappedTransport::Export final : public Region {
 public:
  Export(MappedTransport& owner, const Exposure& exposure)
      : owner_{owner},
        base_{exposure.range.begin()},
        start_{++owner.last_region_, 0, exposure.gpu != nullptr ? exposure.gpu->identity() : 0,
               owner.key_of(exposure)} {}
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;

  ~Export() override {
    const auto error = error_of([&] {
      for (const int peer : peers_) {
        owner_.control_.post(peer, owner_.topic_, Notice{Notice::close_region, start_.region});
        ++owner_.unconfirmed_;
      }
    });
    if (error) log(LogLevel::warn, error->what());
  }

  Destination destination_of(int peer, Range range) {
    peers_.insert(peer);
    Destination destination = start_;
    destination.offset = range.begin() - base_;
    return destination;
  }

 private:
  MappedTransport& owner_;
  uintptr_t base_;
  Destination start_;
  std::set<int> peers_;
};

MappedTransport::MappedTransport(TransportId id, Control& control, Counters& counters)
    : topic_{topic_of(id)}, control_{control}, counters_{counters} {
  control.listen(topic_, [this](int peer, Bytes bytes) { on_notice(peer, take<Notice>(bytes)); });
}

std::unique_ptr<Region> MappedTransport::register_range(const Exposure& exposure) {
  return std::make_unique<Export>(*this, exposure);
}

MappedTransport::Destination MappedTransport::door_to(Region& region, int peer, Range range) {
  return static_cast<Export&>(region).destination_of(peer, range);
}

void MappedTransport::receive(Piece& piece, Ticket& ticket) {
  ticket.set(piece.region != nullptr
                 ? door_to(*piece.region, piece.peer, piece.range)
                 : Destination{0, piece.range.begin(), address_of(piece.gpu), {}});
  piece.pending = 1;
  expected_[piece.id] = &piece;
}

void MappedTransport::send(Piece& piece, const Ticket& ticket) {
  const auto destination = ticket.get<Destination>();
  piece.sending = true;
  piece.fence =
      copy(piece, resolve(piece.peer, piece.gpu, destination, piece.range.size), destination);
}

std::byte* MappedTransport::resolve(int peer, Gpu* gpu, const Destination& destination,
                                    size_t size) {
  if (destination.region == 0 && topic_ == topic_of(TransportId::ipc) &&
      peer == control_.comm().rank())
    return pointer_to(destination.offset);
  const std::tuple name{peer, destination.region, gpu};
  auto found = mappings_.find(name);
  if (found == mappings_.end()) {
    found = mappings_.emplace(name, map(destination.key, gpu)).first;
    ++counters_.registrations;
    ++counters_.peer_mappings;
  }
  if (size > found->second.size || destination.offset > found->second.size - size)
    throw Error{GPUWIRE_ERR_PEER, "rank ", peer, " asked for bytes outside its shared memory."};
  return found->second.memory.get() + destination.offset;
}

void MappedTransport::cancel(Piece& piece) {
  expected_.erase(piece.id);
  piece.pending = 0;
}

bool MappedTransport::test(Piece& piece) {
  if (!piece.sending) return piece.settled();
  if (!piece.fence.passed()) return false;
  control_.post(piece.peer, topic_, Notice{Notice::landed, piece.id});
  return true;
}

void MappedTransport::disconnect() {
  counters_.peer_mappings -= mappings_.size();
  mappings_.clear();
}

void MappedTransport::on_notice(int peer, Notice notice) {
  switch (notice.kind) {
    case Notice::landed:
      if (const auto found = expected_.find(static_cast<uint32_t>(notice.id));
          found != expected_.end()) {
        found->second->pending = 0;
        expected_.erase(found);
      }
      break;
    case Notice::close_region: {
      const auto first = mappings_.lower_bound({peer, notice.id, nullptr});
      const auto last = std::find_if(first, mappings_.end(), [&](const auto& mapping) {
        return std::get<0>(mapping.first) != peer || std::get<1>(mapping.first) != notice.id;
      });
      counters_.peer_mappings -= static_cast<uint64_t>(std::distance(first, last));
      mappings_.erase(first, last);
      control_.post(peer, topic_, Notice{Notice::region_closed, notice.id});
      break;
    }
    case Notice::region_closed:
      if (unconfirmed_ > 0) --unconfirmed_;
      break;
  }
}

}  // namespace gw
