// For a build without the NVTX headers: no range is ever opened.
#include "device/trace.hpp"

namespace gw {

const bool TraceRange::attached_ = false;
void TraceRange::begin(const std::string&) {}
void TraceRange::close() {}

}  // namespace gw
