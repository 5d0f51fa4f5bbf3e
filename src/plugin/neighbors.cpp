#include "plugin/neighbors.hpp"

namespace gw::plugin {
namespace {

/// A longer block moves quicker by itself, with one copy.
constexpr MPI_Count kLargestMerged = 64 * KiB;

MPI_Count size_of(const Typed& typed) { return typed.count * bytes_in(typed.type); }

/// As buffer_on_gpu. Most blocks are like the one before, which saves asking the MPI and CUDA.
class BlockChecker {
 public:
  const std::optional<Buffer>& operator()(const Typed& typed) {
    if (buffer_ && !buffer_->layout && typed.type == last_.type && typed.count == last_.count) {
      const Range moved = buffer_->range.part(address_of(typed.origin) - address_of(last_.origin),
                                              buffer_->range.size);
      if (buffer_->allocation.range.covers(moved)) {
        buffer_->range = moved;
        last_ = typed;
        return buffer_;
      }
    }
    last_ = typed;
    return buffer_ = buffer_on_gpu(typed);
  }

 private:
  Typed last_{};
  std::optional<Buffer> buffer_;
};

class Exchange final : public Request {
 public:
  Exchange(Worker& worker, std::shared_ptr<Team> team, size_t parts)
      : Request{worker}, team_{std::move(team)} {
    parts_.reserve(parts);
  }

  /// A receive with an `exact` size fails on a shorter message.
  void add(RequestPtr request, size_t exact = 0) { parts_.emplace_back(std::move(request), exact); }
  /// What has been posted must still run to its end.
  void give_up(const Error& error) {
    outcome_.error = error;
    for (const auto& part : parts_) part.first->cancel();
  }

 private:
  bool try_finish() override {
    std::erase_if(parts_, [&](const auto& part) {
      if (!part.first->test()) return false;
      const Outcome& ended = part.first->outcome();
      if (!outcome_.error) outcome_.error = ended.error;
      if (!outcome_.error && ended.size < part.second) {
        outcome_.error = Error{GPUWIRE_ERR_TRUNCATED,
                               "rank ",
                               ended.peer,
                               " has sent ",
                               ended.size,
                               " bytes in place of ",
                               part.second,
                               ". Give both ends the same sizes."};
      }
      return true;
    });
    return parts_.empty();
  }

