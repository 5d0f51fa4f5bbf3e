// Runs an MPI call on host copies of its GPU buffers. Its type signatures do not change, so it
// matches whatever the other ranks hold.
#pragma once

#include <vector>

#include "collective/count_array.hpp"
#include "collective/packed_type.hpp"
#include "core/staged_call.hpp"
#include "layout/datatype.hpp"
#include "memory/bounce_buffer.hpp"
#include "p2p/session.hpp"

namespace gw {

enum class Use : uint8_t { read, write, update };

[[noreturn]] inline void refuse_without_init() {
  throw Error{
      GPUWIRE_ERR_UNSUPPORTED,
      "GPU buffers need MPI_Init or MPI_Init_thread; MPI sessions alone are not supported."};
}

/// Each `add` does nothing for host memory. For GPU memory it points `data` at a host copy. A copy
/// holds only the packed bytes, so datatypes and displacements are replaced too, by ones that live
/// as long as the Stage.
class Stage {
 public:
  /// Without a session, a GPU buffer is an error.
  Stage(Session* session, const StagedCall& call) : session_{session}, call_{call} {}

  bool empty() const { return bytes_ == 0; }

  template <class Pointer>
  void add(Use use, Pointer& data, MPI_Count count, MPI_Datatype& type) {
    if (data != MPI_IN_PLACE && lies_on_gpu({data, count, type}))
      data = copy(use, data, count, type);
  }

  /// For reductions. This copy keeps the layout, which a user-defined operation relies on.
  template <class Pointer>
  void add_terms(Use use, Pointer& data, MPI_Count count, MPI_Datatype type) {
    if (data != MPI_IN_PLACE && lies_on_gpu({data, count, type}))
      data = copy_terms(use, {data, count, type});
  }

  /// For the v forms, whose displacements are in elements.
  void add_v(Use use, const void*& data, int parts, CountArray counts, CountArray& places,
             MPI_Datatype& type) {
    data = copy_v(use, data, parts, counts, places, type);
  }

  /// For the w forms, whose displacements are in bytes.
  void add_w(Use use, const void*& data, int parts, CountArray counts, CountArray& places,
             const MPI_Datatype*& types) {
    data = copy_w(use, data, parts, counts, places, types);
  }

  /// Returns a host copy of `size` of the packed bytes of a GPU buffer, from `offset` on.
  void* add_part(Use use, const Typed& typed, size_t offset, size_t size) {
    return pack(use, {{checked(typed).part(offset, size), 0}}, size);
  }

  /// For a persistent call. These two copy what it reads to the host again, and what it has written
  /// to the GPU. The second reports the call.
  void restart() const;
  void finish_round() const;

  /// Copies what the MPI has written back to the GPU, and lets go of the copies.
  void flush();
  /// Flushes, and reports the call if it was staged.
  void finish();

 private:
  /// A buffer, and where its bytes start in a packed copy.
  struct Part {
    Buffer buffer;
    size_t offset;
  };

  struct Mirror {
    Use use;
    Buffer on_gpu;
    Buffer on_host;
  };

  void download_if_read(const Mirror& mirror) const;
  void upload_results() const;
  // Each returns the pointer that the MPI must get.
  void* copy(Use use, const void* data, MPI_Count count, MPI_Datatype& type);
  void* copy_terms(Use use, const Typed& typed);
  void* copy_v(Use use, const void* data, int parts, CountArray counts, CountArray& places,
               MPI_Datatype& type);
  void* copy_w(Use use, const void* data, int parts, CountArray counts, CountArray& places,
               const MPI_Datatype*& types);

  Buffer checked(const Typed& typed) const;
  std::byte* allocate(size_t size);
  std::byte* pack(Use use, const std::vector<Part>& parts, size_t size);
  void mirror(Use use, const Buffer& buffer, const Buffer& on_host);
  MPI_Datatype packed(MPI_Datatype type);
  MPI_Datatype keep(const SharedType& type);
  template <class T>
  const T* keep(std::vector<T> values);
  CountArray keep(const std::vector<MPI_Aint>& places, bool wide);

  Session* session_;
  StagedCall call_;
  size_t bytes_ = 0;
  std::vector<BounceBuffer> bounce_buffers_;
  std::vector<std::shared_ptr<void>> arguments_;  ///< The types and arrays for the copies.
  std::vector<Mirror> mirrors_;
};

}  // namespace gw
