// Bad input gets an error that names its cause, and the context works afterwards.
#include "support/setups.hpp"

namespace gw::test {
namespace {

constexpr gpuwire_result kArgument = GPUWIRE_ERR_ARGUMENT;

void expect_working(const gpuwire::Context& context) {
  Block out{usual_kind(), 100 * KiB};
  const Block in{usual_kind(), out.size()};
  context.sendrecv(out.fill(3).data(), out.size(), 1 - rank(), 0, in.data(), in.size(), 1 - rank(),
                   0);
  EXPECT_TRUE(in.holds(3));
}

/// Rank 0 sends to rank 1.
gpuwire::Status move(const gpuwire::Context& context, const Block& block) {
  return rank() == 0 ? context.send(block.data(), block.size(), 1)
                     : context.recv(block.data(), block.size(), 0);
}

TEST(BadInput, RefusedCallsHaveNoEffect) {
  const gpuwire::Context context = open_context();
  const Block block{usual_kind(), 100};
  std::byte* data = block.data();
  const int peer = 1 - rank();
  EXPECT_TRUE(fails(kArgument, "null pointer", [&] { context.send(nullptr, 8, peer); }));
  EXPECT_TRUE(fails(kArgument, "null pointer", [&] { context.recv(nullptr, 8, peer); }));
  EXPECT_TRUE(fails(kArgument, "negative", [&] { context.send(data, SIZE_MAX, peer); }));
  EXPECT_TRUE(fails(kArgument, "no rank 2", [&] { context.send(data, 8, 2); }));
  EXPECT_TRUE(fails(kArgument, "no rank -1", [&] { context.send(data, 8, GPUWIRE_ANY_SOURCE); }));
  EXPECT_TRUE(fails(kArgument, "no rank -2", [&] { context.recv(data, 8, -2); }));
  EXPECT_TRUE(fails(kArgument, "tag -1", [&] { context.send(data, 8, peer, GPUWIRE_ANY_TAG); }));
  EXPECT_TRUE(
      fails(kArgument, "tag -5", [&] { context.sendrecv(data, 8, peer, 0, data, 8, peer, -5); }));
  EXPECT_TRUE(fails(kArgument, "no counter 'x'", [&] { context.counter("x"); }));
  EXPECT_TRUE(fails(kArgument, "fastest", [&] { auto m = context.alloc(8, GPUWIRE_MEMORY_POOL); }));
  EXPECT_EQ(gpuwire_deregister(context.get(), data), kArgument);
  EXPECT_EQ(gpuwire_free(context.get(), data), kArgument);
  EXPECT_EQ(gpuwire_isend(context.get(), data, 8, peer, 0, nullptr), kArgument);
  EXPECT_EQ(gpuwire_send(nullptr, data, 8, peer, 0, nullptr), kArgument);
  EXPECT_STREQ(gpuwire_last_error(), "gpuwire_send: 'context' is a null pointer.");
  EXPECT_TRUE(fails(kArgument, "null", [] { gpuwire::Context none{MPI_COMM_NULL}; }));
  {
    const gpuwire::Registration first = context.register_buffer(data, 50);
    EXPECT_TRUE(
        fails(kArgument, "overlaps", [&] { auto r = context.register_buffer(data + 49, 8); }));
  }
  expect_working(context);
}

TEST(BadInput, RangePastItsAllocation) {
  const gpuwire::Context context = open_context();
  for (const gpuwire_memory kind : memory_kinds()) {
    const Owned memory = runtime::allocate(kind, 2 * MiB);
    const size_t size = kind == kPageable ? size_t{1} << 46 : 2 * MiB;
    std::byte* data = memory.get() + 1;
    EXPECT_TRUE(fails(kArgument, "past the end", [&] { context.send(data, size, 0); }))
        << name_of(kind);
    EXPECT_TRUE(fails(kArgument, "past the end", [&] { context.recv(data, size, 0); }))
        << name_of(kind);
  }
  expect_working(context);
}

TEST(BadInput, ARankThatGivesUpReleasesItsPeer) {
  const gpuwire::Context context = open_context();
  const Block block{usual_kind(), 1 * MiB};
  if (rank() == 0) {
    EXPECT_TRUE(fails(kArgument, "null", [&] { context.send(nullptr, 8, 1); }));
    return;
  }
  EXPECT_TRUE(fails(GPUWIRE_ERR_PEER, "rank 0 closed", [&] { context.recv(block.data(), 8, 0); }));
  EXPECT_TRUE(fails(GPUWIRE_ERR_PEER, "rank 0 closed",
                    [&] { context.send(block.data(), block.size(), 0); }));
}

TEST(BadInput, AMessageThatNobodyReceivedDoesNotReachTheNextContext) {
  const int value = 1;
  open_context().send(&value, sizeof value, 1 - rank());
  expect_working(open_context());
}

TEST(BadSetting, OnOneRankFailsOnAll) {
  const auto on_rank_1 = [](const char* name, const char* value) {
    return [=] { open_context(rank() == 1 ? Environment{{name, value}} : Environment{}); };
  };
  EXPECT_TRUE(
      fails(GPUWIRE_ERR_SETTING, "rank 1: GPUWIRE_PATH='fast'", on_rank_1("GPUWIRE_PATH", "fast")));
  EXPECT_TRUE(fails(GPUWIRE_ERR_SETTING,
                    "GPUWIRE_PATH=pinned here, but GPUWIRE_PATH=auto on rank 0",
                    on_rank_1("GPUWIRE_PATH", "pinned")));
  expect_working(open_context());
}

TEST(BadSetting, ForcingWhatIsMissing) {
  EXPECT_TRUE(fails(GPUWIRE_ERR_UNSUPPORTED, "GPUWIRE_TRANSPORT=ucx is not possible", [] {
    open_context({{"GPUWIRE_TRANSPORT", "ucx"}, {"UCX_TLS", "none"}, {"UCX_LOG_LEVEL", "fatal"}});
  }));
  EXPECT_TRUE(fails(GPUWIRE_ERR_UNSUPPORTED, "GPUWIRE_PATH=rdma is not possible", [] {
    open_context({{"GPUWIRE_PATH", "rdma"}, {"GPUWIRE_TRANSPORT", "ucx"}, {"UCX_TLS", "tcp"}});
  }));
}

TEST(Strict, RefusesAFallbackAtBothEnds) {
  SKIP_WITHOUT_GPU();
  const gpuwire::Context context =
      open_context({{"GPUWIRE_STRICT", "1"}, {"GPUWIRE_ALL_REMOTE", "1"}});
  const Block large{GPUWIRE_MEMORY_POOL, 1 * MiB};
  EXPECT_TRUE(fails(rank() == 0 ? GPUWIRE_ERR_PEER : GPUWIRE_ERR_UNSUPPORTED, "GPUWIRE_STRICT",
                    [&] { move(context, large); }));
  Block small{kDevice, 8};
  move(context, small.fill(rank()));
  EXPECT_TRUE(small.holds(0));
}

/// Turns one of the emulated GPU's faults on, for one rank.
class Fault {
 public:
  Fault(std::atomic<bool>& fault, int on_rank) : fault_{fault} { fault = rank() == on_rank; }
  Fault(const Fault&) = delete;
  Fault& operator=(const Fault&) = delete;
  ~Fault() { fault_ = false; }

