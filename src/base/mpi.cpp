#include "base/mpi.hpp"

#include <array>
#include <numeric>

#include "base/log.hpp"

namespace gw {
namespace {

std::string failure_text(int code, const char* call) {
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  const bool known = PMPI_Error_string(code, text.data(), &length) == MPI_SUCCESS;
  return cat(call, " failed: ", known ? text.data() : cat("code ", code));
}

}  // namespace

void throw_mpi_error(int code, const char* call) {
  throw Error{GPUWIRE_ERR_MPI, failure_text(code, call)};
}

Error raised_error(int code) { return Error::raised_by_mpi(code, failure_text(code, "the MPI")); }

void warn_if_mpi_failed(int code, const char* call) noexcept {
  if (code != MPI_SUCCESS) log(LogLevel::warn, failure_text(code, call));
}

Communicator Communicator::duplicate(MPI_Comm comm) {
  MPI_Comm copy = MPI_COMM_NULL;
  GW_MPI(Comm_dup, comm, &copy);
  return Communicator{copy};
}

std::unique_ptr<Communicator> Communicator::adopt(MPI_Comm comm) {
  return std::unique_ptr<Communicator>{new Communicator{comm}};
}

Communicator Communicator::node_of(MPI_Comm comm) {
  MPI_Comm node = MPI_COMM_NULL;
  GW_MPI(Comm_split_type, comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  return Communicator{node};
}

Communicator::Communicator(MPI_Comm comm)
    : comm_{comm}, rank_{rank_in(comm)}, size_{size_of(comm)} {
  GW_MPI(Comm_set_errhandler, comm_, MPI_ERRORS_RETURN);
}

Communicator::~Communicator() { warn_if_mpi_failed(PMPI_Comm_free(&comm_), "MPI_Comm_free"); }

void Communicator::broadcast(std::string& text, int root) const {
  auto length = static_cast<int>(text.size());
  GW_MPI(Bcast, &length, 1, MPI_INT, root, comm_);
  text.resize(static_cast<size_t>(length));
  GW_MPI(Bcast, text.data(), length, MPI_CHAR, root, comm_);
}

std::optional<Error> Communicator::first_error(const std::optional<Error>& own) const {
  int first = own ? rank_ : size_;
  GW_MPI(Allreduce, MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, comm_);
  if (first == size_) return std::nullopt;
  int code = own ? own->code() : GPUWIRE_SUCCESS;
  std::string text = own ? own->what() : "";
  GW_MPI(Bcast, &code, 1, MPI_INT, first, comm_);
  broadcast(text, first);
  return Error{static_cast<gpuwire_result>(code), "rank ", first, ": ", text};
}

void Communicator::together(const std::function<void()>& step) const {
  if (const auto error = first_error(error_of(step))) throw Error{*error};
}

std::vector<int> Group::ranks_in(const Group& other) const {
  int size = 0;
  GW_MPI(Group_size, group_, &size);
  std::vector<int> own(size);
  std::iota(own.begin(), own.end(), 0);
  std::vector<int> translated(size);
  GW_MPI(Group_translate_ranks, group_, size, own.data(), other.group_, translated.data());
  return translated;
}

int rank_in(MPI_Comm comm) {
  int rank = 0;
  GW_MPI(Comm_rank, comm, &rank);
  return rank;
}

int size_of(MPI_Comm comm) {
  int size = 0;
  GW_MPI(Comm_size, comm, &size);
  return size;
}

void call_at_finalize(MPI_Comm_delete_attr_function* callback) {
  int key = MPI_KEYVAL_INVALID;
  GW_MPI(Comm_create_keyval, MPI_COMM_NULL_COPY_FN, callback, &key, nullptr);
  GW_MPI(Comm_set_attr, MPI_COMM_SELF, key, nullptr);
  GW_MPI(Comm_free_keyval, &key);
}

int max_tag() {
  constexpr int kGuaranteed = 32767;
  int* bound = nullptr;
  int found = 0;
  GW_MPI(Comm_get_attr, MPI_COMM_WORLD, MPI_TAG_UB, &bound, &found);
  return found != 0 ? *bound : kGuaranteed;
}

MPI_Request start_byte_send(std::span<const std::byte> bytes, const Address& to, bool persistent) {
  MPI_Request request = MPI_REQUEST_NULL;
  pass_on((persistent ? PMPI_Send_init : PMPI_Isend)(bytes.data(), static_cast<int>(bytes.size()),
                                                     MPI_BYTE, to.rank, to.tag, to.comm, &request));
  if (persistent) pass_on(PMPI_Start(&request));
  return request;
}

bool test_request(MPI_Request& request, MPI_Status* status) {
  int done = 0;
  GW_MPI(Test, &request, &done, status);
  if (done != 0) free_if_persistent(request);
  return done != 0;
}

void free_if_persistent(MPI_Request& request) {
  if (request != MPI_REQUEST_NULL)
    warn_if_mpi_failed(PMPI_Request_free(&request), "MPI_Request_free");
}

bool was_cancelled(const MPI_Status& status) {
  int cancelled = 0;
  GW_MPI(Test_cancelled, &status, &cancelled);
  return cancelled != 0;
}

size_t byte_count(const MPI_Status& status) {
  int small = 0;  // Several times quicker than the call for any size.
  GW_MPI(Get_count, &status, MPI_BYTE, &small);
  if (small != MPI_UNDEFINED) return static_cast<size_t>(small);
  MPI_Count count = 0;
  GW_MPI(Get_elements_x, &status, MPI_BYTE, &count);
  return static_cast<size_t>(count);
}

void set_byte_count(MPI_Status& status, size_t size) {
  GW_MPI(Status_set_elements_x, &status, MPI_BYTE, static_cast<MPI_Count>(size));
}

}  // namespace gw
