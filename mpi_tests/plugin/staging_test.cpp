// Calls that are staged through the host: how they are reported, their memory and their size.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "plugin/plugin_support.hpp"

namespace gw::test {
namespace {

/// A file of this rank's own, which goes when it is closed.
class ScratchFile {
 public:
  ScratchFile() {
    const std::string path = std::filesystem::temp_directory_path() / cat("gpuwire-io-", getpid());
    GW_MPI(File_open, MPI_COMM_SELF, path.c_str(),
           MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file_);
  }
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;
  ~ScratchFile() { MPI_File_close(&file_); }
  operator MPI_File() const { return file_; }

 private:
  MPI_File file_ = MPI_FILE_NULL;
};

Type strided(int blocks, int length, int stride, MPI_Datatype element = MPI_BYTE) {
  MPI_Datatype made = MPI_DATATYPE_NULL;
  MPI_Type_vector(blocks, length, stride, element, &made);
  return Type{made};
}

/// Makes one staged call of each kind, checks its bytes, and gives its name and code to `judge`.
/// tools/staging_test.py has the same list.
void make_each_kind_of_call(const std::function<void(const char* name, int code)>& judge) {
  constexpr int kSize = 64;
  const Comm comm;
  Block in{kDevice, kSize};
  Block out{kDevice, kSize};
  Block host{kPageable, kSize};
  MPI_Request request = MPI_REQUEST_NULL;
  uint64_t seed = 0;
  const auto next = [&] { return in.fill(++seed).data(); };
  const auto check = [&](const char* name, int code, const Block& result) {
    judge(name, code);
    EXPECT_TRUE(result.holds(seed)) << name;
  };
  const Comm inter = even_against_odd();
  const int gathered = MPI_Allgather(next(), kSize, MPI_BYTE, out.data(), kSize, MPI_BYTE, inter);
  check("MPI_Allgather", gathered, out);

  MPI_Op first = MPI_OP_NULL;  // All terms are equal.
  MPI_Op_create([](void*, void*, int*, MPI_Datatype*) {}, 1, &first);
  check("MPI_Allreduce", MPI_Allreduce(next(), out.data(), kSize, MPI_BYTE, first, comm), out);
  MPI_Iscan(next(), out.data(), kSize, MPI_BYTE, first, comm, &request);
  check("MPI_Iscan", MPI_Wait(&request, MPI_STATUS_IGNORE), out);
  MPI_Op_free(&first);

  host.fill(++seed);
  MPI_Ibcast((rank() == 0 ? out : host).data(), kSize, MPI_BYTE, 1, comm, &request);
  const int code = MPI_Wait(&request, MPI_STATUS_IGNORE);
  if (rank() == 0) check("MPI_Ibcast", code, out);
  EXPECT_TRUE(rank() == 0 || code == MPI_SUCCESS);

  std::vector<char> attached(kSize + MPI_BSEND_OVERHEAD);
  MPI_Buffer_attach(attached.data(), static_cast<int>(attached.size()));
  MPI_Irecv(host.data(), kSize, MPI_BYTE, rank(), 0, comm, &request);
  const int sent = MPI_Bsend(next(), kSize, MPI_BYTE, rank(), 0, comm);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  check("MPI_Bsend", sent, host);
  void* detached = nullptr;
  int position = 0;
  MPI_Buffer_detach(&detached, &position);

  constexpr int kLarge = 100000;
  Block from_host{kPageable, kLarge};
  const Block on_gpu{kDevice, kLarge};
  MPI_Isend(from_host.fill(7).data(), kLarge, MPI_BYTE, rank(), 0, comm, &request);
  judge("MPI_Recv", MPI_Recv(on_gpu.data(), kLarge, MPI_BYTE, rank(), 0, comm, MPI_STATUS_IGNORE));
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_TRUE(on_gpu.holds(7));

  void* base = nullptr;
  MPI_Win window = MPI_WIN_NULL;
  MPI_Win_allocate(kSize, 1, MPI_INFO_NULL, comm, &base, &window);
  MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
  MPI_Win_fence(0, window);
  MPI_Put(next(), kSize, MPI_BYTE, 1 - rank(), 0, kSize, MPI_BYTE, window);
  const int fenced = MPI_Win_fence(0, window);
  runtime::copy(host.data(), base, kSize);
  check("MPI_Put", fenced, host);
  MPI_Win_free(&window);

  position = 0;
  check("MPI_Pack", MPI_Pack(next(), kSize, MPI_BYTE, host.data(), kSize, &position, comm), host);
  MPI_Aint wide_position = 0;
  check("MPI_Pack_external",
        MPI_Pack_external("external32", next(), kSize, MPI_BYTE, out.data(), kSize, &wide_position),
        out);
  std::fill_n(host.data(), kSize, std::byte{});
  check("MPI_Reduce_local", MPI_Reduce_local(next(), host.data(), kSize, MPI_BYTE, MPI_BOR), host);

  const ScratchFile file;
  const int written = MPI_File_write_at(file, 0, next(), kSize, MPI_BYTE, MPI_STATUS_IGNORE);
  MPI_File_read_at(file, 0, host.data(), kSize, MPI_BYTE, MPI_STATUS_IGNORE);
  check("MPI_File_write_at", written, host);
}

TEST(Staged, EachKindOfCallTwice) {
  for (int i = 0; i < 2; ++i) {
    uint64_t staged = counter("staged_calls");
    make_each_kind_of_call([&](const char* name, int code) {
      EXPECT_EQ(code, MPI_SUCCESS) << name;
      EXPECT_EQ(counter("staged_calls"), ++staged) << name;
    });
  }
}

TEST(Strict, FailsEachStagedCallOnceItIsOver) {
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  testing::internal::CaptureStderr();
  make_each_kind_of_call([](const char* name, int code) {
    const std::string text = testing::internal::GetCapturedStderr();
    testing::internal::CaptureStderr();
    EXPECT_EQ(class_of(code), MPI_ERR_UNSUPPORTED_OPERATION) << name;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, cat(name, " copies GPU data"), text);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "GPUWIRE_STRICT", text);
  });
  testing::internal::GetCapturedStderr();
}

