// Owners of MPI handles, and agreement between ranks.
// The library calls PMPI_*, so that it never meets the plugin's or a profiler's wrappers.
#pragma once

#include <mpi.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/error.hpp"

namespace gw {

[[noreturn]] void throw_mpi_error(int code, const char* call);
/// For destructors.
void warn_if_mpi_failed(int code, const char* call) noexcept;

inline void check_mpi(int code, const char* call) {
  if (code != MPI_SUCCESS) throw_mpi_error(code, call);
}

/// The failure of a call on a communicator that may be the program's, with its own error handler.
Error raised_error(int code);
inline void pass_on(int code) {
  if (code != MPI_SUCCESS) throw raised_error(code);
}

/// Where a message goes to or comes from, in the ranks of `comm`.
struct Address {
  int rank;
  int tag;
  MPI_Comm comm;
};

/// GW_MPI(Barrier, comm) calls PMPI_Barrier(comm) and throws if it fails.
#define GW_MPI(name, ...) ::gw::check_mpi(PMPI_##name(__VA_ARGS__), "MPI_" #name)

/// GW_COUNTED(Recv) is the form of PMPI_Recv that takes a WidestCount, the widest that this MPI
/// has.
#if MPI_VERSION >= 4
using WidestCount = MPI_Count;
#define GW_COUNTED(name) PMPI_##name##_c
#else
using WidestCount = int;
#define GW_COUNTED(name) PMPI_##name
#endif

/// A communicator of our own, whose errors come back as codes.
class Communicator {
 public:
  static Communicator duplicate(MPI_Comm comm);
  /// Takes over one that has just been made.
  static std::unique_ptr<Communicator> adopt(MPI_Comm comm);
  /// The ranks of `comm` that share memory with this one.
  static Communicator node_of(MPI_Comm comm);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  MPI_Comm get() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  // Collectives.
  void broadcast(std::string& text, int root) const;
  /// The error of the lowest rank that has one, with that rank named.
  std::optional<Error> first_error(const std::optional<Error>& own) const;
  /// Runs `step`. If it throws on any rank, this throws on all.
  void together(const std::function<void()>& step) const;

 private:
  explicit Communicator(MPI_Comm comm);

  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 0;
};

class Group {
 public:
  /// The ranks that a message on `comm` can go to.
  explicit Group(MPI_Comm comm) {
    int inter = 0;
    GW_MPI(Comm_test_inter, comm, &inter);
    check_mpi((inter != 0 ? PMPI_Comm_remote_group : PMPI_Comm_group)(comm, &group_),
              "MPI_Comm_group");
  }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() { warn_if_mpi_failed(PMPI_Group_free(&group_), "MPI_Group_free"); }

  MPI_Group get() const { return group_; }
  /// For each of its ranks; MPI_UNDEFINED if the other group lacks it.
  std::vector<int> ranks_in(const Group& other) const;
  /// MPI_UNDEFINED if either group lacks it.
  int rank_in(const Group& other, int rank) const {
    int size = 0;
    int translated = MPI_UNDEFINED;
    GW_MPI(Group_size, group_, &size);
    if (rank >= 0 && rank < size)
      GW_MPI(Group_translate_ranks, group_, 1, &rank, other.group_, &translated);
    return translated;
  }

 private:
  MPI_Group group_ = MPI_GROUP_NULL;
};

/// Commits a new datatype, and frees it.
class OwnedType {
 public:
  explicit OwnedType(MPI_Datatype type) : type_{type} { GW_MPI(Type_commit, &type_); }
  OwnedType(const OwnedType&) = delete;
  OwnedType& operator=(const OwnedType&) = delete;
  ~OwnedType() { warn_if_mpi_failed(PMPI_Type_free(&type_), "MPI_Type_free"); }

  MPI_Datatype get() const { return type_; }

 private:
  MPI_Datatype type_;
};

int rank_in(MPI_Comm comm);
int size_of(MPI_Comm comm);
/// The largest tag that this MPI accepts.
int max_tag();
/// MPI_Finalize deletes the attributes of MPI_COMM_SELF first, the newest first, while MPI still
/// works. This sets one, which stays until then.
void call_at_finalize(MPI_Comm_delete_attr_function* callback);
/// Tests a request, and frees it if it is complete.
/// As MPI_Isend, or as MPI_Send_init and MPI_Start.
MPI_Request start_byte_send(std::span<const std::byte> bytes, const Address& to, bool persistent);
/// Frees the request once it has completed, even a persistent one.
bool test_request(MPI_Request& request, MPI_Status* status = MPI_STATUS_IGNORE);
/// For a request that has completed, and may have been persistent.
void free_if_persistent(MPI_Request& request);
bool was_cancelled(const MPI_Status& status);
size_t byte_count(const MPI_Status& status);
void set_byte_count(MPI_Status& status, size_t size);

}  // namespace gw
