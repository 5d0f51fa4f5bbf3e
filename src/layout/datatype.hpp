// MPI datatypes as layouts.
#pragma once

#include <memory>

#include "base/mpi.hpp"
#include "memory/buffer.hpp"

namespace gw {

struct Datatype {
  Layout layout;
  size_t size = 0;  ///< Of one element. More than the layout's if that has been cut short.
  /// The size of its basic elements; 0 if they differ.
  size_t element_size = 0;
  size_t widest_element = 0;
  /// The predefined type that it is built from; null if there are several, or none.
  MPI_Datatype element = MPI_DATATYPE_NULL;
  bool predefined = false;
};

/// MPI_DATATYPE_NULL, or a handle that was never set.
inline bool is_null_type(MPI_Datatype type) {
  return type == MPI_DATATYPE_NULL || type == MPI_Datatype{};
}
bool is_predefined_type(MPI_Datatype type);
/// Reads a type's definition, as far as it needs to for the first `limit` packed bytes.
Datatype flatten(MPI_Datatype type, size_t limit = SIZE_MAX);
/// A new datatype with that layout, all of whose basic elements are bytes.
MPI_Datatype byte_type_of(const Layout& layout);
/// Flattens each type once, and forgets it when the type is freed. Any thread may call.
std::shared_ptr<const Datatype> datatype_of(MPI_Datatype type);

/// For a type that is about to be freed.
void forget_datatype(MPI_Datatype type);

/// The size of a predefined type without gaps, and empty for any other.
std::optional<size_t> size_if_basic(MPI_Datatype type);
/// Throws if the product is too large to be a buffer's size.
size_t total_size(size_t count, size_t each);

/// The buffer argument of an MPI call.
struct Typed {
  const void* origin;
  MPI_Count count;
  MPI_Datatype type;
};

/// Looks at the first and last bytes without flattening the type. False for an empty buffer, and
/// for arguments that MPI will reject. Throws if one is in GPU memory and the other is not.
bool lies_on_gpu(const Typed& typed);
/// As check_buffer.
Buffer check_typed_buffer(const Typed& typed, Gpus& gpus);
Buffer check_typed_buffer(const void* origin, size_t count,
                          const std::shared_ptr<const Datatype>& type, Gpus& gpus);
/// As check_typed_buffer if lies_on_gpu, and otherwise empty. Usually it asks CUDA only once.
std::optional<Buffer> gpu_buffer(const Typed& typed, Gpus& gpus);

/// For a buffer that is known to be in host memory. Nothing is checked.
Buffer host_buffer(const void* origin, size_t count, const std::shared_ptr<const Datatype>& type);

}  // namespace gw
