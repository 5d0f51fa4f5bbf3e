#include "plugin/errors.hpp"

#include <map>
#include <mutex>

#include "base/log.hpp"

namespace gw::plugin {
namespace {

int class_of(gpuwire_result result) {
  switch (result) {
    case GPUWIRE_ERR_ARGUMENT:
      return MPI_ERR_BUFFER;
    case GPUWIRE_ERR_TRUNCATED:
      return MPI_ERR_TRUNCATE;
    case GPUWIRE_ERR_NO_MEMORY:
      return MPI_ERR_NO_MEM;
    case GPUWIRE_ERR_UNSUPPORTED:
      return MPI_ERR_UNSUPPORTED_OPERATION;
    default:
      return MPI_ERR_OTHER;
  }
}

/// A code of this class for which MPI_Error_string gives the text, or else the class itself.
/// Codes are never freed, so each class has one, which keeps its latest text.
int code_for(int error_class, const std::string& text) {
  static std::mutex mutex;
  static std::map<int, int> codes;
  const std::lock_guard lock{mutex};
  if (!codes.contains(error_class)) {
    int code = 0;
    int found = 0;
    const bool works = PMPI_Add_error_code(error_class, &code) == MPI_SUCCESS &&
                       PMPI_Error_class(code, &found) == MPI_SUCCESS && found == error_class;
    codes[error_class] = works ? code : error_class;
  }
  const int code = codes[error_class];
  if (code != error_class) {
    warn_if_mpi_failed(
        PMPI_Add_error_string(code, text.substr(0, MPI_MAX_ERROR_STRING - 1).c_str()),
        "MPI_Add_error_string");
  }
  return code;
}

}  // namespace

int Failures::add(const Error& error, const ErrorTarget& target) {
  if (error.mpi_code() != MPI_SUCCESS) return add_raised(error.mpi_code());
  return add(class_of(error.code()), error.what(), target);
}

int Failures::add(int error_class, const std::string& what, const ErrorTarget& target) {
  const std::string text = cat(call_, ": ", what);
  if (!what.empty() && logs(LogLevel::warn)) print_line("error: " + text);
  // Programs compare with these classes themselves, which is what Open MPI returns.
  const bool plain = error_class == MPI_ERR_TRUNCATE || error_class == MPI_ERR_RMA_RANGE ||
                     error_class == MPI_ERR_RMA_SYNC;
  const int code = plain ? error_class : code_for(error_class, text);
  if (code_ == MPI_SUCCESS) {
    code_ = code;
    target_ = target;
  }
  return code;
}

void Failures::call_handler() const {
  const int result =
      target_.on_file != MPI_FILE_NULL ? PMPI_File_call_errhandler(target_.on_file, code_)
      : target_.on_window != MPI_WIN_NULL
          ? PMPI_Win_call_errhandler(target_.on_window, code_)
          : PMPI_Comm_call_errhandler(
                target_.on_comm == MPI_COMM_NULL ? MPI_COMM_WORLD : target_.on_comm, code_);
  if (result != code_) warn_if_mpi_failed(result, "the error handler");
}

int raise(const char* call, const ErrorTarget& target, const Error& error) {
  Failures failures{call};
  const int code = failures.add(error, target);
  failures.raise();
  return code;
}

int raise(const char* call, const ErrorTarget& target, int error_class, const std::string& text) {
  Failures failures{call};
  const int code = failures.add(error_class, text, target);
  failures.raise();
  return code;
}

}  // namespace gw::plugin
