// Runs seeded, legal programs on the plugin and on the bare MPI, and compares all that they see.
#include <algorithm>
#include <deque>
#include <numeric>
#include <thread>

#include "plugin/bare_mpi.hpp"
#include "plugin/plugin_support.hpp"

namespace gw::test {
namespace {

#define API(name) (bare_ ? BARE(name) : MPI_##name)

/// One thread's part. Both ranks draw the same messages, and each sends them to the other.
class RandomProgram {
 public:
  /// With senders on the GPU, it frees and truncates no receive. The bare MPI's stay on the host.
  RandomProgram(bool bare, gpuwire_memory senders, MPI_Comm parent, uint64_t seed)
      : bare_{bare},
        host_only_{senders == kPageable},
        senders_{bare ? kPageable : senders},
        parent_{parent},
        random_{seed} {}

  std::vector<std::string> run() {
    for (int round = 0; round < 12; ++round) {
      make_communicator();
      handler_calls = 0;
      exchange();
      log_.push_back(cat("the handler has been called ", handler_calls, " times"));
      API(Comm_free)(&comm_);
    }
    return log_;
  }

 private:
  enum class Style { irecv, persistent, freed, recv, probe, mrecv, imrecv };

  struct Message {
    Message(std::mt19937_64& random, gpuwire_memory senders, int depth, int out_count, int in_count)
        : type{depth < 0 ? bytes() : random_type(random, depth)},
          sent{out_count},
          room{in_count},
          out{senders, type, std::max(sent, 1), random()},
          in{kPageable, type, std::max(room, 1), random()} {}

    static Type bytes() {
      MPI_Datatype made = MPI_DATATYPE_NULL;
      MPI_Type_contiguous(1, MPI_BYTE, &made);
      return Type{made};
    }

    Type type;
    int sent;
    int room;
    TypedBlock out;
    TypedBlock in;
    bool basic = false;
    int tag = 0;
    Style style = Style::irecv;
    bool open = false;
    std::string seen;
  };

  int below(int bound) { return static_cast<int>(random_() % bound); }
  static MPI_Datatype type_of(const Message& m) {
    return m.basic ? MPI_BYTE : MPI_Datatype{m.type};
  }

  void make_communicator() {
    if (const int how = below(3); how == 0) {
      API(Comm_dup)(parent_, &comm_);
    } else if (how == 1) {
      API(Comm_split)(parent_, 0, -rank(), &comm_);
    } else {
      MPI_Request request = MPI_REQUEST_NULL;
      API(Comm_idup)(parent_, &comm_, &request);
      API(Wait)(&request, MPI_STATUS_IGNORE);
    }
    MPI_Comm_rank(comm_, &peer_);
    peer_ = 1 - peer_;
  }

  /// At most one is truncated, since how many errors one call reports depends on time.
  void draw_messages() {
    const int count = 1 + below(8);
    const bool truncates = host_only_ && from_environment("TEST_TRUNCATES", 1) != 0;
    const int truncated = truncates ? below(3 * count) : -1;
    truncates_ = truncated >= 0 && truncated < count;
    messages_.clear();
    for (int i = 0; i < count; ++i) {
      const bool basic = below(2) == 0 || i == truncated;
      const std::array sizes{0, 1, 8, 39, 40, 40, 41, 64, 900, 70000};
      const int sent = basic ? sizes.at(i == truncated ? 1 + below(8) : below(10)) : below(4);
      const int room = i == truncated ? below(sent) : sent + below(2) * below(basic ? 50 : 3);
      Message& m = messages_.emplace_back(random_, senders_, basic ? -1 : below(4), sent, room);
      m.basic = basic;
      m.tag = below(3);
      m.style = static_cast<Style>(below(7));
      // Open MPI's own calls differ on whether they report a persistent request's error.
      if (i == truncated && (m.style == Style::freed || m.style == Style::persistent))
        m.style = Style::irecv;
      if (m.style == Style::freed && !host_only_) m.style = Style::irecv;
    }
  }

  static std::string text_of(int code, const MPI_Status& status, MPI_Datatype type) {
    if (code != MPI_SUCCESS) return cat(" error ", class_of(code));
    int cancelled = 0;
    MPI_Test_cancelled(&status, &cancelled);
    if (cancelled != 0) return " cancelled";
    return cat(" from ", status.MPI_SOURCE, " tag ", status.MPI_TAG, " count ",
               count_of(status, type));
  }

  void note(size_t index, int code, const MPI_Status& status) {
    if (index >= messages_.size()) {
      if (code != MPI_SUCCESS) log_.push_back(cat("a send has failed with ", code));
      return;
    }
    Message& m = messages_[index];
    if (!std::exchange(m.open, false)) return;
    m.seen += text_of(code, status, type_of(m));
    m.seen += requests_[index] == MPI_REQUEST_NULL ? ", null" : ", kept";
    if (code == MPI_SUCCESS) note_bytes(m);
  }

