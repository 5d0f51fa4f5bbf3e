// Runs the schedules of all ranks in one process, on jobs larger than any test could start.
#include "collective/algorithms.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <set>

namespace gw {
namespace {

using algorithms::Block;
using Words = std::vector<uint32_t>;
constexpr size_t kWord = sizeof(uint32_t);

Buffer buffer_of(Words& words) {
  return {{reinterpret_cast<std::byte*>(words.data()), words.size() * kWord}, {}};
}

/// A send ends only when its receive is posted, so a schedule that could deadlock does.
struct Rank final : ScheduleCursor::Visitor {
  void send(int peer, const Buffer& buffer) override {
    sends[peer].push_back(buffer.range);
    ++pending;
  }
  void receive(int peer, const Buffer& buffer) override {
    receives[peer].push_back(buffer.range);
    ++pending;
  }
  void reduce(const kernel::Reduce& reduce) override { kernel::work(reduce, {0, 0, 1}, 1); }

  Words in, out, scratch;
  Schedule schedule;
  std::array<Buffer, 3> areas;
  std::optional<ScheduleCursor> cursor;
  std::map<int, std::deque<Range>> sends, receives;
  size_t pending = 0;
};

class Algorithms : public testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    const int size = std::array{1, 2, 3, 8, 9, 12, 17, 20, 33, 70}[GetParam() % 10];
    const size_t nodes = 1 + random_() % size * (random_() % 4 != 0 ? 1 : 0);
    for (int i = 0; i < size; ++i) nodes_.push_back(static_cast<int>(random_() % nodes));
    node_count_ = std::set(nodes_.begin(), nodes_.end()).size();
    root_ = static_cast<int>(random_() % size);
    in_place_ = random_() % 2 == 0;
    ranks_.resize(size);
    for (int i = 0; i < size; ++i) {
      blocks_.push_back({total_ * kWord, random_() % 4 * (random_() % 90) * kWord});
      total_ += blocks_.back().size / kWord;
    }
  }

  size_t size() const { return ranks_.size(); }

  /// Fills the inputs, and returns their sum.
  Words prepare(size_t in, size_t out) {
    Words sum(in);
    for (Rank& rank : ranks_) {
      rank.in.resize(in);
      rank.out.assign(out, 0xdead);
      auto value = static_cast<uint32_t>(random_());
      for (size_t i = 0; i < in; ++i) sum[i] += rank.in[i] = value = value * 69069 + 1;
    }
    return sum;
  }

  /// Returns the bytes that passed between nodes.
  size_t run(const std::function<Schedule(const Tree&)>& make, bool input_is_output) {
    size_t piece = Schedule::kWhole;
    for (size_t r = 0; r < size(); ++r) {
      Rank& rank = ranks_[r];
      rank.schedule = make(Tree{nodes_, static_cast<int>(r)});
      rank.scratch.resize(rank.schedule.slots() *
                          (256 + random_() % (rank.schedule.slot_size() + 1)) / kWord);
      piece = std::min(piece, rank.schedule.fragment_size_for(rank.scratch.size() * kWord));
      if (input_is_output) rank.out = rank.in;
      rank.areas = {buffer_of(input_is_output ? rank.out : rank.in), buffer_of(rank.out),
                    buffer_of(rank.scratch)};
    }
    for (Rank& rank : ranks_)
      rank.cursor.emplace(rank.schedule, rank.areas, piece,
                          kernel::ReduceOp{kernel::DataType::u32, kernel::Operator::sum});
    size_t crossed = 0;
    for (bool moved = true; std::exchange(moved, false);) {
      for (size_t r = 0; r < size(); ++r) {
        Rank& rank = ranks_[r];
        if (rank.pending == 0) moved |= rank.cursor->next_step(rank);
        for (auto& [peer, sends] : rank.sends) {
          for (auto& receives = ranks_[peer].receives[static_cast<int>(r)];
               !sends.empty() && !receives.empty();
               sends.pop_front(), receives.pop_front(), --rank.pending, --ranks_[peer].pending) {
            EXPECT_EQ(sends.front().size, receives.front().size);
            std::memcpy(receives.front().data, sends.front().data, sends.front().size);
            crossed += nodes_[r] != nodes_[peer] ? sends.front().size : 0;
            moved = true;
          }
        }
      }
    }
    for (const Rank& rank : ranks_) EXPECT_EQ(rank.pending, 0U) << "deadlock";
    return crossed;
  }

  static Words part(const Words& words, Block block) {
    const auto all = std::span{words}.subspan(block.offset / kWord, block.size / kWord);
    return {all.begin(), all.end()};
  }

  std::mt19937_64 random_{static_cast<uint64_t>(GetParam())};
  std::vector<int> nodes_;
  size_t node_count_ = 0;
  int root_ = 0;
  bool in_place_ = false;
  std::deque<Rank> ranks_;
  std::vector<Block> blocks_;
  size_t total_ = 0;
};

