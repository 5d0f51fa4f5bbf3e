#pragma once

#include "layout/datatype.hpp"
#include "plugin/plugin.hpp"

namespace gw::plugin {

/// A ready send is a standard one here, as MPI allows.
enum class Mode : uint8_t { standard, synchronous, buffered };

struct Address {
  int rank;
  int tag;
  MPI_Comm comm;
};

/// A send from GPU memory, checked, which can be started any number of times.
class GpuSend {
 public:
  GpuSend(const Typed& typed, const Address& to, Mode mode);
  OperationPtr start() const;
  /// Sends a copy, so that the buffer is free at once.
  OperationPtr start_copy() const;

 private:
  Buffer buffer_;
  Address to_;
  Mode mode_;
  std::optional<int> peer_;
};

/// A standard send from any kind of memory. With `copy`, the buffer is free at once.
OperationPtr start_send(const Typed& typed, const Address& to, bool copy);

}  // namespace gw::plugin
