// GoogleTest under mpirun. Rank 0 reports; the other ranks print only their failures.
#include <cstdio>
#include <cstdlib>

#include "support/support.hpp"

namespace gw::test {
namespace {

constexpr int kSkipped = 77;

class RankListener final : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (!result.failed()) return;
    if (rank() != 0) {
      std::printf("rank %d: %s:%d: %s\n", rank(),
                  result.file_name() != nullptr ? result.file_name() : "", result.line_number(),
                  result.message());
    }
    std::fflush(stdout);
    // The test has been left early, so the other ranks would wait for this one.
    if (result.fatally_failed()) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  void OnTestEnd(const testing::TestInfo&) override { barrier(); }
};

int run() {
  if (std::getenv("TEST_NEEDS_GPU") != nullptr && !have_gpu()) {
    if (rank() == 0) std::printf("Skipped: %s\n", runtime::why_no_gpu().c_str());
    return kSkipped;
  }
  if (have_gpu() && std::getenv("TEST_PICKS_GPU") == nullptr) select_own_gpu();
  testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
  if (rank() != 0) delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new RankListener);
  const int failed = RUN_ALL_TESTS();
  return failed != 0 || testing::UnitTest::GetInstance()->test_to_run_count() == 0 ? 1 : 0;
}

}  // namespace
}  // namespace gw::test

int main(int argc, char** argv) {
  int level = 0;
  const int wanted =
      std::getenv("TEST_SINGLE_THREADED") != nullptr ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE;
  if (MPI_Init_thread(&argc, &argv, wanted, &level) != MPI_SUCCESS) return 1;
  testing::InitGoogleTest(&argc, argv);
  const int status = gw::test::run();
  return MPI_Finalize() == MPI_SUCCESS ? status : 1;
}
