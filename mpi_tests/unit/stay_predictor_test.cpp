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

  /// The program computes, and then a receive waits. 'l' is to launch at the start of that wait.
  std::string receive(Clock::duration wait, bool ends_in_copy = true) {
    const bool launches = predictor_.on_wait(now_ += 9us);
    for (const auto end = now_ + wait; now_ < end;) predictor_.on_poll(now_ += 1us);
    if (ends_in_copy) predictor_.on_copy(now_);
    return launches ? "l" : ".";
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

TEST_F(Stay, FromTheStartOfAWaitIfTheOneBeforeSoonEndedInACopy) {
  std::string answers;
  for (const auto wait : {20us, 120us, 400us, 400us, 20us, 20us}) answers += receive(wait);
  EXPECT_EQ(answers, ".ll..l");
}

TEST_F(Stay, NotForReceivesThatNeedNoCopy) {
  std::string answers;
  for (int i = 0; i < 3; ++i) {
    answers += receive(20us, false);
    step(1);  // The program has computed meanwhile, so this copy is not the receive's.
  }
  EXPECT_EQ(answers, "...");
}

TEST_F(Stay, OnlyThroughTheStartOfALongWait) {
  receive(200us, false);
  EXPECT_TRUE(predictor_.expects_copy(now_));
  EXPECT_FALSE(predictor_.expects_copy(now_ + 100us));
}

}  // namespace
}  // namespace gw
