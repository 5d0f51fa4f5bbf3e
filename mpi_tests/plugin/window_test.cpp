// One-sided calls. Each rank accesses the next one's memory, unless a test says otherwise.
#include <numeric>
#include <thread>

#include "plugin/plugin_support.hpp"

namespace gw::test {
namespace {

int target() { return (rank() + 1) % ranks(); }
int origin() { return (rank() + ranks() - 1) % ranks(); }

enum class Sync { fence, post, lock, lock_all, requests, kCount };

/// A window over `size` bytes from `base`, in which displacements count bytes from there.
class Win {
 public:
  Win(void* base, size_t size, bool dynamic) : base_{base}, dynamic_{dynamic}, starts_(ranks()) {
    const auto bytes = static_cast<MPI_Aint>(size);
    EXPECT_EQ(dynamic ? MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win_)
                      : MPI_Win_create(base, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win_),
              MPI_SUCCESS);
    MPI_Win_set_errhandler(win_, MPI_ERRORS_RETURN);
    if (!dynamic) return;
    EXPECT_EQ(MPI_Win_attach(win_, base, bytes), MPI_SUCCESS);
    const auto own = static_cast<MPI_Aint>(address_of(base));
    PMPI_Allgather(&own, 1, MPI_AINT, starts_.data(), 1, MPI_AINT, MPI_COMM_WORLD);
  }
  Win(const Block& block, bool dynamic) : Win{block.data(), block.size(), dynamic} {}
  Win(const Win&) = delete;
  Win& operator=(const Win&) = delete;
  ~Win() {
    barrier();
    EXPECT_EQ(dynamic_ ? MPI_Win_detach(win_, base_) : MPI_SUCCESS, MPI_SUCCESS);
    EXPECT_EQ(MPI_Win_free(&win_), MPI_SUCCESS);
  }

  operator MPI_Win() const { return win_; }
  MPI_Aint at(MPI_Aint offset, int rank = target()) const { return starts_[rank] + offset; }

  /// Collective. `body` gets a request to fill in, or null.
  void in_epoch(Sync sync, const std::function<int(MPI_Request*)>& body) const {
    const auto group_of = [](int member) {
      MPI_Group group = MPI_GROUP_NULL;
      MPI_Group_incl(Group{MPI_COMM_WORLD}.get(), 1, &member, &group);
      return group;
    };
    const auto ok = [](int code) { EXPECT_EQ(code, MPI_SUCCESS); };
    std::array groups{group_of(origin()), group_of(target())};
    MPI_Request request = MPI_REQUEST_NULL;
    if (sync >= Sync::lock) barrier();
    if (sync == Sync::fence) ok(MPI_Win_fence(MPI_MODE_NOPRECEDE, win_));
    if (sync == Sync::post)
      ok(MPI_Win_post(groups[0], 0, win_) | MPI_Win_start(groups[1], 0, win_));
    if (sync == Sync::lock) ok(MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target(), 0, win_));
    if (sync >= Sync::lock_all) ok(MPI_Win_lock_all(0, win_));
    ok(body(sync == Sync::requests ? &request : nullptr));
    ok(MPI_Wait(&request, MPI_STATUS_IGNORE));
    if (sync == Sync::fence) ok(MPI_Win_fence(MPI_MODE_NOSUCCEED, win_));
    if (sync == Sync::post) ok(MPI_Win_complete(win_));
    if (sync == Sync::post) ok(MPI_Win_wait(win_));
    if (sync == Sync::lock) ok(MPI_Win_unlock(target(), win_));
    if (sync >= Sync::lock_all) ok(MPI_Win_unlock_all(win_));
    if (sync >= Sync::lock) barrier();
    for (MPI_Group& group : groups) MPI_Group_free(&group);
  }

 private:
  void* base_;
  bool dynamic_;
  std::vector<MPI_Aint> starts_;
  MPI_Win win_ = MPI_WIN_NULL;
};

#define WITH_REQUEST(name, rname, ...)                                           \
  [&](MPI_Request* r) {                                                          \
    return r != nullptr ? MPI_##rname(__VA_ARGS__, r) : MPI_##name(__VA_ARGS__); \
  }

template <class T>
std::vector<T> values_in(const Block& block) {
  std::vector<T> values(block.size() / sizeof(T));
  runtime::copy(values.data(), block.data(), block.size());
  return values;
}

