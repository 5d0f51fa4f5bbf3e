// Calls of plain MPI beside the sends and receives that would do the same, on any number of ranks.
#include <mpi.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#include <numeric>

#include "tools/bench/cases.hpp"

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define GW_NEIGHBOR_ALLTOALL_INIT MPI_Neighbor_alltoall_init
#elif defined(OMPI_HAVE_MPI_EXT_PCOLLREQ)
// Weak, because this program also runs on Open MPI 5, which lacks it.
extern "C" [[gnu::weak]] decltype(MPIX_Neighbor_alltoall_init) MPIX_Neighbor_alltoall_init;
#define GW_NEIGHBOR_ALLTOALL_INIT MPIX_Neighbor_alltoall_init
#endif

namespace gw::tools {
namespace {

int ranks() { return size_of(MPI_COMM_WORLD); }
int rank_at(int distance) { return (rank() + ranks() + distance) % ranks(); }

/// Blocks with gaps between them, as the pieces of a halo have.
class Blocks {
 public:
  Blocks(std::vector<int> to, std::vector<int> from, int size)
      : destinations{std::move(to)}, sources{std::move(from)}, size_{size} {
    MPI_Datatype row = MPI_DATATYPE_NULL;
    MPI_Datatype spaced = MPI_DATATYPE_NULL;
    GW_MPI(Type_contiguous, size, MPI_BYTE, &row);
    GW_MPI(Type_create_resized, OwnedType{row}.get(), 0, stride(), &spaced);
    type.emplace(spaced);
    for (size_t i = 0; i < sources.size(); ++i) fill_pattern(block(out, i), rank());
  }

  MPI_Aint stride() const { return MPI_Aint{2} * size_; }

  void time(const std::string& name, const char* method, const std::function<void()>& call) const {
    fill_pattern(block(in, sources.size() - 1), -1);
    GW_MPI(Barrier, MPI_COMM_WORLD);
    report(cat(name, " of ", ranks(), " ranks"), method, time_collective(call));
    require_right(!first_mismatch(block(in, sources.size() - 1), sources.back()), name);
  }

  void time_by_hand(const std::string& name) const {
    std::vector<MPI_Request> requests(2 * sources.size());
    time(name, "by-hand", [&] {
      for (size_t i = 0; i < sources.size(); ++i)
        mpi(MPI_Irecv(block(in, i).data, size_, MPI_BYTE, sources[i], 0, MPI_COMM_WORLD,
                      &requests[2 * i]));
      for (size_t i = 0; i < sources.size(); ++i)
        mpi(MPI_Isend(block(out, i).data, size_, MPI_BYTE, destinations[i], 0, MPI_COMM_WORLD,
                      &requests[2 * i + 1]));
      mpi(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE));
    });
  }

  const std::vector<int> destinations;
  const std::vector<int> sources;
  std::optional<OwnedType> type;

 private:
  Range block(const Owned& memory, size_t i) const {
    return {memory.get() + i * stride(), static_cast<size_t>(size_)};
  }

  int size_;

