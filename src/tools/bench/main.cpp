// gpuwire-bench: the patterns of simulation codes, beyond the ping-pong test.
#include "tools/bench/cases.hpp"

namespace gw::tools {
namespace {

constexpr std::array<std::string_view, 6> kGroupNames{
    "datatypes", "host", "streams", "pipeline", "collectives", "host-collectives"};
constexpr std::array kGroups{datatype_cases, host_cases,       stream_cases,
                             pipeline_cases, collective_cases, host_collective_cases};

int run(std::optional<size_t> group) {
  if (!group) throw Error{GPUWIRE_ERR_ARGUMENT, "give --cases and one of ", join(kGroupNames), "."};
  if (!on_all_ranks(pick_gpu().has_value()))
    throw Error{GPUWIRE_ERR_ARGUMENT, "every rank needs a GPU."};
  if (!kGroupNames[*group].ends_with("collectives") && size_of(MPI_COMM_WORLD) != 2)
    throw Error{GPUWIRE_ERR_ARGUMENT, "these cases need 2 ranks."};
  if ((kGroups[*group] == datatype_cases || kGroups[*group] == collective_cases) &&
      !mpi_supports_cuda()) {
    throw Error{GPUWIRE_ERR_ARGUMENT, "this MPI takes no GPU pointers. Start it with gpuwire-run."};
  }
  return abort_on_failure("gpuwire-bench", kGroups[*group]);
}

}  // namespace
}  // namespace gw::tools

int main(int argc, char** argv) {
  using namespace gw::tools;
  std::optional<size_t> group;
  return run_tool(argc, argv,
                  {"gpuwire-bench",
                   "Usage: mpirun -n 2 [gpuwire-run] gpuwire-bench --cases GROUP\nPrints lines of "
                   "case,method,microseconds.",
                   {{"--cases", "GROUP", "one of " + gw::join(kGroupNames),
                     [&](const std::string& v) { group = gw::parse_word(v, kGroupNames); }}},
                   [&] { return run(group); }});
}
