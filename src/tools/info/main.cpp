// gpuwire-info: what each node can do, which route each pair of ranks gets, and what is in the way.
#include <gpuwire/gpuwire.hpp>

#include "tools/info/check.hpp"

namespace gw::tools {
namespace {

std::chrono::seconds timeout_from(const std::string& text) {
  const auto seconds = parse_seconds(text);
  if (!seconds || *seconds < 1 || *seconds > 86400)
    throw Error{GPUWIRE_ERR_ARGUMENT, "--timeout '", text,
                "' is not valid. Give 1 to 86400 seconds."};
  return std::chrono::seconds{*seconds};
}

/// Only a context shows that ranks disagree, or lack a port. Its other failures are findings.
void refuse_bad_settings() {
  try {
    const gpuwire::Context context{MPI_COMM_WORLD};
  } catch (const gpuwire::Error& error) {
    if (error.result() == GPUWIRE_ERR_SETTING) throw;
  }
}

int run(Options options) {
  Settings settings;
  const auto no_settings = error_of([&] { settings = parse_settings(process_environment()); });
  // The transport should give a peer up first, since it can say why.
  if (options.timeout.count() == 0)
    options.timeout = std::chrono::seconds{settings.link_timeout + 30};
  Report report{options};
  report.begin("the MPI's first collectives");
  if (const auto error = Communicator::duplicate(MPI_COMM_WORLD).first_error(no_settings))
    throw Error{*error};
  const Communicator node = Communicator::node_of(MPI_COMM_WORLD);
  Site site{node, settings, pick_gpu()};
  report.begin("the check of the settings");
  refuse_bad_settings();
  bool fault = false;
  abort_on_failure("gpuwire-info", [&] {
    report.learn_hosts();
    report.begin("the survey of the node");
    if (const auto error = error_of([&] { site.ports = survey_ports(settings); }))
      site.why_no_ports = error->what();
    report.add(survey(site));
    try_routes(site, report);
    fault = report.finish();
  });
  return fault ? 1 : 0;
}

}  // namespace
}  // namespace gw::tools

int main(int argc, char** argv) {
  gw::tools::Options options;
  return gw::tools::run_tool(
      argc, argv,
      {"gpuwire-info",
       "Usage: [mpirun ...] gpuwire-info [FLAGS]\n"
       "Shows GPUs, HCAs and the routes between ranks, with a cure for each obstacle.",
       {{"--check", "", "send checked data over every path and transport; exit with 1 on a fault",
         [&](const std::string&) { options.check = true; }},
        {"--json", "", "print JSON, as for a bug report",
         [&](const std::string&) { options.json = true; }},
        {"--timeout", "SECONDS",
         "the longest wait for a message; by default GPUWIRE_LINK_TIMEOUT + 30",
         [&](const std::string& text) { options.timeout = gw::tools::timeout_from(text); }}},
       [&] { return gw::tools::run(options); },
       MPI_THREAD_MULTIPLE});  // A plan that the MPI carries needs it.
}
