// What a program on host memory sees at the edges: errors, threads, hints, and odd datatypes.
#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <barrier>
#include <deque>
#include <fstream>
#include <thread>

#include "base/posix.hpp"
#include "plugin/bare_mpi.hpp"
#include "plugin/plugin_support.hpp"

namespace gw::test {
namespace {

int other_rank() { return 1 - rank(); }

size_t peak_memory() {
  rusage use{};
  getrusage(RUSAGE_SELF, &use);
  return use.ru_maxrss * KiB;
}

void forget_peak_memory() {
  malloc_trim(0);
  std::ofstream{"/proc/self/clear_refs"} << 5;
}

TEST(HostProgram, ThreadsMayMeetATypeFirstAtTheSameTime) {
  if (!has_threads()) GTEST_SKIP() << "needs MPI_THREAD_MULTIPLE";
  for (int round = 0; round < 50; ++round) {
    MPI_Datatype made = MPI_DATATYPE_NULL;
    MPI_Type_vector(20, 1, 2, MPI_INT, &made);
    const Type type{made};
    std::barrier together{2};
    const auto receive = [&](int tag) {
      std::vector<int> out(20, round);
      std::vector<int> in(40, -1);
      together.arrive_and_wait();
      MPI_Sendrecv(out.data(), 20, MPI_INT, 0, tag, in.data(), 1, type, 0, tag, MPI_COMM_SELF,
                   MPI_STATUS_IGNORE);
      EXPECT_EQ(std::count(in.begin(), in.end(), round), 20);
    };
    const std::jthread second{receive, 1};
    receive(0);
  }
}

TEST(HostProgram, AProbeLeavesAMessageToTheThreadThatWaitsForIt) {
  if (!has_threads()) GTEST_SKIP() << "needs MPI_THREAD_MULTIPLE";
  const Comm comm;
  constexpr int kRounds = 200;
  std::array<int, 10> data{};
  for (int i = 0; i < 2 * kRounds && rank() == 0; ++i) {
    data[0] = i / 2;
    MPI_Send(data.data(), 10, MPI_INT, 1, i % 2, comm);
  }
  if (rank() != 1) return;
  const auto receive = [&](int tag) {
    for (int i = 0; i < kRounds; ++i) {
      std::array<int, 10> got{};
      if (tag == 1) MPI_Probe(0, tag, comm, MPI_STATUS_IGNORE);
      MPI_Recv(got.data(), 10, MPI_INT, 0, tag, comm, MPI_STATUS_IGNORE);
      EXPECT_EQ(got[0], i);
    }
  };
  const std::jthread second{receive, 1};
  receive(0);
}

TEST(HostProgram, AFreedReceiveIsOverOnceALaterMessageHasCome) {
  int value = 0;
  int token = 42;
  if (rank() == 0) {
    barrier();
    MPI_Ssend(&token, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
    MPI_Send(&token, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
    return;
  }
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&value, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
  MPI_Request_free(&request);
  barrier();
  MPI_Recv(&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  EXPECT_EQ(std::exchange(value, -1), 42);
  MPI_Iprobe(0, 9, MPI_COMM_WORLD, &token, MPI_STATUS_IGNORE);
  EXPECT_EQ(value, -1);
}

TEST(HostProgram, AProbedMessageEndsWithItsCommunicator) {
  for (int i = 0; i < 5; ++i) {
    const Comm comm;
    std::array<int, 10> data{i};
    MPI_Sendrecv_replace(data.data(), 10, MPI_INT, other_rank(), 0, other_rank(), 0, comm,
                         MPI_STATUS_IGNORE);
    EXPECT_EQ(data[0], i);
    data[0] = -1;
    MPI_Send(data.data(), 10, MPI_INT, other_rank(), 0, comm);
    MPI_Probe(other_rank(), 0, comm, MPI_STATUS_IGNORE);
  }
}

TEST(HostProgram, APersistentReceiveOutlivesItsTypeAndItsCommunicator) {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Datatype type = MPI_DATATYPE_NULL;
  std::array<MPI_Request, 2> requests{};
  std::array<int, 20> data{};
  MPI_Comm_dup(MPI_COMM_WORLD, &comm);
  MPI_Type_vector(2, 1, 2, MPI_INT, &type);
  MPI_Type_commit(&type);
  MPI_Recv_init(data.data(), 2, type, other_rank(), 0, comm, requests.data());
  MPI_Recv_init(data.data() + 10, 10, MPI_INT, other_rank(), 1, comm, &requests[1]);
  MPI_Type_free(&type);
  const std::vector<int> ones(10, 1);
  MPI_Send(ones.data(), 4, MPI_INT, other_rank(), 0, comm);
  MPI_Send(ones.data(), 10, MPI_INT, other_rank(), 1, comm);
  MPI_Probe(other_rank(), 1, comm, MPI_STATUS_IGNORE);
  MPI_Start(requests.data());
  MPI_Wait(requests.data(), MPI_STATUS_IGNORE);
  MPI_Comm_free(&comm);
  MPI_Start(&requests[1]);
  MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
  EXPECT_EQ(std::count(data.begin(), data.end(), 1), 14);
  for (MPI_Request& request : requests) MPI_Request_free(&request);
}

// MPICH lets the progress thread in if it runs an attribute's callback while it makes progress.
TEST(HostProgram, AReceiveMayBeTheLastUserOfItsTypeAndItsCommunicator) {
  for (int round = 0; round < 100; ++round) {
    std::vector<int> data(40, rank() == 0 ? round : -1);
    MPI_Request request = MPI_REQUEST_NULL;
    {
      const Comm comm;
      MPI_Datatype made = MPI_DATATYPE_NULL;
      MPI_Type_vector(4, 1, 2, MPI_INT, &made);
      const Type type{made};
      if (rank() == 1) MPI_Irecv(data.data(), 4, type, 0, 0, comm, &request);
      barrier();
      if (rank() == 0) MPI_Send(data.data(), 16, MPI_INT, 1, 0, comm);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT_EQ(data[2], round);
  }
}

/// The checks run in MPI_Finalize, after the plugin has closed. A suite runs this alone.
TEST(Finalize, LeavesTheProgramItsRequestsAndFinishesFreedOnes) {
  static MPI_Request persistent = MPI_REQUEST_NULL;
  static auto& received = *new std::deque<Block>;
  static Block& out = *new Block{usual_kind(), 1 * MiB};
  const auto check = [](MPI_Comm, int, void*, void*) {
    bool right = MPI_Request_free(&persistent) == MPI_SUCCESS;
    for (const Block& block : received) right = right && block.holds(5);
    if (!right) std::_Exit(EXIT_FAILURE);
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  ASSERT_EQ(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, check, &key, nullptr), MPI_SUCCESS);
  MPI_Comm_set_attr(MPI_COMM_WORLD, key, nullptr);
  MPI_Recv_init(&key, 1, MPI_INT, 0, 9, MPI_COMM_WORLD, &persistent);

  // Erroneous but common: a receive that is never completed, whose buffer goes. No GPU message
  // comes to this rank.
  MPI_Request request = MPI_REQUEST_NULL;
  if (rank() == 0)
    MPI_Irecv(map_pages(1 * MiB).get(), 1 * MiB, MPI_BYTE, 0, 8, MPI_COMM_WORLD, &request);

  for (const gpuwire_memory kind : {kPageable, usual_kind()}) {
    if (rank() == 0) break;
    MPI_Irecv(received.emplace_back(kind, out.size()).data(), 1 * MiB, MPI_BYTE, 0, 0,
              MPI_COMM_WORLD, &request);
    MPI_Request_free(&request);
  }
  // The attributes of MPI_COMM_SELF go first, so rank 1 is in MPI_Finalize when these are sent.
  const auto send = [](MPI_Comm, int, void*, void*) {
    std::this_thread::sleep_for(std::chrono::milliseconds{200});
    for (int i = 0; i < 2; ++i)
      MPI_Send(out.fill(5).data(), 1 * MiB, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    return MPI_SUCCESS;
  };
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, send, &key, nullptr);
  if (rank() == 0) MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
}

TEST(HostProgram, ProbesKeepToTheHintsOfTheCommunicator) {
  MPI_Info hints = MPI_INFO_NULL;
  MPI_Info_create(&hints);
  for (const char* hint :
       {"mpi_assert_no_any_tag", "mpi_assert_no_any_source", "mpi_assert_exact_length"})
    MPI_Info_set(hints, hint, "true");
  const Comm comm{[&](MPI_Comm* c) { MPI_Comm_dup_with_info(MPI_COMM_WORLD, hints, c); }};
  MPI_Info_free(&hints);
  for (const int count : {1, 10}) {
    std::array<int, 10> data{count};
    MPI_Send(data.data(), count, MPI_INT, other_rank(), count, comm);
  }
  for (const int count : {10, 1}) {
    std::array<int, 10> data{};
    MPI_Status status{};
    MPI_Probe(other_rank(), count, comm, &status);
    EXPECT_EQ(count_of(status, MPI_INT), count);
    MPI_Recv(data.data(), count, MPI_INT, other_rank(), count, comm, MPI_STATUS_IGNORE);
    EXPECT_EQ(data[0], count);
  }
}

TEST(HostProgram, ARefusedSendrecvHasNoEffect) {
  const Comm comm;
  for (const gpuwire_memory kind : {kPageable, usual_kind()}) {
    Block out{kind, 100};
    const Block in{kind, 100};
    out.fill(1);
    MPI_Request sent = MPI_REQUEST_NULL;
    MPI_Isend(out.data(), 100, MPI_BYTE, other_rank(), 0, comm, &sent);
    MPI_Probe(other_rank(), 0, comm, MPI_STATUS_IGNORE);
    EXPECT_EQ(class_of(MPI_Sendrecv(out.data(), 8, MPI_BYTE, 99, 0, in.data(), 100, MPI_BYTE,
                                    other_rank(), 0, comm, MPI_STATUS_IGNORE)),
              MPI_ERR_RANK);
    EXPECT_EQ(class_of(MPI_Sendrecv(out.data(), 8, MPI_BYTE, other_rank(), 1, in.data(), 100,
                                    MPI_BYTE, 99, 0, comm, MPI_STATUS_IGNORE)),
              MPI_ERR_RANK);
    barrier();
    MPI_Recv(in.data(), 100, MPI_BYTE, other_rank(), 0, comm, MPI_STATUS_IGNORE);
    MPI_Wait(&sent, MPI_STATUS_IGNORE);
    EXPECT_TRUE(in.holds(1));
    int found = 0;
    MPI_Iprobe(other_rank(), 1, comm, &found, MPI_STATUS_IGNORE);
    EXPECT_EQ(found, 0);
    barrier();
  }
}

TEST(HostProgram, ATruncatedPersistentReceiveFailsInEveryWait) {
  const Comm comm;
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  std::array<char, 200> data{};
  for (int how = 0; how < 6; ++how) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Status status{};
    int index = 0;
    MPI_Recv_init(data.data(), how < 3 ? 8 : 50, MPI_CHAR, other_rank(), 0, comm, &request);
    MPI_Start(&request);
    MPI_Send(data.data() + 100, 100, MPI_CHAR, other_rank(), 0, comm);
    const int code = how % 3 == 0   ? MPI_Wait(&request, &status)
                     : how % 3 == 1 ? MPI_Waitany(1, &request, &index, &status)
                                    : MPI_Waitall(1, &request, &status);
    EXPECT_EQ(class_of(class_of(code) == MPI_ERR_IN_STATUS ? status.MPI_ERROR : code),
              MPI_ERR_TRUNCATE)
        << how;
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
  }
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

// NOLINTNEXTLINE(cert-dcl50-cpp): the type is MPI's.
void throwing_handler(MPI_Comm*, int* code, ...) { throw std::range_error{cat(class_of(*code))}; }

TEST(HostProgram, AnErrorHandlerMayThrow) {
  const Comm comm;
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_create_errhandler(throwing_handler, &handler);
  MPI_Comm_set_errhandler(comm, handler);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);  // MPICH 4.0 calls this one for a receive.
  MPI_Errhandler_free(&handler);
  std::array<char, 200> data{};
  EXPECT_THROW(MPI_Send(data.data(), 1, MPI_CHAR, 99, 0, comm), std::range_error);
  for (const int room : {4, 30, 50}) {
    for (int how = 0; how < 4; ++how) {
      MPI_Request request = MPI_REQUEST_NULL;
      int index = 0;
      MPI_Send(data.data() + 100, room + 20, MPI_CHAR, other_rank(), 0, comm);
      if (how > 0) MPI_Irecv(data.data(), room, MPI_CHAR, other_rank(), 0, comm, &request);
      EXPECT_THROW(
          how == 0 ? MPI_Recv(data.data(), room, MPI_CHAR, other_rank(), 0, comm, MPI_STATUS_IGNORE)
          : how == 1 ? MPI_Wait(&request, MPI_STATUS_IGNORE)
          : how == 2 ? MPI_Waitany(1, &request, &index, MPI_STATUS_IGNORE)
                     : MPI_Waitall(1, &request, MPI_STATUSES_IGNORE),
          std::range_error);
    }
  }
  data[0] = static_cast<char>(rank());
  MPI_Sendrecv_replace(data.data(), 1, MPI_CHAR, other_rank(), 0, other_rank(), 0, comm,
                       MPI_STATUS_IGNORE);
  EXPECT_EQ(data[0], other_rank());
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

void count_handler_calls_of(MPI_Comm comm) {
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_create_errhandler(count_handler_call, &handler);
  MPI_Comm_set_errhandler(comm, handler);
  MPI_Errhandler_free(&handler);
}

/// After this, the plugin looks at every receive into host memory.
void receive_an_envelope(MPI_Comm comm) {
  const Block out{usual_kind(), 64 * KiB};
  const Block in{kPageable, out.size()};
  MPI_Sendrecv(out.data(), 64 * KiB, MPI_BYTE, other_rank(), 0, in.data(), 64 * KiB, MPI_BYTE,
               other_rank(), 0, comm, MPI_STATUS_IGNORE);
}

TEST(HostProgram, OnlyTheCallThatCompletesAReceiveCallsItsErrorHandler) {
  const Comm comm;
  count_handler_calls_of(comm);
  count_handler_calls_of(MPI_COMM_WORLD);
  receive_an_envelope(comm);
  std::array<char, 100> data{};
  for (const int room : {4, 40, 50}) {
    handler_calls = 0;
    // While a probe keeps a message of an envelope's size, the plugin makes all matched receives.
    MPI_Send(data.data(), 40, MPI_CHAR, other_rank(), 1, comm);
    MPI_Send(data.data(), 100, MPI_CHAR, other_rank(), 2, comm);
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Probe(other_rank(), 1, comm, MPI_STATUS_IGNORE);
    MPI_Mprobe(other_rank(), 2, comm, &message, MPI_STATUS_IGNORE);
    MPI_Imrecv(data.data(), room, MPI_CHAR, &message, &request);
    for (int i = 0, found = 0; i < 10; ++i)
      MPI_Iprobe(other_rank(), 3, comm, &found, MPI_STATUS_IGNORE);
    EXPECT_EQ(handler_calls, 0) << room;
    EXPECT_EQ(class_of(MPI_Wait(&request, MPI_STATUS_IGNORE)), MPI_ERR_TRUNCATE) << room;
    EXPECT_EQ(handler_calls, 1) << room;
    MPI_Recv(data.data(), 40, MPI_CHAR, other_rank(), 1, comm, MPI_STATUS_IGNORE);
  }
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
}

/// The handler of MPI_COMM_WORLD would end the job.
TEST(HostProgram, ATruncatedPersistentReceiveCallsOnlyItsCommunicatorsHandler) {
  const Comm comm;
  count_handler_calls_of(comm);
  receive_an_envelope(comm);
  std::array<char, 200> data{};
  for (const int room : {4, 40, 50}) {
    handler_calls = 0;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Recv_init(data.data(), room, MPI_CHAR, other_rank(), 0, comm, &request);
    MPI_Start(&request);
    MPI_Send(data.data() + 100, 100, MPI_CHAR, other_rank(), 0, comm);
    EXPECT_EQ(class_of(MPI_Wait(&request, MPI_STATUS_IGNORE)), MPI_ERR_TRUNCATE) << room;
    EXPECT_EQ(handler_calls, 1) << room;
    if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
  }
}

/// Sends the type's bytes from `kind` of memory, and checks them and the gaps in host memory.
void expect_receives_into(MPI_Datatype type, int count, gpuwire_memory kind) {
  const TypedBlock in{kPageable, type, count, 1};
  const TypedBlock model{kPageable, type, count, 2};
  const std::vector<char> bytes = model.packed();
  const Block out{kind, bytes.size()};
  runtime::copy(out.data(), bytes.data(), bytes.size());
  MPI_Sendrecv(out.data(), static_cast<int>(bytes.size()), MPI_PACKED, other_rank(), 0, in.origin(),
               count, type, other_rank(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  EXPECT_TRUE(in.holds(bytes));
}

// A suite runs these alone. An earlier peak would hide a copy, and MPICH 4.0.2 packs some types
// wrongly once a process has held hundreds.
TEST(LargeTypes, CostAHostReceiveNoMemory) {
  MPI_Datatype made = MPI_DATATYPE_NULL;
  MPI_Type_create_darray(4, 1, 2, std::array{3000, 3000}.data(),
                         std::array<int, 2>{MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_CYCLIC}.data(),
                         std::array{1, 3}.data(), std::array{2, 2}.data(), MPI_ORDER_C, MPI_DOUBLE,
                         &made);
  const Type matrix{made};
  MPI_Type_create_struct(2, std::array{3, 1}.data(), std::array<MPI_Aint, 2>{0, 24}.data(),
                         std::array<MPI_Datatype, 2>{MPI_DOUBLE, MPI_INT}.data(), &made);
  const Type particle{made};
  std::vector<double> data(size_t{3000} * 3000);
  for (const auto& [type, count] : {std::pair<MPI_Datatype, int>{matrix, 1}, {particle, 2000000}}) {
    size_t before = 0;
    for (const bool bare : {true, false}) {
      before = peak_memory();
      std::fill(data.begin(), data.end(), rank() == 0 ? 1.5 : 0);
      rank() == 0 ? MPI_Send(data.data(), count, type, 1, 0, MPI_COMM_WORLD)
                  : (bare ? BARE(Recv) : MPI_Recv)(data.data(), count, type, 0, 0, MPI_COMM_WORLD,
                                                   MPI_STATUS_IGNORE);
    }
    EXPECT_LT(peak_memory() - before, 8 * MiB);
    EXPECT_GE(std::count(data.begin(), data.end(), 1.5), 1500 * 1500);
  }
}

TEST(LargeTypes, ALongListIsNotCopiedForAHostReceive) {
  constexpr int kBlocks = 1'000'000;
  std::vector<MPI_Aint> offsets(kBlocks);
  for (int i = 0; i < kBlocks; ++i) offsets[i] = 4 * i + i % 7 % 3;
  MPI_Datatype made = MPI_DATATYPE_NULL;
  MPI_Type_create_hindexed_block(kBlocks, 1, offsets.data(), MPI_CHAR, &made);
  const Type list{made};
  MPI_Type_create_resized(list, 0, MPI_Aint{4} * kBlocks, &made);
  const Type resized{made};
  MPI_Type_create_struct(2, std::array{64, 1}.data(), std::array<MPI_Aint, 2>{0, 64}.data(),
                         std::array<MPI_Datatype, 2>{MPI_CHAR, list}.data(), &made);
  const Type with_header{made};
  const std::vector<char> sent(kBlocks, 1);
  std::vector<char> data(4 * kBlocks + 64);
  for (const MPI_Datatype type : std::array<MPI_Datatype, 3>{list, resized, with_header}) {
    size_t before = 0;
    for (const bool bare : {true, false}) {
      forget_peak_memory();
      before = peak_memory();
      std::fill(data.begin(), data.end(), 0);
      (bare ? BARE(Sendrecv) : MPI_Sendrecv)(sent.data(), kBlocks, MPI_CHAR, other_rank(), 0,
                                             data.data(), 1, type, other_rank(), 0, MPI_COMM_WORLD,
                                             MPI_STATUS_IGNORE);
    }
    EXPECT_LT(peak_memory() - before, 4 * MiB);
    EXPECT_EQ(std::count(data.begin(), data.end(), 1), kBlocks);
  }
}

TEST(LargeTypes, FindAnEnvelopeInAnyTypeThatHoldsALongList) {
  std::mt19937_64 random{1};
  for (int round = 0; round < 150; ++round) {
    SCOPED_TRACE(round);
    const Type list = random_long_list(random, random_type(random, round % 2));
    const Type outer = random_type_from(random, list, 0);
    for (const MPI_Datatype type : std::array<MPI_Datatype, 2>{list, outer})
      expect_receives_into(type, 2, usual_kind());
  }
}

MPI_Datatype after_an_int(MPI_Datatype element) {
  MPI_Datatype made = MPI_DATATYPE_NULL;
  MPI_Type_create_struct(3, std::array{1, 1, 2}.data(), std::array<MPI_Aint, 3>{0, 32, 96}.data(),
                         std::array<MPI_Datatype, 3>{MPI_INT, element, element}.data(), &made);
  return made;
}

TEST(LargeTypes, MayHaveElementsThatAnEnvelopeSplits) {
  for (const MPI_Datatype element : {MPI_C_DOUBLE_COMPLEX, MPI_C_LONG_DOUBLE_COMPLEX}) {
    // The model has bytes instead, since MPICH's MPI_Unpack skips the padding of a long double.
    int size = 0;
    MPI_Datatype made = MPI_DATATYPE_NULL;
    MPI_Type_size(element, &size);
    MPI_Type_contiguous(size, MPI_BYTE, &made);
    const Type model{after_an_int(Type{made})};
    const TypedBlock in{kPageable, model, 2, 1};
    const std::vector<char> bytes = TypedBlock{kPageable, model, 2, 2}.packed();
    const Block out{usual_kind(), bytes.size()};
    runtime::copy(out.data(), bytes.data(), bytes.size());
    MPI_Sendrecv(out.data(), static_cast<int>(bytes.size()), MPI_PACKED, other_rank(), 0,
                 in.origin(), 2, Type{after_an_int(element)}, other_rank(), 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    EXPECT_TRUE(in.holds(bytes));
  }
}

TEST(LargeTypes, AStructMayTakeThePlaceOfItsMember) {
  for (const int count : {1, 300}) {
    std::vector<MPI_Datatype> types(count, MPI_INT);
    std::vector<MPI_Aint> offsets(count);
    for (int i = 0; i < count; ++i) offsets[i] = 8 + 12 * i;
    MPI_Type_create_struct(count, std::vector<int>(count, 2).data(), offsets.data(), types.data(),
                           types.data());
    expect_receives_into(Type{types[0]}, 9, usual_kind());
  }
}

TEST(LargeTypes, MayNestThousandsDeep) {
  MPI_Datatype made = MPI_DATATYPE_NULL;
  MPI_Type_vector(30, 1, 2, MPI_INT, &made);
  for (int depth = 0; depth < 2000; ++depth) {
    MPI_Datatype inner = made;
    MPI_Type_contiguous(1, inner, &made);
    MPI_Type_free(&inner);
  }
  const Type type{made};
  expect_receives_into(type, 2, kPageable);
  expect_receives_into(type, 2, usual_kind());
}

/// Until a host receive has met an envelope, the MPI completes such receives. So a suite runs each
/// of these alone.
class FirstEnvelope : public testing::TestWithParam<std::string> {};

TEST_P(FirstEnvelope, IsFoundBy) {
  SKIP_WITHOUT_GPU();
  const std::array sizes{100000, 4, 100};
  if (rank() == 0) {
    barrier();
    for (int i = 0; i < 3; ++i) {
      Block out{kDevice, static_cast<size_t>(sizes.at(i))};
      MPI_Ssend(out.fill(i).data(), sizes.at(i), MPI_BYTE, 1, i, MPI_COMM_WORLD);
    }
    if (GetParam() == "Barrier") MPI_Barrier(MPI_COMM_WORLD);
    return;
  }
  std::deque<Block> in;
  std::array<MPI_Request, 3> requests{};
  std::array<MPI_Status, 3> statuses{};
  for (int i = 0; i < 3; ++i) {
    MPI_Datatype made = MPI_DATATYPE_NULL;
    MPI_Type_vector(sizes.at(i) / 2, 2, 2, MPI_BYTE, &made);
    MPI_Irecv(in.emplace_back(kPageable, sizes.at(i)).data(), 1, Type{made}, 0, i, MPI_COMM_WORLD,
              &requests.at(i));
  }
  barrier();
  if (GetParam() == "Barrier") MPI_Barrier(MPI_COMM_WORLD);
  for (int done = 0; done < 3;) {
    std::array<int, 3> indices{};
    int found = 1;
    if (GetParam() == "Testall") {
      MPI_Testall(3, requests.data(), &found, statuses.data());
      found *= 3;
    } else if (GetParam() == "Testsome") {
      MPI_Testsome(3, requests.data(), &found, indices.data(), &statuses.at(done));
    } else if (GetParam() == "Waitany") {
      MPI_Waitany(3, requests.data(), indices.data(), &statuses.at(done));
    } else {
      MPI_Test(&requests.at(done), &found, &statuses.at(done));
    }
    done += found;
  }
  for (const MPI_Status& status : statuses) EXPECT_EQ(count_of(status), sizes.at(status.MPI_TAG));
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(requests.at(i), MPI_REQUEST_NULL);
    EXPECT_TRUE(in[i].holds(i));
  }
}

INSTANTIATE_TEST_SUITE_P(All, FirstEnvelope,
                         testing::Values("Test", "Testall", "Testsome", "Waitany", "Barrier"),
                         [](const auto& test) { return test.param; });

#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
TEST(HostProgram, MayAskForTheStatusOfSeveralRequests) {
  for (const gpuwire_memory kind : {kPageable, usual_kind()}) {
    Block out{kind, 8};
    const Block in{kind, 8};
    std::array<MPI_Request, 3> requests{MPI_REQUEST_NULL};
    std::array<MPI_Status, 3> statuses{};
    std::array<int, 3> indices{};
    MPI_Irecv(in.data(), 8, MPI_BYTE, other_rank(), 7, MPI_COMM_WORLD, &requests[1]);
    MPI_Isend(out.fill(1).data(), 8, MPI_BYTE, other_rank(), 7, MPI_COMM_WORLD, &requests[2]);
    int found = 0;
    while (found == 0) MPI_Request_get_status_all(3, requests.data(), &found, statuses.data());
    EXPECT_TRUE(in.holds(1));
    EXPECT_EQ(statuses[1].MPI_TAG, 7);
    MPI_Request_get_status_any(2, requests.data(), indices.data(), &found, statuses.data());
    EXPECT_EQ(indices[0], 1);
    MPI_Request_get_status_some(3, requests.data(), &found, indices.data(), statuses.data());
    EXPECT_EQ(found, 2);
    EXPECT_NE(requests[1], MPI_REQUEST_NULL);
    MPI_Waitall(3, requests.data(), MPI_STATUSES_IGNORE);
  }
}
#endif

}  // namespace
}  // namespace gw::test