template <class T>
void assign(const Block& block, const std::vector<T>& values) {
  runtime::copy(block.data(), values.data(), block.size());
}

/// The parameter is true for a dynamic window.
class Window : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override { SKIP_WITHOUT_GPU(); }

  static gpuwire_memory any_kind(uint64_t seed) {
    return std::array{kDevice, kDevice, kDevice, GPUWIRE_MEMORY_POOL,
                      kPageable}[std::mt19937_64{seed * 31 + rank()}() % 5];
  }
};

TEST_P(Window, RandomTypesArePutAndGot) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random{seed};
    const Type type = random_type(random, static_cast<int>(seed % 3));
    const int count = std::array{1, 5, seed % 3 == 0 ? 50000 : 30}[random() % 3];
    const auto sync = static_cast<Sync>(seed % static_cast<int>(Sync::kCount));
    const TypedBlock memory{any_kind(seed), type, count, 99};
    MPI_Count low = 0;
    MPI_Count span = 0;
    MPI_Datatype all = MPI_DATATYPE_NULL;
    MPI_Type_contiguous(count, type, &all);
    MPI_Type_get_true_extent_x(Type{all}, &low, &span);
    const Win win{static_cast<char*>(memory.origin()) + low, static_cast<size_t>(span), GetParam()};
    // A negative displacement is an error, so the type makes up for its lower bound.
    const auto shift = static_cast<MPI_Aint>(-low);
    MPI_Type_create_hindexed(1, &count, &shift, type, &all);
    const Type there{all};

    const TypedBlock source{any_kind(seed + 100), type, count, seed + rank()};
    win.in_epoch(sync, WITH_REQUEST(Put, Rput, source.origin(), count, type, target(), win.at(0), 1,
                                    there, win));
    EXPECT_TRUE(memory.holds(TypedBlock{kPageable, type, count, seed + origin()}.packed())) << seed;
    const TypedBlock result{any_kind(seed + 200), type, count, 98};
    win.in_epoch(sync, WITH_REQUEST(Get, Rget, result.origin(), count, type, target(), win.at(0), 1,
                                    there, win));
    EXPECT_TRUE(result.holds(source.packed())) << seed;
  }
}

TEST_P(Window, RandomAccumulatesOnEverySecondElement) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    std::mt19937_64 random{seed};
    const int count = std::array{1, 7, 5001, 300'001}[random() % 4];
    const int stride = 1 + static_cast<int>(random() % 2);
    MPI_Op op = std::array<MPI_Op, 4>{MPI_SUM, MPI_BXOR, MPI_REPLACE, MPI_NO_OP}[seed % 4];
    MPI_Datatype made = MPI_DATATYPE_NULL;
    MPI_Type_vector(count, 1, stride, MPI_UNSIGNED, &made);
    const Type there{made};
    const auto numbers = [&](int first, int length) {
      std::vector<unsigned> values(length);
      std::iota(values.begin(), values.end(), first);
      return values;
    };
    // Open MPI 4.1's own Get_accumulate fetches wrong bytes through a derived type, and MPICH 4.0
    // misses a window that is not aligned to 16 bytes.
    const Block memory{count > 1 ? kDevice : any_kind(seed), sizeof(unsigned) * count * stride,
                       count > 1 ? 4U : 0U};
    const Block operand{any_kind(seed + 100), sizeof(unsigned) * count};
    const Block result{any_kind(seed + 200), operand.size()};
    assign(memory, numbers(rank(), count * stride));
    assign(operand, numbers(77 * rank(), count));
    const Win win{memory, GetParam()};
    win.in_epoch(static_cast<Sync>(seed % static_cast<int>(Sync::kCount)),
                 WITH_REQUEST(Get_accumulate, Rget_accumulate, operand.data(), count, MPI_UNSIGNED,
                              result.data(), count, MPI_UNSIGNED, target(), win.at(0), 1,
                              count > 1 ? MPI_Datatype{there} : MPI_UNSIGNED, op, win));
    std::vector<unsigned> wanted = numbers(rank(), count * stride);
    std::vector<unsigned> fetched(count);
    for (size_t i = 0; i < fetched.size(); ++i) {
      const auto term = static_cast<unsigned>(77 * origin() + i);
      unsigned& value = wanted[i * stride];
      value = op == MPI_SUM       ? value + term
              : op == MPI_BXOR    ? value ^ term
              : op == MPI_REPLACE ? term
                                  : value;
      fetched[i] = static_cast<unsigned>(target() + i * stride);
    }
    EXPECT_TRUE(values_in<unsigned>(memory) == wanted) << seed;
    EXPECT_TRUE(values_in<unsigned>(result) == fetched) << seed;
  }
}

