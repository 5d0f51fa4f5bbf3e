#include "device/driver.hpp"

#include "base/log.hpp"

namespace gw {
namespace {

struct Loaded {
  std::optional<Driver> driver;
  std::optional<Error> error = error_of([this] { driver.emplace(); });
};

const Loaded& loaded() {
  static const Loaded once;
  return once;
}

std::string failure_text(CUresult result, const char* call) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (driver().cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      driver().cuGetErrorString(result, &text) != CUDA_SUCCESS) {
    return cat(call, " failed with code ", result);
  }
  return cat(call, " failed: ", text, " (", name, ")");
}

}  // namespace

Driver::Driver() {
  const SharedLibrary library{"libcuda.so.1"};
  GW_CUDA_FUNCTIONS(GW_BIND_FUNCTION)
  GW_BIND_FUNCTION(cuStreamGetCaptureInfo_v2)
  library.bind_if_present(cuCtxSetFlags, "cuCtxSetFlags");
  library.bind_if_present(cuCtxRecordEvent, "cuCtxRecordEvent");
}

const Driver* find_driver() { return loaded().error ? nullptr : &*loaded().driver; }

const Driver& driver() {
  const Loaded& state = loaded();
  if (state.error) {
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "no CUDA 12 or later driver: ", state.error->what()};
  }
  return *state.driver;
}

void throw_cuda_error(CUresult result, const char* call) {
  throw Error{result == CUDA_ERROR_OUT_OF_MEMORY ? GPUWIRE_ERR_NO_MEMORY : GPUWIRE_ERR_CUDA,
              failure_text(result, call)};
}

void warn_if_cuda_failed(CUresult result, const char* call) noexcept {
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_DEINITIALIZED &&
      result != CUDA_ERROR_CONTEXT_IS_DESTROYED) {
    log(LogLevel::warn, failure_text(result, call));
  }
}

}  // namespace gw
