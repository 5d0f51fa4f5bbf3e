#include "device/stay_predictor.hpp"

#include <gtest/gtest.h>

namespace gw {
namespace {

using namespace std::chrono_literals;

class Stay : public testing::Test {
 protected:
  /// The program computes, and then waits in MPI for each copy. 's' is to stay, and '.' to leave.
  std::string step(int copies, Clock::duration wait = 10us) {
    std::string answers;
    now_ += 9us;
    for (int i = 0; i < copies; ++i) {
      answers += predictor_.on_copy(now_) ? 's' : '.';
      for (const auto end = now_ + wait; now_ < end;) predictor_.on_poll(now_ += 1us);
    }
    return answers;
  }

  StayPredictor predictor_;
  Clock::time_point now_ = Clock::time_point{} + 1s;
};

TEST_F(Stay, NeverForOneMessageBetweenKernels) { EXPECT_EQ(step(1) + step(1) + step(1), "..."); }

TEST_F(Stay, ThroughAPingPong) { EXPECT_EQ(step(6), ".sssss"); }

TEST_F(Stay, UntilTheLastCopyOfAStepThatRepeats) {
  step(3);
  EXPECT_EQ(step(3), "ss.");
  EXPECT_EQ(step(3), "ss.");
}

TEST_F(Stay, NotThroughLongWaits) { EXPECT_EQ(step(4, 200us), "...."); }

TEST_F(Stay, NotSoonAfterABurst) {
  predictor_.on_burst();
  EXPECT_EQ(step(17), std::string(15, '.') + "ss");
}

}  // namespace
}  // namespace gw
