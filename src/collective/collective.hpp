#pragma once

#include "collective/agreement.hpp"
#include "collective/executor.hpp"
#include "collective/scratch.hpp"

namespace gw {

/// What the ranks have agreed on once, for all the rounds of a persistent collective.
struct AgreedTask {
  Task task;
  std::shared_ptr<Scratch> scratch;
  size_t fragment_size;
  bool direct;
};

/// One rank's part in one collective, from the agreement to the end. Needs the lock.
class Collective final : public Request {
 public:
  /// Starts the MPI's non-blocking form of a call on `comm`, and returns MPI's code.
  using Fallback =
      std::function<int(const CollectiveCall& call, MPI_Comm comm, MPI_Request* request)>;

  /// The call must have no fault. If the ranks do not agree, `fallback` runs on host copies;
  /// without one, that is left to the caller. If this throws, the call has had no effect.
  Collective(std::shared_ptr<Team> team, const char* name, const CollectiveCall& call,
             Fallback fallback = {});
  Collective(std::shared_ptr<Team> team, const char* name, const CollectiveCall& call,
             const AgreedTask& agreed);
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  ~Collective() override;

  bool ran_on_gpu() const { return ran_on_gpu_; }

 private:
  friend class Teams;
  enum class State : uint8_t {
    agreeing,
    agreed,
    running_direct,
    running,
    rejected,
    with_mpi,
    failing,
    done
  };
  /// What the team's earlier collectives are doing.
  struct Ahead {
    bool agreeing = false;
    bool running = false;
  };

  void enqueue();
  void propose(size_t fragment_size);
  void conclude_agreement(bool agreed);
  bool try_finish() override;
  size_t expected_copies() const { return executor_ ? executor_->expected_copies() : 0; }
  std::string text() const;
  std::string description() const;
  size_t reserve_scratch();
  /// True once it has left the team's queue.
  bool advance(Clock::time_point now, Ahead& ahead) noexcept;
  void step(Clock::time_point now, Ahead& ahead);
  std::vector<int> awaited() const;
  void require_peers(Clock::time_point now) const;
  void run();
  void succeed(const Route& route);
  /// True once nothing uses the buffers any more.
  bool wind_down();
  void fall_back();
  void fail(const Error& error);

  std::shared_ptr<Team> team_;
  Session& session_;
  const char* name_;  ///< Of the function that the program has called.
  CollectiveCall call_;
  Fallback fallback_;
  CallId id_{};
  EarlyArrivals* arrivals_ = nullptr;  ///< While it is in the queue.
  State state_ = State::agreeing;
  bool ran_on_gpu_ = false;
  bool on_host_ = false;
  std::optional<Task> task_;
  std::shared_ptr<Scratch> scratch_;
  std::optional<DirectCollective> direct_;
  std::optional<Agreement> agreement_;
  std::optional<Executor> executor_;
  std::unique_ptr<Stage> stage_;
  MPI_Request request_ = MPI_REQUEST_NULL;

  TraceRange trace_;
};

}  // namespace gw