TEST_P(Window, AtomicsOfAllRanksOnOneTarget) {
  constexpr int64_t kRounds = 300;  // More than may be unfinished.
  const Block memory{kDevice, 3 * sizeof(int64_t)};
  assign(memory, std::vector<int64_t>(3));
  const Win win{memory, GetParam()};
  const int64_t one = 1;
  int64_t ticket = 0;
  int64_t old = -1;
  const int64_t zero = 0;
  const int64_t own = rank() + 1;
  win.in_epoch(Sync::lock_all, [&](MPI_Request*) {
    for (int i = 0; i < kRounds; ++i)
      MPI_Accumulate(&one, 1, MPI_INT64_T, 0, win.at(0, 0), 1, MPI_INT64_T, MPI_SUM, win);
    MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, win.at(8, 0), MPI_SUM, win);
    MPI_Compare_and_swap(&own, &zero, &old, MPI_INT64_T, 0, win.at(16, 0), win);
    return MPI_Win_flush(0, win);
  });
  EXPECT_EQ(sum_over_ranks(uint64_t{1} << ticket), (uint64_t{1} << ranks()) - 1);
  EXPECT_EQ(sum_over_ranks(old == 0 ? 1 : 0), 1);
  const auto winner = static_cast<int64_t>(sum_over_ranks(old == 0 ? own : 0));
  const std::vector<int64_t> wanted{kRounds * ranks(), ranks(), winner};
  EXPECT_EQ(values_in<int64_t>(memory), rank() == 0 ? wanted : std::vector<int64_t>(3));
}

TEST_P(Window, AnOperationThatTheKernelsLackRunsOnTheCpu) {
  const Block memory{kDevice, 2 * sizeof(long double)};
  assign(memory, std::vector<long double>{1, 2});
  const Win win{memory, GetParam()};
  const std::array<long double, 2> terms{10, 20};
  win.in_epoch(Sync::fence, [&](MPI_Request*) {
    return MPI_Accumulate(terms.data(), 2, MPI_LONG_DOUBLE, target(), win.at(0), 2, MPI_LONG_DOUBLE,
                          MPI_SUM, win);
  });
  EXPECT_EQ(values_in<long double>(memory), (std::vector<long double>{11, 22}));
}

TEST_P(Window, AnExclusiveLockKeepsTheOthersOut) {
  constexpr int kRounds = 10;
  const Block memory{kDevice, sizeof(int)};
  const Block own{kDevice, sizeof(int)};
  assign(memory, std::vector{0});
  const Win win{memory, GetParam()};
  for (int i = 0; i < kRounds; ++i) {
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
    MPI_Get(own.data(), 1, MPI_INT, 0, win.at(0, 0), 1, MPI_INT, win);
    MPI_Win_flush(0, win);
    assign(own, std::vector{values_in<int>(own)[0] + 1});
    MPI_Put(own.data(), 1, MPI_INT, 0, win.at(0, 0), 1, MPI_INT, win);
    MPI_Win_unlock(0, win);
  }
  barrier();
  EXPECT_EQ(values_in<int>(memory)[0], rank() == 0 ? kRounds * ranks() : 0);
}

TEST_P(Window, APutWaitsForItsTargetsEpochAndThenNeedsNoHelpFromIt) {
  Block memory{kDevice, 100 * KiB};
  Block source{kDevice, memory.size()};
  const Win win{memory, GetParam()};
  const std::string route = expected_route(target());
  const std::string path = route.substr(0, route.find('/'));
  const auto served = [] {
    return counter("ipc.received_messages") + counter("rdma.received_messages") +
           counter("pinned.received_messages");
  };
  const uint64_t before = served();
  const uint64_t sent = counter(path + ".sent_bytes");
  for (const Sync sync : {Sync::fence, Sync::post}) {
    source.fill(rank() + static_cast<int>(sync));
    if (rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds{30});
    memory.fill(99);
    win.in_epoch(sync, [&](MPI_Request*) {
      return MPI_Put(source.data(), 100 * KiB, MPI_BYTE, target(), win.at(0), 100 * KiB, MPI_BYTE,
                     win);
    });
    EXPECT_TRUE(memory.holds(origin() + static_cast<int>(sync)));
  }
  EXPECT_EQ(counter(path + ".sent_bytes") - sent, 2 * memory.size());
  EXPECT_EQ(served() - before, path == "pinned" ? 2 : 0);
}