  static void note_bytes(Message& m) {
    const std::vector<char> bytes = m.in.packed();
    m.seen += cat(" bytes ", std::hash<std::string_view>{}({bytes.data(), bytes.size()}));
    EXPECT_TRUE(m.in.holds(bytes)) << "a gap has been written, of " << m.sent << " into " << m.room;
  }

  void receive(size_t index) {
    Message& m = messages_[index];
    const int source = below(2) == 0 ? peer_ : MPI_ANY_SOURCE;
    const int tag = below(2) == 0 ? m.tag : MPI_ANY_TAG;
    MPI_Request* request = &requests_[index];
    MPI_Datatype type = type_of(m);
    if (!m.basic) MPI_Type_dup(m.type, &type);
    MPI_Status status{};
    MPI_Message message = MPI_MESSAGE_NULL;
    if (m.style >= Style::probe) {
      // A look at a later message must not change the order.
      API(Probe)(peer_, messages_.back().tag, comm_, &status);
      m.seen += text_of(MPI_SUCCESS, status, MPI_BYTE);
      for (int found = 0; found == 0;) {
        m.style == Style::probe ? API(Iprobe)(source, tag, comm_, &found, &status)
                                : API(Improbe)(source, tag, comm_, &found, &message, &status);
      }
      m.seen += text_of(MPI_SUCCESS, status, MPI_BYTE);
    }
    m.open = m.style != Style::freed;
    if (m.style == Style::persistent) {
      API(Recv_init)(m.in.origin(), m.room, type, source, tag, comm_, request);
      API(Start)(request);
    } else if (m.style == Style::irecv || m.style == Style::freed) {
      API(Irecv)(m.in.origin(), m.room, type, source, tag, comm_, request);
      if (m.style == Style::freed) API(Request_free)(request);
    } else if (m.style == Style::imrecv) {
      API(Imrecv)(m.in.origin(), m.room, type, &message, request);
    } else if (m.style == Style::mrecv) {
      note(index, API(Mrecv)(m.in.origin(), m.room, type, &message, &status), status);
    } else {
      note(index, API(Recv)(m.in.origin(), m.room, type, source, tag, comm_, &status), status);
    }
    if (!m.basic) API(Type_free)(&type);
  }

  void complete_one(int how) {
    for (size_t i = 0; i < requests_.size(); ++i) {
      MPI_Status status{};
      int done = 1;
      int code = MPI_SUCCESS;
      const bool fits = i >= messages_.size() || messages_[i].sent <= messages_[i].room;
      if (how == 2 && fits) {
        API(Request_get_status)(requests_[i], &done, &status);
        if (done != 0 && i < messages_.size() && messages_[i].open) note_bytes(messages_[i]);
      }
      if (done != 0)
        code =
            how == 1 ? API(Test)(&requests_[i], &done, &status) : API(Wait)(&requests_[i], &status);
      if (done != 0) note(i, code, status);
    }
  }

  void complete_array(int how) {
    const int count = static_cast<int>(requests_.size());
    std::vector<MPI_Status> statuses(count);
    std::vector<int> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    int done = 1;
    int found = 1;
    int code = MPI_SUCCESS;
    if (how < 2) {
      // With threads, Open MPI 4.1's own MPI_Waitall hangs on a request that has already failed.
      code = how == 0 && !(truncates_ && has_threads())
                 ? API(Waitall)(count, requests_.data(), statuses.data())
                 : API(Testall)(count, requests_.data(), &found, statuses.data());
      done = found != 0 || code != MPI_SUCCESS ? count : 0;
    } else if (how < 4) {
      code = how == 2
                 ? API(Waitany)(count, requests_.data(), indices.data(), statuses.data())
                 : API(Testany)(count, requests_.data(), indices.data(), &found, statuses.data());
      done = indices[0] == MPI_UNDEFINED ? 0 : 1;
    } else {
      code = (how == 4 ? API(Waitsome) : API(Testsome))(count, requests_.data(), &done,
                                                        indices.data(), statuses.data());
    }
    for (int i = 0; done != MPI_UNDEFINED && i < done; ++i) {
      const int own = class_of(code) == MPI_ERR_IN_STATUS ? statuses[i].MPI_ERROR : code;
      if (own != MPI_ERR_PENDING) note(indices[i], own, statuses[i]);
    }
  }

  void cancel_one() {
    std::array<char, 64> unused{};
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Status status{};
    API(Irecv)(unused.data(), below(64), MPI_CHAR, peer_, 99, comm_, &request);
    API(Cancel)(&request);
    log_.push_back(text_of(API(Wait)(&request, &status), status, MPI_CHAR));
  }