 public:
  const Owned out = runtime::allocate(GPUWIRE_MEMORY_DEVICE, sources.size() * stride());
  const Owned in = runtime::allocate(GPUWIRE_MEMORY_DEVICE, sources.size() * stride());
};

void neighbors() {
  constexpr int kPieces = 52;
  constexpr const char* kName = "52 neighbours of 4 KiB";
  const Blocks blocks{std::vector(kPieces, rank_at(1)), std::vector(kPieces, rank_at(-1)), 4 * KiB};
  const std::vector weights(kPieces, 1);
  MPI_Comm graph = MPI_COMM_NULL;
  mpi(MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, kPieces, blocks.sources.data(), weights.data(),
                                     kPieces, blocks.destinations.data(), weights.data(),
                                     MPI_INFO_NULL, 0, &graph));
  MPI_Datatype type = blocks.type->get();
  blocks.time_by_hand(kName);
  blocks.time(kName, "mpi", [&] {
    mpi(MPI_Neighbor_alltoall(blocks.out.get(), 1, type, blocks.in.get(), 1, type, graph));
  });
#ifdef GW_NEIGHBOR_ALLTOALL_INIT
  if (auto* volatile init = GW_NEIGHBOR_ALLTOALL_INIT) {
    MPI_Request request = MPI_REQUEST_NULL;
    mpi(init(blocks.out.get(), 1, type, blocks.in.get(), 1, type, graph, MPI_INFO_NULL, &request));
    blocks.time(kName, "persistent", [&] {
      mpi(MPI_Start(&request));
      mpi(MPI_Wait(&request, MPI_STATUS_IGNORE));
    });
    mpi(MPI_Request_free(&request));
  }
#endif
  mpi(MPI_Comm_free(&graph));
}

void alltoallw(int size) {
  std::vector<int> all(ranks());
  std::iota(all.begin(), all.end(), 0);
  const Blocks blocks{all, all, size};
  const std::vector counts(all.size(), size);
  const std::vector<MPI_Datatype> types(all.size(), MPI_BYTE);
  for (int& place : all) place *= static_cast<int>(blocks.stride());
  const std::string name = cat("alltoallw ", size);
  blocks.time_by_hand(name);
  blocks.time(name, "mpi", [&] {
    mpi(MPI_Alltoallw(blocks.out.get(), counts.data(), all.data(), types.data(), blocks.in.get(),
                      counts.data(), all.data(), types.data(), MPI_COMM_WORLD));
  });
}

void replace() {
  constexpr int kSize = 8 * MiB;
  constexpr const char* kName = "sendrecv_replace 8 MiB";
  const Blocks blocks{{rank_at(1)}, {rank_at(-1)}, kSize};
  blocks.time(kName, "by-hand", [&] {
    mpi(MPI_Sendrecv(blocks.out.get(), kSize, MPI_BYTE, rank_at(1), 0, blocks.in.get(), kSize,
                     MPI_BYTE, rank_at(-1), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
  });
  int steps = 1;
  report(cat(kName, " of ", ranks(), " ranks"), "mpi", time_collective([&] {
           mpi(MPI_Sendrecv_replace(blocks.in.get(), kSize, MPI_BYTE, rank_at(1), 0, rank_at(-1), 0,
                                    MPI_COMM_WORLD, MPI_STATUS_IGNORE));
           ++steps;
         }));
  require_right(!first_mismatch({blocks.in.get(), kSize}, rank_at(-(steps % ranks()))), kName);
}

}  // namespace

void exchange_cases() {
  neighbors();
  for (const size_t size : {4 * KiB, 1 * MiB}) alltoallw(static_cast<int>(size));
  replace();
}

void window_cases() {
  for (const auto& [pieces, size] : {std::pair<int, int>{1, 8}, {1, 1 * MiB}, {52, 4 * KiB}}) {
    const Blocks blocks{std::vector(pieces, rank_at(1)), std::vector(pieces, rank_at(-1)), size};
    MPI_Win window = MPI_WIN_NULL;
    mpi(MPI_Win_create(blocks.in.get(), pieces * blocks.stride(), 1, MPI_INFO_NULL, MPI_COMM_WORLD,
                       &window));
    mpi(MPI_Win_fence(0, window));
    blocks.time(cat(pieces, " puts of ", size, " and a fence"), "mpi",
                [&, pieces = pieces, size = size] {
                  for (MPI_Aint at = 0; at < pieces * blocks.stride(); at += blocks.stride())
                    mpi(MPI_Put(blocks.out.get() + at, size, MPI_BYTE, rank_at(1), at, size,
                                MPI_BYTE, window));
                  mpi(MPI_Win_fence(0, window));
                });
    mpi(MPI_Win_free(&window));
  }
}

}  // namespace gw::tools
