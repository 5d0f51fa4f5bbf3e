#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <memory_resource>
#include <unordered_map>
#include <utility>
#include <vector>

#include "plugin/operation.hpp"

namespace gw::plugin {

using OperationPtr = std::unique_ptr<Operation>;

/// The requests that the plugin has handed out. Each handle is a real one of the MPI's, which the
/// MPI never completes, so it is unique and converts to Fortran. Needs the lock, except any().
class Requests {
 public:
  struct Entry {
    OperationPtr operation;               ///< Null while a persistent request is inactive.
    std::function<OperationPtr()> start;  ///< Empty unless it is persistent.
  };

  explicit Requests(std::pmr::memory_resource* memory) : entries_{memory} {}
  Requests(const Requests&) = delete;
  Requests& operator=(const Requests&) = delete;
  ~Requests();

  bool any() const { return count_.load(std::memory_order_relaxed) > 0; }
  MPI_Request add(OperationPtr operation);
  /// `handle` is a persistent request with the program's own arguments, which is never started.
  /// It keeps their communicator and datatype alive.
  void add_persistent(MPI_Request handle, std::function<OperationPtr()> start);
  /// Null if the handle is the MPI's own.
  Entry* find(MPI_Request handle);
  /// Takes the finished operation out. Frees the handle unless it is persistent.
  OperationPtr retire(MPI_Request& handle);
  /// As MPI_Request_free: the operation runs on unwatched.
  void free(MPI_Request& handle);
  void reap_orphans();

 private:
  void erase(MPI_Request& handle);

  std::pmr::unordered_map<MPI_Request, Entry> entries_;
  std::atomic<size_t> count_{0};
  std::vector<MPI_Request> spare_handles_;
  std::list<OperationPtr> orphans_;
};

}  // namespace gw::plugin
