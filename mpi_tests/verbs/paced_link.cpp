// A simulation: how busy gpuwire keeps a 400 Gb/s link of the software HCA, which copies no payload
// while it is paced. Run on two ranks with the software HCA on the library path.
#include <gpuwire/gpuwire.hpp>

#include <cstdio>

#include "doubles/hca/controls.hpp"
#include "tools/common/timing.hpp"
#include "tools/common/tool.hpp"

namespace gw::tools {
namespace {

constexpr double kBytesPerNanosecond = 50;

int run() {
  soft_hca::Controls* hca = soft_hca::controls();
  if (hca == nullptr || !pick_gpu() || size_of(MPI_COMM_WORLD) != 2) {
    throw Error{GPUWIRE_ERR_ARGUMENT, "this needs 2 ranks, a GPU and the software HCA."};
  }
  hca->largest_message = 1 * GiB;
  const bool sends = rank_in(MPI_COMM_WORLD) == 0;
  const Owned buffer = runtime::allocate(GPUWIRE_MEMORY_DEVICE, 256 * MiB);
  const gpuwire::Context context{MPI_COMM_WORLD};
  context.query_route(buffer.get(), 1 * MiB, sends ? 1 : 0,
                      GPUWIRE_MEMORY_DEVICE);  // The self-test needs real bytes.
  GW_MPI(Barrier, MPI_COMM_WORLD);
  hca->paced_bytes_per_ns = kBytesPerNanosecond;
  if (sends) std::puts("bytes,messages,path,gb_per_s,link_busy");
  for (const size_t size : {4 * MiB, 16 * MiB, 64 * MiB}) {
    const size_t count = 256 * MiB / size;
    gpuwire_path path{};
    const Timing time = time_rounds([&] {
      std::vector<gpuwire::Request> requests;
      for (std::byte* part = buffer.get(); requests.size() < count; part += size) {
        requests.push_back(sends ? context.isend(part, size, 1) : context.irecv(part, size, 0));
      }
      path = gpuwire::waitall(requests).back().route.path;
      GW_MPI(Barrier, MPI_COMM_WORLD);
    });
    const double rate = static_cast<double>(size * count) / time.median / 1e3;
    if (sends)
      std::printf("%zu,%zu,%s,%.2f,%.3f\n", size, count, name_of(path), rate,
                  rate / kBytesPerNanosecond);
  }
  hca->paced_bytes_per_ns = 0;
  return 0;
}

}  // namespace
}  // namespace gw::tools

int main(int argc, char** argv) {
  return gw::tools::run_tool(argc, argv,
                             {"paced_link", "Simulates a 400 Gb/s link.", {}, gw::tools::run});
}