TEST(Strict, AllowsHostMemoryAndWhatStaysOnTheGpu) {
  const Comm comm;
  for (const gpuwire_memory kind : {kPageable, kDevice}) {
    Block data{kind, 64};
    const Block packed{kind, 64};
    int position = 0;
    EXPECT_EQ(MPI_Bcast(data.fill(rank()).data(), 64, MPI_BYTE, 1, comm), MPI_SUCCESS);
    EXPECT_EQ(MPI_Pack(data.data(), 64, MPI_BYTE, packed.data(), 64, &position, comm), MPI_SUCCESS);
    EXPECT_TRUE(packed.holds(1));
    EXPECT_EQ(MPI_Sendrecv_replace(data.fill(rank()).data(), 64, MPI_BYTE, 1 - rank(), 0,
                                   1 - rank(), 0, comm, MPI_STATUS_IGNORE),
              MPI_SUCCESS);
    EXPECT_TRUE(data.holds(1 - rank()));
  }
}

TEST(StagedCollectives, AGpuBlockAfterAHostBlockIsRefused) {
  const Comm self{[](MPI_Comm* made) {
    const std::array<int, 2> own{};
    MPI_Dist_graph_create_adjacent(MPI_COMM_SELF, 2, own.data(), MPI_UNWEIGHTED, 2, own.data(),
                                   MPI_UNWEIGHTED, MPI_INFO_NULL, 0, made);
  }};
  const Block host{kPageable, 8};
  const Block gpu{kDevice, 4};
  const std::array counts{1, 1};
  const std::array<MPI_Datatype, 2> types{MPI_INT, MPI_INT};
  const std::array<MPI_Aint, 2> mixed{
      0, static_cast<MPI_Aint>(address_of(gpu.data()) - address_of(host.data()))};
  std::array<int, 2> out{};
  EXPECT_EQ(class_of(MPI_Neighbor_alltoallw(
                host.data(), counts.data(), mixed.data(), types.data(), out.data(), counts.data(),
                std::array<MPI_Aint, 2>{0, 4}.data(), types.data(), self)),
            MPI_ERR_BUFFER);
}