TEST_P(Algorithms, BcastEntersEachNodeOnce) {
  for (const size_t count : {size_t{3}, 64 * KiB + 1}) {
    prepare(count, count);
    const Words wanted = ranks_[root_].out = ranks_[root_].in;
    EXPECT_EQ(run([&](const Tree& t) { return algorithms::bcast(t, count * kWord, root_); }, false),
              (node_count_ - 1) * count * kWord);
    for (const Rank& rank : ranks_) EXPECT_TRUE(rank.out == wanted);
  }
}

TEST_P(Algorithms, AllgatherEntersEachNodeOnce) {
  const Words wanted = prepare(total_, total_);
  for (size_t r = 0; r < size(); ++r) {
    Rank& rank = ranks_[r];
    rank.in = part(wanted, blocks_[r]);
    if (in_place_)
      std::copy(rank.in.begin(), rank.in.end(), rank.out.data() + blocks_[r].offset / kWord);
  }
  EXPECT_EQ(run([&](const Tree& t) { return algorithms::allgather(t, blocks_, in_place_); }, false),
            (node_count_ - 1) * total_ * kWord);
  for (const Rank& rank : ranks_) EXPECT_TRUE(rank.out == wanted);
}

TEST_P(Algorithms, AlltoallTransposes) {
  constexpr size_t kCount = 101;
  prepare(kCount * size(), kCount * size());
  for (size_t r = 0; r < size(); ++r) blocks_[r] = {r * kCount * kWord, kCount * kWord};
  run([&](const Tree& t) { return algorithms::alltoall(t, blocks_, blocks_, in_place_); },
      in_place_);
  for (size_t a = 0; a < size(); ++a) {
    for (size_t b = 0; b < size(); ++b)
      ASSERT_TRUE(part(ranks_[a].out, blocks_[b]) == part(ranks_[b].in, blocks_[a]));
  }
}

TEST_P(Algorithms, ReductionsSum) {
  for (const size_t count : {size_t{5}, 16 * KiB + 1}) {
    Words sum = prepare(count, count);
    const size_t crossed =
        run([&](const Tree& t) { return algorithms::allreduce(t, count * kWord, in_place_); },
            in_place_);
    for (const Rank& rank : ranks_) EXPECT_TRUE(rank.out == sum);
    if (count > KiB) {
      EXPECT_EQ(crossed, 2 * (node_count_ - 1) * count * kWord);
    }
    sum = prepare(count, count);
    run([&](const Tree& t) { return algorithms::reduce(t, count * kWord, root_, in_place_); },
        in_place_);
    EXPECT_TRUE(ranks_[root_].out == sum);
  }
}

TEST_P(Algorithms, ReduceScatterLeavesEachNodeOnce) {
  const Words sum = prepare(total_, total_);
  EXPECT_EQ(run([&](const Tree& t) { return algorithms::reduce_scatter(t, blocks_, in_place_); },
                in_place_),
            (node_count_ - 1) * total_ * kWord);
  for (size_t r = 0; r < size(); ++r)
    EXPECT_TRUE(part(ranks_[r].out, {0, blocks_[r].size}) == part(sum, blocks_[r]));
}

TEST_P(Algorithms, GatherAndScatterMoveEachBlockOnce) {
  const Words whole = prepare(total_, total_);
  const auto blocks_of = [&](const Tree& t) {
    return t.rank() == root_ ? blocks_ : std::vector<Block>{};
  };
  for (size_t r = 0; r < size(); ++r) ranks_[r].in = part(whole, blocks_[r]);
  run(
      [&](const Tree& t) {
        return algorithms::gather(t, blocks_of(t), blocks_[t.rank()].size, root_);
      },
      false);
  EXPECT_TRUE(ranks_[root_].out == whole);
  ranks_[root_].in = whole;
  run(
      [&](const Tree& t) {
        return algorithms::scatter(t, blocks_of(t), blocks_[t.rank()].size, root_);
      },
      false);
  for (size_t r = 0; r < size(); ++r)
    EXPECT_TRUE(part(ranks_[r].out, {0, blocks_[r].size}) == part(whole, blocks_[r]));
}

TEST_P(Algorithms, ScansSumTheEarlierRanks) {
  constexpr size_t kCount = 301;
  for (const bool inclusive : {true, false}) {
    prepare(kCount, kCount);
    run([&](const Tree& t) { return algorithms::scan(t, kCount * kWord, inclusive, in_place_); },
        in_place_);
    Words sum(kCount);
    for (const Rank& rank : ranks_) {
      const Words untouched = in_place_ ? rank.in : Words(kCount, 0xdead);
      const Words before = &rank == &ranks_.front() ? untouched : sum;
      std::transform(sum.begin(), sum.end(), rank.in.begin(), sum.begin(), std::plus{});
      EXPECT_TRUE(rank.out == (inclusive ? sum : before));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seeded, Algorithms, testing::Range(0, 30));

}  // namespace
}  // namespace gw