  std::shared_ptr<Team> team_;  ///< It owns the communicator.
  std::vector<std::pair<RequestPtr, size_t>> parts_;
};

}  // namespace

Neighbors::Neighbors(MPI_Comm comm) {
  pass_on(PMPI_Topo_test(comm, &topology));
  int count = 0;
  if (topology == MPI_CART) {
    pass_on(PMPI_Cartdim_get(comm, &count));
    sources.resize(size_t{2} * count);
    for (int i = 0; i < 2 * count; i += 2)
      pass_on(PMPI_Cart_shift(comm, i / 2, 1, &sources[i], &sources[i + 1]));
    destinations = sources;
  } else if (topology == MPI_GRAPH) {
    pass_on(PMPI_Graph_neighbors_count(comm, rank_in(comm), &count));
    sources.resize(count);
    if (count > 0) pass_on(PMPI_Graph_neighbors(comm, rank_in(comm), count, sources.data()));
    destinations = sources;
  } else if (topology == MPI_DIST_GRAPH) {
    int out = 0;
    int weighted = 0;
    pass_on(PMPI_Dist_graph_neighbors_count(comm, &count, &out, &weighted));
    // One more of each, since an MPI may refuse a null array.
    sources.resize(count + 1);
    destinations.resize(out + 1);
    std::vector<int> weights(count + out + 2);
    pass_on(PMPI_Dist_graph_neighbors(comm, count, sources.data(), weights.data(), out,
                                      destinations.data(), &weights[count + 1]));
    sources.pop_back();
    destinations.pop_back();
  }
}

bool Neighbors::can_take(const CollectiveCall& call) const {
  return topology != MPI_UNDEFINED && call.fault() == nullptr;
}

NeighborExchange::NeighborExchange(const char* name, Team& team, const Neighbors& neighbors,
                                   CollectiveCall call, bool persistent)
    : name_{name}, team_{team.shared_from_this()}, tag_{persistent ? team.next_tag() : 0} {
  if (persistent) types_ = call.keep_types();
  std::vector<Message> out;
  std::vector<Message> in;
  out.reserve(neighbors.destinations.size());
  in.reserve(neighbors.sources.size());
  for (int i = 0; i < std::ssize(neighbors.destinations); ++i) {
    if (neighbors.destinations[i] != MPI_PROC_NULL)
      out.push_back({neighbors.destinations[i], call.in.block(i % call.in.blocks)});
  }
  for (int i = 0; i < std::ssize(neighbors.sources); ++i) {
    // What leaves a grid's rank to the left comes from the right, also if both are one neighbour.
    const int block = neighbors.topology == MPI_CART ? i ^ 1 : i;
    if (neighbors.sources[block] != MPI_PROC_NULL)
      in.push_back({neighbors.sources[block], call.out.block(block)});
  }
  if (persistent) std::tie(out, in) = std::pair{merged(out), merged(in)};
  outgoing_.reserve(out.size());
  incoming_.reserve(in.size());
  BlockChecker check;
  for (const Message& message : out) outgoing_.push_back({message, check(message.typed)});
  for (const Message& message : in) {
    const std::optional<Buffer>& gpu = check(message.typed);
    incoming_.push_back({message, RecvBuffer{name, message.typed, gpu}});
    if (gpu) gpu_bytes_ = gpu_bytes_.value_or(0) + gpu->range.size;
  }
  if (!gpu_bytes_ && std::any_of(outgoing_.begin(), outgoing_.end(),
                                 [](const Outgoing& o) { return o.gpu.has_value(); }))
    gpu_bytes_ = 0;
}

std::vector<NeighborExchange::Message> NeighborExchange::merged(
    const std::vector<Message>& messages) {
  std::vector<Message> result;
  std::map<int, std::vector<Typed>> small;
  for (const Message& message : messages) {
    const MPI_Count size = size_of(message.typed);
    if (size > kLargestMerged) {
      result.push_back(message);
    } else if (size > 0) {
      small[message.peer].push_back(message.typed);
    }
  }
  for (const auto& [peer, blocks] : small) {
    if (blocks.size() == 1) {
      result.push_back({peer, blocks.front()});
      continue;
    }
    std::vector<int> counts;
    std::vector<MPI_Aint> places;
    std::vector<MPI_Datatype> types;
    for (const Typed& block : blocks) {
      counts.push_back(static_cast<int>(block.count));
      places.push_back(
          static_cast<MPI_Aint>(address_of(block.origin) - address_of(blocks[0].origin)));
      types.push_back(block.type);
    }
    MPI_Datatype whole = MPI_DATATYPE_NULL;
    GW_MPI(Type_create_struct, static_cast<int>(blocks.size()), counts.data(), places.data(),
           types.data(), &whole);
    const auto owner = std::make_shared<OwnedType>(whole);
    types_.push_back(owner);
    result.push_back({peer, {blocks[0].origin, 1, owner->get()}});
  }
  return result;
}

RequestPtr NeighborExchange::start() const {
  Pooled<Exchange> exchange =
      plugin().make<Exchange>(plugin().worker(), team_, incoming_.size() + outgoing_.size());
  const auto error = error_of([&] {
    for (const Incoming& in : incoming_) {
      if (tag_ != 0) in.buffer.await_blocking_copies();
      exchange->add(in.buffer.post({in.peer, tag_, team_->shadow()}),
                    tag_ != 0 ? size_of(in.typed) : 0);
    }
    for (const Outgoing& out : outgoing_) {
      if (tag_ != 0 && out.gpu) out.gpu->await_blocking_copies();
      exchange->add(
          start_send(name_, out.typed, out.gpu, {out.peer, tag_, team_->shadow()}, false, false));
    }
  });
  const WorkerLock lock{plugin().worker()};
  if (error) exchange->give_up(*error);
  if (gpu_bytes_) plugin().worker().counters.gpu_collectives.add(*gpu_bytes_);
  return exchange;
}

}  // namespace gw::plugin
