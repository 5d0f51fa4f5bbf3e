// Our errors, as MPI's.
#pragma once

#include <new>

#include "base/mpi.hpp"

namespace gw::plugin {

/// The object whose error handler a call uses. MPICH's handles are all ints, hence the names.
struct ErrorTarget {
  static ErrorTarget comm(MPI_Comm comm) { return {comm, MPI_WIN_NULL, MPI_FILE_NULL}; }
  static ErrorTarget window(MPI_Win window) { return {MPI_COMM_WORLD, window, MPI_FILE_NULL}; }
  static ErrorTarget file(MPI_File file) { return {MPI_COMM_WORLD, MPI_WIN_NULL, file}; }

  MPI_Comm on_comm;
  MPI_Win on_window;
  MPI_File on_file;
};

/// The errors of one call. As in the MPI, the error handler hears only of the first.
class Failures {
 public:
  explicit Failures(const char* call) : call_{call} {}

  /// Prints the error unless the MPI has raised it, and returns its code.
  int add(const Error& error, const ErrorTarget& target);
  int add(int error_class, const std::string& what, const ErrorTarget& target);
  /// For a code with which the handler has been called.
  int add_raised(int code) {
    raised_ = true;
    return code;
  }
  bool any() const { return raised_ || code_ != MPI_SUCCESS; }
  /// Calls the handler, if that is still due. It may throw anything.
  void raise() const {
    if (code_ != MPI_SUCCESS && !raised_) call_handler();
  }

 private:
  void call_handler() const;

  const char* call_;
  ErrorTarget target_{};
  int code_ = MPI_SUCCESS;
  bool raised_ = false;
};

/// Unless the MPI has done so: prints the error and calls the error handler. Returns the code that
/// the call should.
int raise(const char* call, const ErrorTarget& target, const Error& error);

/// The same for an error of one of MPI's own classes.
int raise(const char* call, const ErrorTarget& target, int error_class, const std::string& text);

/// Runs `body`, which returns an MPI code. Only what the program's error handler throws gets out.
/// For a call that tells the program nothing of other ranks.
template <class Body>
int guarded_local(const char* call, const ErrorTarget& target, const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    return raise(call, target, error);
  } catch (const std::bad_alloc&) {
    return raise(call, target, Error{GPUWIRE_ERR_NO_MEMORY, "out of host memory."});
  }
}

/// From what a call has received, the program may conclude that a freed receive is over, and use
/// its buffer. So this has the plugin finish them. Takes the lock if there are any.
void finish_freed_receives();

/// For any call.
template <class Body>
int guarded(const char* call, const ErrorTarget& target, const Body& body) {
  return guarded_local(call, target, [&] {
    const int code = body();
    finish_freed_receives();
    return code;
  });
}

}  // namespace gw::plugin
