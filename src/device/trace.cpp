#include "device/trace.hpp"

#include <nvtx3/nvToolsExt.h>

#include <cstdlib>

namespace gw {
namespace {

nvtxDomainHandle_t domain() {
  static auto* const once = nvtxDomainCreateA("gpuwire");
  return once;
}

}  // namespace

// A tool gets into NVTX through this variable.
const bool TraceRange::attached_ = std::getenv("NVTX_INJECTION64_PATH") != nullptr;

void TraceRange::begin(const std::string& name) {
  end();
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = sizeof event;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name.c_str();
  id_ = nvtxDomainRangeStartEx(domain(), &event);
  open_ = true;
}

void TraceRange::close() {
  nvtxDomainRangeEnd(domain(), id_);
  open_ = false;
}

}  // namespace gw