TEST(StagedCollectives, RandomTypesKeepTheirMeaning) {
  const uint64_t staged = counter("staged_calls");
  constexpr int kTypes = 60;
  for (int seed = 0; seed < kTypes; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const Type type = random_type(random, 3);
    // The root's blocks swap places, and the other rank keeps the type as it is.
    const gpuwire_memory kind = rank() == 0 ? kDevice : kPageable;
    const TypedBlock own{kind, type, 2, static_cast<uint64_t>(rank())};
    const TypedBlock all{kind, type, 4, 2};
    MPI_Gatherv(own.origin(), 2, type, all.origin(), std::array{2, 2}.data(),
                std::array{2, 0}.data(), type, 0, MPI_COMM_WORLD);
    if (rank() != 0) continue;
    std::vector<char> wanted = TypedBlock{kPageable, type, 2, 1}.packed();
    const std::vector<char> second = own.packed();
    wanted.insert(wanted.end(), second.begin(), second.end());
    EXPECT_TRUE(all.holds(wanted));
  }
  EXPECT_GE(counter("staged_calls") - staged, rank() == 0 ? kTypes / 2 : 0);
}

TEST(Staged, AHostBufferThatIsReplacedMayHaveAbsoluteAddresses) {
  std::array<int, 3> data{rank(), rank(), rank()};
  std::array<MPI_Aint, 2> addresses{};
  MPI_Get_address(data.data(), addresses.data());
  MPI_Get_address(&data[2], &addresses[1]);
  MPI_Datatype made = MPI_DATATYPE_NULL;
  MPI_Type_create_hindexed_block(2, 1, addresses.data(), MPI_INT, &made);
  const int peer = 1 - rank();
  MPI_Sendrecv_replace(MPI_BOTTOM, 1, Type{made}, peer, 0, peer, 0, MPI_COMM_WORLD,
                       MPI_STATUS_IGNORE);
  EXPECT_EQ(data, (std::array{peer, rank(), peer}));
}