 private:
  std::atomic<bool>& fault_;
};

TEST(Exhaustion, OfPinnedMemoryFailsBothEnds) {
  SKIP_WITHOUT_EMULATED_GPU();
  for (const int victim : {0, 1}) {
    const gpuwire::Context context = open_context({{"GPUWIRE_PATH", "pinned"}});
    const Block block{kDevice, 1 * MiB};
    context.query_route(block.data(), 8, 0, kDevice);
    {
      const Fault fault{emulated::gpu_controls()->refuse_pinning, victim};
      EXPECT_TRUE(fails(rank() == victim ? GPUWIRE_ERR_NO_MEMORY : GPUWIRE_ERR_PEER, "cannot pin",
                        [&] { move(context, block); }));
    }
    expect_working(context);
  }
}

TEST(Fallback, FromIpcToPinnedKeepsTheBytesAndGivesTheReason) {
  SKIP_WITHOUT_EMULATED_GPU();
  emulated::GpuControls& controls = *emulated::gpu_controls();
  for (const auto& [control, victim] :
       {std::pair{&controls.refuse_ipc_open, 0}, {&controls.refuse_allocation, 1}}) {
    const gpuwire::Context context = open_context({{"GPUWIRE_GPU_LIMIT", "4M"}});
    Block block{GPUWIRE_MEMORY_POOL, 5 * MiB};
    context.query_route(block.fill(rank()).data(), 8, 0, kDevice);
    const Fault fault{*control, victim};
    const gpuwire::Route route = move(context, block).route;
    EXPECT_TRUE(block.holds(0));
    EXPECT_EQ(route_name(route), "pinned/shm");
    EXPECT_NE(std::string{route.reason}.find("failed to start"), std::string::npos);
  }
}

}  // namespace
}  // namespace gw::test
