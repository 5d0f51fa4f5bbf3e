#include "tools/pingpong/route_taken.hpp"

#include <algorithm>
#include <array>

#include "base/mpi.hpp"
#include "base/parse.hpp"

namespace gw::tools {
namespace {

constexpr std::array kQuickestFirst{GPUWIRE_PATH_IPC, GPUWIRE_PATH_RDMA, GPUWIRE_PATH_HOST,
                                    GPUWIRE_PATH_EAGER, GPUWIRE_PATH_PINNED};

/// A number that is greater for a slower path.
unsigned encode(const gpuwire::Route& route) {
  const auto place = std::ranges::find(kQuickestFirst, route.path) - kQuickestFirst.begin();
  const size_t transport = parse_word(route.transport, kTransportNames).value();
  auto reason = static_cast<unsigned>(kLastReason);
  while (reason > 0 && std::string_view{route.reason} != text_of(static_cast<Reason>(reason)))
    --reason;
  return static_cast<unsigned>(place << 16 | transport << 8 | reason);
}

Route decode(unsigned code) {
  return {kQuickestFirst.at(code >> 16), static_cast<TransportId>(code >> 8 & 0xff),
          static_cast<Reason>(code & 0xff)};
}

}  // namespace

Route route_taken(const gpuwire::Context& context, Range in, Range out) {
  const int rank = rank_in(MPI_COMM_WORLD);
  std::array<unsigned, 5> codes{};
  for (unsigned& code : codes) {
    if (rank == 0) context.send(out.data, out.size, 1);
    code = encode(context.recv(in.data, in.size, 1 - rank).route);
    if (rank == 1) context.send(out.data, out.size, 0);
  }
  std::ranges::sort(codes);
  unsigned median = codes[codes.size() / 2];
  GW_MPI(Allreduce, MPI_IN_PLACE, &median, 1, MPI_UNSIGNED, MPI_MAX, MPI_COMM_WORLD);
  return decode(median);
}

}  // namespace gw::tools