TEST(Staged, AFileIsReadInChunksThroughItsView) {
  constexpr int kInts = 5 * MiB + 3;  // More than a chunk.
  const ScratchFile file;
  MPI_File_set_view(file, 12, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
  Block out{kDevice, kInts * sizeof(int)};
  MPI_Status status;
  MPI_Offset position = 0;
  MPI_File_seek(file, 5, MPI_SEEK_SET);
  MPI_File_write(file, out.fill(1).data(), 1, strided(1, kInts, 1, MPI_INT), &status);
  MPI_File_get_position(file, &position);
  EXPECT_EQ(std::pair(count_of(status, MPI_INT), position),
            std::pair(kInts, MPI_Offset{5 + kInts}));
  for (const gpuwire_memory kind : {kPageable, kDevice}) {
    Block in{kind, 2 * out.size()};
    MPI_File_read_at(file, 5, in.fill(2).data(), 2 * kInts, MPI_INT, &status);
    EXPECT_EQ(count_of(status, MPI_INT), kInts);
    EXPECT_TRUE(in.holds(1, out.size()));
    runtime::copy(in.data(), Block{kPageable, out.size()}.fill(2).data(), out.size());
    EXPECT_TRUE(in.holds(2)) << "a short read leaves the rest alone";
  }
}

TEST(Staged, PackingGoesBetweenTwoGpus) {
  SKIP_WITHOUT_EMULATED_GPU();
  const Type type = strided(17, MiB, MiB + 24);
  const TypedBlock from{kDevice, type, 1, 1};
  const TypedBlock to{kDevice, type, 1, 2};
  runtime::select_gpu(1 - rank());
  const Block packed{kDevice, 17 * MiB};
  select_own_gpu();
  const uint64_t staged = counter("staged_calls");
  std::array<int, 2> positions{};
  MPI_Pack(from.origin(), 1, type, packed.data(), 17 * MiB, positions.data(), MPI_COMM_SELF);
  MPI_Unpack(packed.data(), 17 * MiB, &positions[1], to.origin(), 1, type, MPI_COMM_SELF);
  EXPECT_EQ(positions, (std::array<int, 2>{17 * MiB, 17 * MiB}));
  EXPECT_TRUE(to.holds(from.packed()));
  EXPECT_EQ(counter("staged_calls") - staged, 2U);
}

/// Memory that is all resident, with a number at the start of each `step` bytes.
class Marked {
 public:
  Marked(gpuwire_memory kind, size_t size, size_t step)
      : memory_{runtime::allocate(kind, size)}, size_{size}, step_{step} {
    const std::vector<char> zeros(MiB);
    for (size_t at = 0; at < size; at += MiB) runtime::copy(data() + at, zeros.data(), MiB);
  }

  std::byte* data() const { return memory_.get(); }
  std::byte* mark(uint64_t seed) const {
    for (uint64_t at = 0; at < size_; at += step_)
      runtime::copy(data() + at, std::array{seed + at}.data(), sizeof at);
    return data();
  }
  bool holds(uint64_t seed) const {
    for (uint64_t at = 0, found = 0; at < size_; at += step_) {
      runtime::copy(&found, data() + at, sizeof found);
      if (found != seed + at) return false;
    }
    return true;
  }

 private:
  Owned memory_;
  size_t size_;
  size_t step_;
};

size_t peak_memory() {
  std::ifstream status{"/proc/self/status"};
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  size_t kibibytes = 0;
  EXPECT_TRUE(status >> kibibytes);
  return kibibytes * KiB;
}

/// The call succeeds, is staged once, and takes little memory beyond `allowed`.
void expect_staged(const char* name, size_t allowed, const std::function<int()>& call) {
  const uint64_t staged = counter("staged_calls");
  std::ofstream{"/proc/self/clear_refs"} << "5";  // The peak starts afresh.
  const size_t before = peak_memory();
  EXPECT_EQ(call(), MPI_SUCCESS) << name;
#ifdef __SANITIZE_THREAD__
  allowed += 2 * GiB;  // Its shadow of the emulated GPU's memory counts too.
#endif
  EXPECT_LT(peak_memory() - before, allowed + allowed / 4 + 100 * MiB) << name;
  EXPECT_EQ(counter("staged_calls") - staged, 1U) << name;
}

TEST(StagedCollectives, NeedsMemoryForTheBytesAndNotForTheSpan) {
  if (rank() != 0) return;
  constexpr size_t kSpan = 288 * MiB;  // No copy of this size is kept for reuse.
  const Marked from{kDevice, kSpan, 8 * MiB};
  const Marked to{kDevice, kSpan, 8 * MiB};
  const Type type = strided(kSpan / (4 * KiB), 8, 4 * KiB);
  const ScratchFile file;
  MPI_Comm self = MPI_COMM_SELF;
  const std::array one{1};
  const std::array zero{0};
  const std::array<MPI_Datatype, 1> types{type};
  uint64_t seed = 0;
  const auto check = [&](const char* name, const std::function<int()>& call) {
    from.mark(++seed);
    expect_staged(name, 0, call);
    EXPECT_TRUE(to.holds(seed)) << name;
  };
  check("gather", [&] { return MPI_Gather(from.data(), 1, type, to.data(), 1, type, 0, self); });
  check("scatterv", [&] {
    return MPI_Scatterv(from.data(), one.data(), zero.data(), type, to.data(), 1, type, 0, self);
  });
  check("alltoallw", [&] {
    return MPI_Alltoallw(from.data(), one.data(), zero.data(), types.data(), to.data(), one.data(),
                         zero.data(), types.data(), self);
  });
  expect_staged("write_all", 0, [&] {
    return MPI_File_write_all(file, from.mark(++seed), 1, type, MPI_STATUS_IGNORE);
  });
  expect_staged("read_at_all", 0, [&] {
    return MPI_File_read_at_all(file, 0, to.data(), 1, type, MPI_STATUS_IGNORE);
  });
  EXPECT_TRUE(to.holds(seed));
}

class HugeStaged : public testing::Test {
 protected:
  static constexpr size_t kSize = 2 * GiB + 64 * MiB;
  static constexpr int kWords = kSize / sizeof(uint64_t);

  const Marked gpu_{kDevice, kSize, 32 * MiB};
  MPI_Datatype word_ = MPI_UINT64_T;
};

TEST_F(HugeStaged, CallsThatGoInChunks) {
  const Type whole = strided(1, kWords, 1, word_);
  const ScratchFile file;
  MPI_Status status;
  gpu_.mark(1);
  expect_staged("write", 0, [&] { return MPI_File_write(file, gpu_.data(), 1, whole, &status); });
  EXPECT_EQ(byte_count(status), kSize);
  gpu_.mark(2);
  expect_staged("read_at", 0,
                [&] { return MPI_File_read_at(file, 0, gpu_.data(), kWords, word_, &status); });
  EXPECT_EQ(byte_count(status), kSize);
  EXPECT_TRUE(gpu_.holds(1));

  const Marked host{kPageable, kSize, 32 * MiB};
  expect_staged("reduce_local", 0,
                [&] { return MPI_Reduce_local(gpu_.data(), host.data(), kWords, word_, MPI_BOR); });
  EXPECT_TRUE(host.holds(1));

  MPI_Aint packed = 0;
  gpu_.mark(3);
  expect_staged("pack_external", 0, [&] {
    return MPI_Pack_external("external32", gpu_.data(), kSize / MiB, strided(1, MiB, 1),
                             host.data(), kSize, &packed);
  });
  EXPECT_EQ(packed, kSize);
  EXPECT_TRUE(host.holds(3));
#if MPI_VERSION >= 4
  MPI_Count position = 0;
  host.mark(4);
  expect_staged("unpack", 0, [&] {
    return MPI_Unpack_c(host.data(), kSize, &position, gpu_.data(), 1, whole, MPI_COMM_SELF);
  });
  EXPECT_TRUE(gpu_.holds(4));
#endif
}

TEST_F(HugeStaged, CallsThatNeedAllTheirBytes) {
  MPI_Comm world = MPI_COMM_WORLD;
  const Marked host{kPageable, kSize, 32 * MiB};
  gpu_.mark(1);
  expect_staged("gather", kSize, [&] {
    return MPI_Gather(gpu_.data(), kWords, word_, host.data(), kWords, word_, 0, world);
  });
  EXPECT_TRUE(host.holds(1));

  MPI_Request request = MPI_REQUEST_NULL;
  host.mark(2);
  gpu_.mark(3);
  MPI_Irecv(host.data(), kWords, word_, 0, 0, world, &request);
  MPI_Request other = MPI_REQUEST_NULL;
  MPI_Isend(nullptr, 0, MPI_BYTE, 0, 1, world, &other);
  expect_staged("sendrecv_replace", kSize, [&] {
    return MPI_Sendrecv_replace(gpu_.data(), kWords, word_, 0, 0, 0, 1, world, MPI_STATUS_IGNORE);
  });
  MPI_Wait(&other, MPI_STATUS_IGNORE);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_TRUE(host.holds(3));

  EXPECT_EQ(MPI_Sendrecv_replace(host.mark(4), kWords, word_, 0, 0, 0, 0, world, MPI_STATUS_IGNORE),
            MPI_SUCCESS);
  EXPECT_TRUE(host.holds(4));
}

TEST(HugeStagedBlock, PushesTheNextBeyondAnIntDisplacement) {
  constexpr size_t kSize = 2 * GiB + 64 * MiB;
  constexpr int kWords = kSize / sizeof(uint64_t);
  const std::array<MPI_Datatype, 2> types{MPI_UINT64_T, MPI_UINT64_T};
  const std::array zeros{0, 0};
  const auto alltoallw = [&](void* in, std::array<int, 2> sent, void* out,
                             std::array<int, 2> received) {
    return MPI_Alltoallw(in, sent.data(), std::array{8, 0}.data(), types.data(), out,
                         received.data(), std::array{8, 0}.data(), types.data(), MPI_COMM_WORLD);
  };
  if (rank() == 1) {
    std::array<uint64_t, 2> got{};
    EXPECT_EQ(alltoallw(std::array{0}.data(), zeros, got.data(), {1, 0}), MPI_SUCCESS);
    EXPECT_EQ(got[1], 7U);
    return;
  }
  const Marked gpu{kDevice, kSize, 32 * MiB};
  const Marked host{kPageable, kSize, 32 * MiB};
  gpu.mark(7);
  host.mark(1);
  runtime::copy(host.data(), gpu.data(), 8);  // This word goes to the other rank.
  expect_staged("alltoallw", kSize, [&] {
    return alltoallw(gpu.data(), {kWords - 1, 1}, host.data(), {kWords - 1, 0});
  });
  EXPECT_TRUE(host.holds(7));
}

}  // namespace
}  // namespace gw::test
