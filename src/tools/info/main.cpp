// gpuwire-info: what each node can do, which route each pair of ranks gets, and what is in the way.
#include <algorithm>
#include <cstdio>
#include <iomanip>

#include "base/settings.hpp"
#include "tools/info/finding.hpp"

namespace gw::tools {
namespace {

std::string render(const Finding& f, int rank, bool json) {
  if (json) {
    return cat(",\n  {\"rank\": ", rank, ", \"topic\": ", json_string(f.topic),
               ", \"subject\": ", json_string(f.subject), ", \"text\": ", json_string(f.text),
               ", \"obstacle\": ", json_string(f.obstacle),
               ", \"fault\": ", f.fault ? "true" : "false", "}");
  }
  std::string line = cat("rank ", std::left, std::setw(4), rank, std::setw(6), f.topic, f.subject,
                         f.text.empty() ? "" : ": ", f.text, '\n');
  if (!f.obstacle.empty())
    line += cat(std::string(15, ' '), f.fault ? "FAULT: " : "-> ", f.obstacle, '\n');
  return line;
}

/// Collective. Rank 0 prints the findings of each rank in turn. True if any is a fault.
bool print(const Findings& findings, bool json) {
  const Communicator world = Communicator::duplicate(MPI_COMM_WORLD);
  std::string own;
  for (const Finding& finding : findings) own += render(finding, world.rank(), json);
  for (int rank = 0; rank < world.size(); ++rank) {
    std::string text = own;
    world.broadcast(text, rank);
    if (world.rank() == 0) std::fputs(text.c_str(), stdout);
  }
  std::fflush(stdout);
  return !on_all_ranks(
      std::none_of(findings.begin(), findings.end(), std::mem_fn(&Finding::fault)));
}

int run(bool check, bool json) {
  Communicator::duplicate(MPI_COMM_WORLD).together([] { parse_settings(process_environment()); });
  const bool prints = rank_in(MPI_COMM_WORLD) == 0;
  const bool first_on_node = Communicator::node_of(MPI_COMM_WORLD).rank() == 0;
  const std::optional<runtime::GpuFacts> gpu = pick_gpu();
  bool fault = false;
  abort_on_failure("gpuwire-info", [&] {
    if (prints && json)
      std::printf("{\"findings\": [\n  {\"topic\": \"gpuwire\", \"text\": \"%s\"}",
                  GPUWIRE_VERSION_TEXT);
    print(first_on_node ? survey_node() : Findings{}, json);
    fault = print(survey_routes(gpu), json);
    if (check) fault = print(check_site(gpu), json) || fault;
  });
  if (prints && json) std::printf("],\n \"ok\": %s}\n", fault ? "false" : "true");
  if (prints && !json && check) std::puts(fault ? "check FAILED" : "check passed");
  return fault ? 1 : 0;
}

}  // namespace
}  // namespace gw::tools

int main(int argc, char** argv) {
  bool check = false;
  bool json = false;
  return gw::tools::run_tool(
      argc, argv,
      {"gpuwire-info",
       "Usage: [mpirun ...] gpuwire-info [FLAGS]\n"
       "Shows GPUs, HCAs and the route between each pair of ranks, with a cure for each obstacle.",
       {{"--check", "", "send checked data over every path and transport; exit with 1 on a fault",
         [&](const std::string&) { check = true; }},
        {"--json", "", "print JSON, as for a bug report",
         [&](const std::string&) { json = true; }}},
       [&] { return gw::tools::run(check, json); }});
}
