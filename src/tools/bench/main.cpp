// gpuwire-bench: the patterns of simulation codes, beyond the ping-pong test.
#include "tools/bench/cases.hpp"

namespace gw::tools {
namespace {

/// The same cases as "streams", at the thread level that they need if the MPI carries them.
constexpr std::string_view kRemoteStreams = "remote-streams";
constexpr std::array<std::string_view, 9> kGroupNames{
    "datatypes",  "host",        "streams",          kRemoteStreams,
    "pipeline",   "collectives", "host-collectives", "stream-collectives",
    "outstanding"};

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
  const std::string_view name = kGroupNames[*group];
  if (!on_all_ranks(pick_gpu().has_value()) && !name.starts_with("host"))
    throw Error{GPUWIRE_ERR_ARGUMENT, "every rank needs a GPU."};
  if (!name.ends_with("collectives") && size_of(MPI_COMM_WORLD) != 2)
    throw Error{GPUWIRE_ERR_ARGUMENT, "these cases need 2 ranks."};
  if ((name == "datatypes" || name == "collectives" || name == "outstanding") &&
      !mpi_supports_cuda()) {
    throw Error{GPUWIRE_ERR_ARGUMENT, "this MPI takes no GPU pointers. Start it with gpuwire-run."};
  }
  const std::array<std::function<void()>, kGroupNames.size()> groups{
      datatype_cases,
      host_cases,
      stream_cases,
      stream_cases,
      pipeline_cases,
      collective_cases,
      host_collective_cases,
      stream_collective_cases,
      [most] { outstanding_cases(most); }};
  return abort_on_failure("gpuwire-bench", groups[*group]);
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
