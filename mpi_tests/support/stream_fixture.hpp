// What the tests of work on streams share. The ranks form a ring.
#pragma once

#include <gpuwire/stream.hpp>

#include "support/setups.hpp"
#include "support/stream.hpp"

namespace gw::test {

inline int behind(int steps) { return ((rank() - steps) % ranks() + ranks()) % ranks(); }
inline int next() { return behind(-1); }
inline int previous() { return behind(1); }

class Streams : public SetupTest {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    if (emulated::GpuControls* gpu = emulated::gpu_controls()) gpu->orders_remote_writes = true;
    SetupTest::SetUp();
  }

  static std::vector<gpuwire_transfer> ring(const Block& out, const Block& in) {
    return {{GPUWIRE_RECEIVE, previous(), in.data(), in.size()},
            {GPUWIRE_SEND, next(), out.data(), out.size()}};
  }
  gpuwire::Plan ring_plan(const Block& out, const Block& in) const {
    return {context(),
            {{GPUWIRE_SEND, next(), out.data(), out.size(), MPI_BYTE},
             {GPUWIRE_RECEIVE, previous(), in.data(), in.size(), MPI_BYTE}}};
  }
  gpuwire::Channel ring_channel(const Block& buffer) const {
    return {context(), {previous(), next()}, buffer.data(), buffer.size()};
  }
};

}  // namespace gw::test