  void swap_and_reduce() {
    std::array<int, 20> values{};
    std::array<int, 20> got{};
    std::iota(values.begin(), values.end(), peer_ * 100);
    const int count = below(13);
    MPI_Status status{};
    int code = API(Sendrecv)(values.data(), count, MPI_INT, peer_, 5, got.data(), count + below(3),
                             MPI_INT, peer_, 5, comm_, &status);
    log_.push_back(text_of(code, status, MPI_INT));
    code = API(Sendrecv_replace)(got.data(), below(13), MPI_INT, peer_, 6, MPI_ANY_SOURCE,
                                 MPI_ANY_TAG, comm_, &status);
    log_.push_back(text_of(code, status, MPI_INT) + testing::PrintToString(got));
    API(Allreduce)(MPI_IN_PLACE, got.data(), 20, MPI_INT, MPI_SUM, comm_);
    log_.push_back(testing::PrintToString(got));
  }

  void exchange() {
    draw_messages();
    const size_t count = messages_.size();
    requests_.assign(2 * count, MPI_REQUEST_NULL);
    size_t next = 0;
    for (; next < count && messages_[next].style < Style::recv && below(4) != 0; ++next)
      receive(next);
    if (below(2) == 0) API(Barrier)(comm_);
    for (size_t i = 0; i < count; ++i) {
      const Message& m = messages_[i];
      (below(3) == 0 || m.style == Style::freed ? API(Issend) : API(Isend))(
          m.out.origin(), m.sent, type_of(m), peer_, m.tag, comm_, &requests_[count + i]);
    }
    for (; next < count; ++next) receive(next);
    if (below(3) == 0) cancel_one();

    const int how = below(9);
    while (std::any_of(messages_.begin(), messages_.end(), [](const Message& m) { return m.open; }))
      how < 3 ? complete_one(how) : complete_array(how - 3);
    API(Waitall)(static_cast<int>(count), &requests_[count], MPI_STATUSES_IGNORE);
    API(Barrier)(comm_);
    for (size_t i = 0; i < count; ++i) {
      Message& m = messages_[i];
      if (m.style == Style::freed) note_bytes(m);
      if (requests_[i] != MPI_REQUEST_NULL) API(Request_free)(&requests_[i]);
      log_.push_back(cat("style ", static_cast<int>(m.style), ", completion ", how, ", ", m.sent,
                         " into ", m.room, ":", m.seen));
    }
    swap_and_reduce();
  }

  bool bare_;
  bool host_only_;
  gpuwire_memory senders_;
  MPI_Comm parent_;
  std::mt19937_64 random_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int peer_ = 0;
  bool truncates_ = false;
  std::deque<Message> messages_;
  std::vector<MPI_Request> requests_;  ///< The receives, and then the sends.
  std::vector<std::string> log_;
};

/// Compares the plugin, whose senders use this memory, with the bare MPI.
void compare_programs(gpuwire_memory senders) {
  MPI_Errhandler counting = MPI_ERRHANDLER_NULL;
  MPI_Comm_create_errhandler(count_handler_call, &counting);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, counting);
  const uint64_t first = from_environment("TEST_SEED", 1);
  for (uint64_t seed = first; seed < first + from_environment("TEST_PROGRAMS", 16); ++seed) {
    const size_t threads = has_threads() && seed % 4 == 0 ? 2 : 1;
    std::array<std::vector<std::vector<std::string>>, 2> logs;
    for (const bool bare : {true, false}) {
      std::deque<Comm> parents(threads);
      for (const Comm& parent : parents) MPI_Comm_set_errhandler(parent, counting);
      logs.at(bare ? 1 : 0).resize(threads);
      const auto run = [&](size_t thread) {
        if (thread > 0 && senders != kPageable) select_own_gpu();
        logs.at(bare ? 1 : 0)[thread] =
            RandomProgram{bare, senders, parents[thread], 2 * seed + thread}.run();
      };
      const std::jthread second = threads > 1 ? std::jthread{run, 1} : std::jthread{};
      run(0);
    }
    for (size_t thread = 0; thread < threads; ++thread) {
      const auto [plugin, bare] = std::ranges::mismatch(logs[0][thread], logs[1][thread]);
      if (plugin != logs[0][thread].end() && bare != logs[1][thread].end()) {
        EXPECT_EQ(*plugin, *bare) << "TEST_SEED=" << seed;
      }
      EXPECT_EQ(logs[0][thread].size(), logs[1][thread].size());
    }
  }
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
  MPI_Errhandler_free(&counting);
}

TEST(RandomProgram, OnHostMemorySeesWhatItDoesOnTheBareMpi) { compare_programs(kPageable); }

TEST(RandomProgram, SeesTheSameFromSendersOnTheGpu) {
  SKIP_WITHOUT_GPU();
  compare_programs(kDevice);
}

}  // namespace
}  // namespace gw::test