TEST_P(Window, AnAccessOutsideTheWindowOrAnEpochWritesNothing) {
  Block memory{kDevice, 100};
  Block source{kDevice, 200};
  const Win win{memory.fill(1), GetParam()};
  const auto put = [&](MPI_Aint offset, int size) {
    return class_of(MPI_Put(source.fill(2).data(), size, MPI_BYTE, target(), win.at(offset), size,
                            MPI_BYTE, win));
  };
  EXPECT_EQ(put(0, 1), MPI_ERR_RMA_SYNC);
  win.in_epoch(Sync::fence, [&](MPI_Request*) {
    EXPECT_EQ(put(0, 101), MPI_ERR_RMA_RANGE);
    EXPECT_EQ(put(99, 2), MPI_ERR_RMA_RANGE);
    EXPECT_EQ(put(-1, 2), MPI_ERR_RMA_RANGE);
    EXPECT_EQ(class_of(MPI_Put(source.data(), 9, MPI_BYTE, target(), win.at(0), 8, MPI_BYTE, win)),
              MPI_ERR_TYPE);
    const auto add = [&](MPI_Datatype from, MPI_Op op) {
      return class_of(
          MPI_Accumulate(source.data(), 1, from, target(), win.at(0), 1, MPI_FLOAT, op, win));
    };
    EXPECT_EQ(add(MPI_FLOAT, MPI_BAND), MPI_ERR_OP);
    EXPECT_EQ(add(MPI_INT, MPI_SUM), MPI_ERR_TYPE);
    return put(0, 0);
  });
  EXPECT_EQ(put(0, 1), MPI_ERR_RMA_SYNC);
  barrier();
  EXPECT_TRUE(memory.holds(1));
  void* base = nullptr;
  MPI_Aint* size = nullptr;
  int found = 0;
  MPI_Win_get_attr(win, MPI_WIN_BASE, &base, &found);
  MPI_Win_get_attr(win, MPI_WIN_SIZE, &size, &found);
  EXPECT_EQ(base, GetParam() ? nullptr : memory.data());
  EXPECT_TRUE(GetParam() || *size == 100);
}

INSTANTIATE_TEST_SUITE_P(Both, Window, testing::Bool());

#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
TEST(Partitions, EachIsCopiedWhenItIsReadyAndWhenItHasArrived) {
  if (rank() > 1) return;
  constexpr int kEach = 1000;
  const Block data{usual_kind(), sizeof(int) * 4 * kEach};
  MPI_Request request = MPI_REQUEST_NULL;
  rank() == 0 ? MPI_Psend_init(data.data(), 4, kEach, MPI_INT, 1, 5, MPI_COMM_WORLD, MPI_INFO_NULL,
                               &request)
              : MPI_Precv_init(data.data(), 2, MPI_Count{2} * kEach, MPI_INT, 0, 5, MPI_COMM_WORLD,
                               MPI_INFO_NULL, &request);
  for (int round = 1; round < 3; ++round) {
    const std::vector<int> wanted(size_t{4} * kEach, round);
    assign(data, std::vector<int>(wanted.size()));
    EXPECT_EQ(MPI_Start(&request), MPI_SUCCESS);
    if (rank() == 0) {
      assign(data, wanted);
      std::array list{3};
      EXPECT_EQ(MPI_Pready(0, request) | MPI_Pready_range(1, 2, request) |
                    MPI_Pready_list(1, list.data(), request),
                MPI_SUCCESS);
    }
    for (int arrived = 0; rank() == 1 && arrived == 0;)
      ASSERT_EQ(MPI_Parrived(request, 1, &arrived), MPI_SUCCESS);
    EXPECT_EQ(values_in<int>(data).back(), round);
    MPI_Status status;
    EXPECT_EQ(MPI_Wait(&request, &status), MPI_SUCCESS);
    EXPECT_TRUE(rank() == 0 || (status.MPI_SOURCE == 0 && status.MPI_TAG == 5));
    EXPECT_TRUE(values_in<int>(data) == wanted);
  }
  EXPECT_EQ(MPI_Request_free(&request), MPI_SUCCESS);
}
#endif

}  // namespace
}  // namespace gw::test
