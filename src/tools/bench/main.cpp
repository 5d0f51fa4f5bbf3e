// gpuwire-bench: the patterns of simulation codes, beyond the ping-pong test.
#include "tools/bench/cases.hpp"

namespace gw::tools {
namespace {

/// The same cases as "streams", at the thread level that they need if the MPI carries them.
constexpr std::string_view kRemoteStreams = "remote-streams";

struct CaseGroup {
  std::string_view name;
  void (*run)(int most);
  bool needs_two_ranks;
  bool needs_cuda_in_mpi;
};

template <auto cases>
void without_count(int) {
  cases();
}

constexpr std::array<CaseGroup, 12> kGroups{
    {{"datatypes", without_count<datatype_cases>, true, true},
     {"host", without_count<host_cases>, true, false},
     {"streams", without_count<stream_cases>, true, false},
     {kRemoteStreams, without_count<stream_cases>, true, false},
     {"pipeline", without_count<pipeline_cases>, true, false},
     {"collectives", without_count<collective_cases>, false, true},
     {"host-collectives", without_count<host_collective_cases>, false, false},
     {"stream-collectives", without_count<stream_collective_cases>, false, false},
     {"exchanges", without_count<exchange_cases>, false, true},
     {"steps", without_count<step_cases>, true, true},
     {"windows", without_count<window_cases>, false, true},
     {"outstanding", outstanding_cases, true, true}}};

constexpr auto kGroupNames = [] {
  std::array<std::string_view, kGroups.size()> names;
  std::transform(kGroups.begin(), kGroups.end(), names.begin(), std::mem_fn(&CaseGroup::name));
  return names;
}();

int parse_most(const std::string& text) {
  constexpr size_t kLargestTag = 32767;  // Of every MPI.
  const auto count = parse_count(text);
  if (!count || *count == 0 || *count > kLargestTag) {
    throw Error{GPUWIRE_ERR_ARGUMENT,           "--most: '", text,
                "' is not a number from 1 to ", kLargestTag, "."};
  }
  return static_cast<int>(*count);
}

int run(std::optional<size_t> group, int most) {
  if (!group) throw Error{GPUWIRE_ERR_ARGUMENT, "give --cases and one of ", join(kGroupNames), "."};
  const CaseGroup& cases = kGroups.at(*group);
  if (!on_all_ranks(pick_gpu().has_value()) && !cases.name.starts_with("host"))
    throw Error{GPUWIRE_ERR_ARGUMENT, "every rank needs a GPU."};
  if (cases.needs_two_ranks && size_of(MPI_COMM_WORLD) != 2)
    throw Error{GPUWIRE_ERR_ARGUMENT, "these cases need 2 ranks."};
  if (cases.needs_cuda_in_mpi && !mpi_supports_cuda())
    throw Error{GPUWIRE_ERR_ARGUMENT, "this MPI takes no GPU pointers. Start it with gpuwire-run."};
  return abort_on_failure("gpuwire-bench", [&] { cases.run(most); });
}

}  // namespace
}  // namespace gw::tools

int main(int argc, char** argv) {
  using namespace gw::tools;
  std::optional<size_t> group;
  int most = 10'000;
  const bool remote = std::any_of(argv, argv + argc, [](const char* argument) {
    return gw::normalized(argument).ends_with(kRemoteStreams);
  });
  return run_tool(argc, argv,
                  {"gpuwire-bench",
                   "Usage: mpirun -n 2 [gpuwire-run] gpuwire-bench --cases GROUP\nPrints lines of "
                   "case,method,microseconds.",
                   {{"--cases", "GROUP", "one of " + gw::join(kGroupNames),
                     [&](const std::string& v) { group = gw::parse_word(v, kGroupNames); }},
                    {"--most", "N", "the larger count of outstanding messages (default 10000)",
                     [&](const std::string& v) { most = parse_most(v); }}},
                   [&] { return run(group, most); },
                   remote ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE});
}
