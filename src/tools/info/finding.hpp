#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/common/tool.hpp"

namespace gw::tools {

/// One line of the report.
struct Finding {
  std::string topic;
  std::string subject;
  std::string text;
  std::string obstacle{};  ///< What is in the way, with its cure.
  bool fault = false;      ///< Something that should have worked did not.
};

using Findings = std::vector<Finding>;

/// What this rank's node has.
Findings survey_node();
/// Collective. The route of a message from this rank to each of the others, found by sending one.
Findings survey_routes(const std::optional<runtime::GpuFacts>& gpu);
/// Collective. Sends checked data between all ranks, over every path and transport that starts.
Findings check_site(const std::optional<runtime::GpuFacts>& gpu);

}  // namespace gw::tools
