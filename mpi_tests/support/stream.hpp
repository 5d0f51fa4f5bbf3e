#pragma once

#include "device/driver.hpp"
#include "support/support.hpp"

namespace gw::test {

class Stream {
 public:
  Stream() { GW_CU(cuStreamCreateWithPriority, &stream_, CU_STREAM_NON_BLOCKING, 0); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { GW_CU_WARN(cuStreamDestroy, stream_); }

  operator CUstream() const { return stream_; }
  void copy(const Block& to, const Block& from) const {
    GW_CU(cuMemcpyAsync, to.range().begin(), from.range().begin(), to.size(), stream_);
  }
  void synchronize() const { GW_CU(cuStreamSynchronize, stream_); }

 private:
  CUstream stream_ = nullptr;
};

}  // namespace gw::test
