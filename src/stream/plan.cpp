#include "stream/plan.hpp"

#include <numeric>

#include "layout/datatype.hpp"

namespace gw {
namespace {

/// Each piece starts at a multiple of this in its peer's message.
constexpr size_t kPieceAlignment = 16;
/// A longer step needs more blocks than may spin.
constexpr size_t kLargestToSpin = 2 * MiB;

}  // namespace

Plan::Plan(Session& session, Proxy& proxy,
           const std::function<std::vector<gpuwire_piece>()>& describe) {
  const Communicator comm = Communicator::duplicate(session.comm().get());
  Gpu& gpu = current_gpu_of_all(session);
  Lists out;
  Lists in;
  std::map<int, ChannelSet::Sizes> sizes;
  comm.together([&] {
    const std::vector<gpuwire_piece> pieces = describe();
    for (size_t number = 0; number < pieces.size(); ++number) {
      const gpuwire_piece& piece = pieces[number];
      if (piece.peer == MPI_PROC_NULL) continue;
      const auto error = error_of([&] {
        if (piece.peer < 0 || piece.peer >= comm.size())
          throw Error{GPUWIRE_ERR_ARGUMENT, "there is no rank ", piece.peer, "."};

        const Buffer buffer = check_typed_buffer(
            {piece.buffer, static_cast<MPI_Count>(piece.count), piece.type}, session.worker.gpus());
        if (buffer.range.size > 0) require_on_gpu(gpu, buffer.allocation);
        const bool sends = piece.direction == GPUWIRE_SEND;
        (sends ? out : in)[piece.peer].push_back({number, buffer});
        size_t& total = sends ? sizes[piece.peer].out : sizes[piece.peer].in;
        if ((total += round_up(buffer.range.size, kPieceAlignment)) > kMaxFragment) {
          throw Error{GPUWIRE_ERR_ARGUMENT,
                      "a plan moves at most 1 GiB for each peer. Use a queue."};
        }
      });
      if (error) throw Error{error->code(), "piece ", number, ": ", error->what()};
    }
  });
  require_agreement(comm, out, in);
  channels_.emplace(session, proxy, gpu, ChannelSet::Params{"plan", SlotUse::plan, sizes});
  for (const auto& entry : sizes) {
    const std::string route = channels_->peer(entry.first).route.text();
    if (routes_.find(route) == std::string::npos) routes_ += (routes_.empty() ? "" : ", ") + route;
  }
  const auto error = comm.first_error(error_of([&] {
    gather_ = prepare(out, true);
    scatter_ = prepare(in, false);
  }));
  if (!error) return;
  channels_->close();
  throw Error{*error};
}

void Plan::require_agreement(const Communicator& comm, const Lists& out, const Lists& in) {
  // Each rank tells each receiver the number and the size of every piece for it.
  std::vector<int> counts(comm.size());
  std::vector<uint64_t> told;
  for (const auto& [peer, pieces] : out) {
    counts[peer] = static_cast<int>(2 * pieces.size());
    for (const Checked& piece : pieces)
      told.insert(told.end(), {piece.number, piece.buffer.range.size});
  }
  std::vector<int> heard_counts(comm.size());
  GW_MPI(Alltoall, counts.data(), 1, MPI_INT, heard_counts.data(), 1, MPI_INT, comm.get());
  const auto starts_of = [](const std::vector<int>& lengths) {
    std::vector<int> starts(lengths.size() + 1);
    std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
    return starts;
  };
  const std::vector<int> starts = starts_of(heard_counts);
  std::vector<uint64_t> heard(starts.back());
  GW_MPI(Alltoallv, told.data(), counts.data(), starts_of(counts).data(), MPI_UINT64_T,
         heard.data(), heard_counts.data(), starts.data(), MPI_UINT64_T, comm.get());

  comm.together([&] {
    for (int peer = 0; peer < comm.size(); ++peer) {
      const std::span<const Checked> own =
          in.contains(peer) ? in.at(peer) : std::span<const Checked>{};
      const size_t sent = heard_counts[peer] / 2;
      for (size_t i = 0; i < std::max(sent, own.size()); ++i) {
        const uint64_t* theirs = i < sent ? &heard[starts[peer] + 2 * i] : nullptr;
        if (theirs != nullptr && i < own.size() && theirs[1] == own[i].buffer.range.size) continue;
        throw Error{GPUWIRE_ERR_ARGUMENT,
                    "the plans disagree: ",
                    i < own.size() ? cat("piece ", own[i].number, " here receives ",
                                         own[i].buffer.range.size, " bytes")
                                   : "no piece here receives",
                    ", but ",
                    theirs != nullptr ? cat("piece ", theirs[0], " of rank ", peer, " sends ",
                                            theirs[1], " bytes")
                                      : cat("no piece of rank ", peer, " sends them"),
                    ". Pieces match by their order for each peer."};
      }
    }
  });
}

Plan::Launches Plan::prepare(const Lists& lists, bool sends) {
  StreamWork& work = channels_->gpu().stream_work();
  std::map<const Layout*, const kernel::Run*> runs{{nullptr, nullptr}};
  const auto upload = [&](auto items) {
    return tables_.emplace_back(work.upload(std::as_bytes(items))).get();
  };
  Launches launches;
  for (auto next = lists.begin(); next != lists.end();) {
    kernel::PlanCopy& op = launches.emplace_back();
    op.status = &channels_->status();
    op.fills = sends;
    op.spins = true;
    std::vector<kernel::StridedSegment> segments;
    std::vector<kernel::StridedSegment> odd_steps;
    size_t total = 0;
    for (; next != lists.end() && op.peer_count < kernel::kMostPlanPeers; ++next) {
      const ChannelSet::Peer& peer = channels_->peer(next->first);
      const SlotRing& ring = sends ? peer.out : peer.in;
      op.lone_slots |= ring.slot_count == 1 ? 1U << op.peer_count : 0;
      op.peers[op.peer_count++] = {&ring.words->value, &peer.host_words->waiting};
      op.spins =
          op.spins && peer.may_spin && !peer.remote && (total += ring.slot_size) <= kLargestToSpin;
      std::byte* packed = ring.slots;
      for (const auto& [number, buffer] : next->second) {
        if (buffer.range.size == 0) continue;
        const auto [own, strided] = buffer.at(0, sends);
        if (!runs.contains(strided.layout) && strided.layout->shape().run_count > 1) {
          runs[strided.layout] =
              reinterpret_cast<const kernel::Run*>(upload(strided.layout->runs()));
        }
        auto [segment, tiles] = segment_of({sends ? packed : own, sends ? own : packed,
                                            buffer.range.size, Direction::to_peer, strided},
                                           runs[strided.layout]);
        segment.first_block = std::exchange(op.tiles, op.tiles + tiles);
        segments.push_back(segment);
        // In a contiguous piece that is sent, the slot takes the place of the strided end.
        kernel::StridedSegment& odd = odd_steps.emplace_back(segment);
        if (odd.packed == packed) {
          odd.packed += ring.offset_of(1);
        } else {
          odd.origin += ring.offset_of(1);
        }
        packed += round_up(buffer.range.size, kPieceAlignment);
        sent_bytes_ += sends ? buffer.range.size : 0;
      }
    }
    op.segment_count = static_cast<uint32_t>(segments.size());
    segments.insert(segments.end(), odd_steps.begin(), odd_steps.end());
    if (!segments.empty())
      op.table = reinterpret_cast<const kernel::StridedSegment*>(upload(std::span{segments}));
    const std::array<kernel::PlanState, 1> state{};
    op.state = reinterpret_cast<kernel::PlanState*>(upload(std::span{state}));
  }
  return launches;
}

void Plan::start(void* stream) {
  const UserStream target = prepare_call(stream);
  if (in_flight_ == 2U)
    throw Error{GPUWIRE_ERR_ARGUMENT, "two steps have not been finished. Finish one first."};
  const TraceRange trace{"start a plan: ", routes_};
  run(gather_, target);
  channels_->counters().add_call(sent_bytes_);
  if (in_flight_) ++*in_flight_;
}

void Plan::finish(void* stream) {
  const UserStream target = prepare_call(stream);
  if (in_flight_ == 0U) throw Error{GPUWIRE_ERR_ARGUMENT, "no step has been started."};
  const TraceRange trace{"finish a plan: ", routes_};
  run(scatter_, target);
  channels_->counters().add_call(0);
  if (in_flight_) --*in_flight_;
}

UserStream Plan::prepare_call(void* stream) {
  channels_->check();
  const UserStream target = channels_->gpu().stream_work().inspect(stream);
  if (target.capture) in_flight_.reset();
  return target;
}

void Plan::run(const Launches& launches, const UserStream& target) {
  StreamWork& work = channels_->gpu().stream_work();
  for (const kernel::PlanCopy& op : launches) {
    for (uint32_t i = 0; !op.spins && i < op.peer_count; ++i)
      channels_->wait_for(target, kernel::condition_of(op, i), op.peers[i].waiting, op.fills);
    work.launch(target, std::clamp(op.tiles, 1U, kernel::kMostSpinning * (op.spins ? 1 : 2)), op);
  }
}

}  // namespace gw
