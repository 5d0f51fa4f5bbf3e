#pragma once

#include <gpuwire/gpuwire.hpp>

#include "base/units.hpp"
#include "core/route.hpp"

namespace gw::tools {

/// Collective over two ranks. Makes a few round trips, and gives both ranks the route that most
/// messages took; if the two directions differ, the slower one. A prediction would miss a fallback.
Route route_taken(const gpuwire::Context& context, Range in, Range out);

}  // namespace gw::tools
