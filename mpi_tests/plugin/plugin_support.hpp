#pragma once

#include <gpuwire/plugin.h>

#include "support/nodes.hpp"
#include "support/random_type.hpp"

// PERSISTENT(Bcast) is MPI_Bcast_init, by the name that this MPI has for it.
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define PERSISTENT(name) MPI_##name##_init
#else
#include <mpi-ext.h>
#define PERSISTENT(name) MPIX_##name##_init
#endif

namespace gw::test {

inline uint64_t counter(const std::string& name) {
  uint64_t value = 0;
  EXPECT_EQ(gpuwire_mpi_get_counter(name.c_str(), &value), GPUWIRE_SUCCESS);
  return value;
}

/// The "path/transport" that a large GPU message to another rank must take in this suite.
inline std::string expected_route(int peer) { return route_to(peer, "ipc/ipc"); }

inline int count_of(const MPI_Status& status, MPI_Datatype type = MPI_BYTE) {
  int count = -1;
  MPI_Get_count(&status, type, &count);
  return count;
}

inline bool has_threads() {
  int level = 0;
  MPI_Query_thread(&level);
  return level == MPI_THREAD_MULTIPLE;
}

inline int class_of(int code) {
  int error_class = -1;
  MPI_Error_class(code, &error_class);
  return error_class;
}

inline thread_local int handler_calls = 0;
// NOLINTNEXTLINE(cert-dcl50-cpp): the type is MPI's.
inline void count_handler_call(MPI_Comm*, int*, ...) { ++handler_calls; }

/// Owns a communicator, whose errors come back as codes.
class Comm {
 public:
  explicit Comm(const std::function<void(MPI_Comm*)>& make = [](MPI_Comm* c) {
    MPI_Comm_dup(MPI_COMM_WORLD, c);
  }) {
    make(&comm_);
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  }
  Comm(const Comm&) = delete;
  Comm& operator=(const Comm&) = delete;
  ~Comm() { MPI_Comm_free(&comm_); }
  operator MPI_Comm() const { return comm_; }

 private:
  MPI_Comm comm_ = MPI_COMM_NULL;
};

inline Comm reversed_world() {
  return Comm{[](MPI_Comm* c) { MPI_Comm_split(MPI_COMM_WORLD, 0, -rank(), c); }};
}

/// The even ranks against the odd ones.
inline Comm even_against_odd() {
  const Comm half{[](MPI_Comm* c) { MPI_Comm_split(MPI_COMM_WORLD, rank() % 2, rank(), c); }};
  return Comm{
      [&](MPI_Comm* c) { MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank() % 2, 0, c); }};
}

}  // namespace gw::test
