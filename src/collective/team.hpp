// The ranks of a communicator, and how they talk about its collectives.
//
// A collective runs on the GPUs only if every rank can do its part there, so the ranks must agree.
// One that holds host memory tells the next rank so, and enters the MPI's own collective at once:
// it waits for nobody, and nobody later depends on it. Ranks that hear a no pass it on.
// If the call only moved data, the ranks with GPU memory then invite it to the next agreements.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "collective/tree.hpp"
#include "p2p/session.hpp"

namespace gw {

class Collective;
class Teams;
struct Scratch;

enum CollectiveAm : AmId {
  kProposalAm = kCollectiveAms,
  kReportAm,
  kEnvelopeAm,
  kCollectiveFailedAm,
  kInvitationAm
};

/// Names one collective, on all ranks.
struct CallId {
  uint64_t team;
  uint64_t number;
  auto operator<=>(const CallId&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct Proposal {
  CallId call;
  /// The longest that the sender, and those that it has heard, have room for. 0 is no.
  uint64_t fragment_size;
  uint64_t signature;
  uint64_t slot;  ///< Which of the proposals that the receiver awaits this is.
  uint32_t for_direct;
  uint32_t any_gpu;
};

/// A buffer of a peer, by the id of its key.
struct RemoteBuffer {
  uint64_t address;
  uint64_t size;
  uint64_t key;
  uint64_t gpu;  ///< Gpu::identity.

  /// Where kernels on `user` reach it. Throws if they cannot.
  std::byte* map(Peer& owner, Gpu& user) const;
};

/// A rank's input and output, which follow its proposal of a DirectCollective. In an Alltoall, the
/// input is only the block for the receiver.
using RemoteBuffers = std::array<RemoteBuffer, 2>;

/// How a rank's work in a DirectCollective fares.
struct Report {
  CallId call;
  enum Kind : uint64_t { mapped, done, refused } kind;
  SharedEvent end;  ///< It is done only once this has passed.
};

/// A report that is `done` or `refused`, at its receiver.
struct LastReport {
  int peer;
  Event end;
};

/// What has arrived for one collective, which this rank may not have started yet.
struct EarlyArrivals {
  explicit EarlyArrivals(std::pmr::memory_resource* memory)
      : last_reports{memory}, envelopes{memory}, buffers{memory} {}

  /// Calls that disagree are left to the MPI.
  void merge(const Proposal& proposal) {
    if (signature.value_or(proposal.signature) != proposal.signature) fragment_size = 0;
    signature = proposal.signature;
    fragment_size = std::min(fragment_size, proposal.fragment_size);
    for_direct = for_direct && proposal.for_direct != 0;
    any_gpu = any_gpu || proposal.any_gpu != 0;
  }

  bool has_heard(uint64_t slot) const { return (heard >> slot & 1) != 0; }

  uint64_t fragment_size = UINT64_MAX;
  std::optional<uint64_t> signature;
  uint64_t heard = 0;  ///< A bit for each slot.
  bool for_direct = true;
  bool any_gpu = false;
  bool any_refused = false;
  int mapped = 0;  ///< How many peers have reported that.
  std::pmr::vector<LastReport> last_reports;
  std::pmr::vector<Envelope> envelopes;
  std::pmr::map<int, RemoteBuffers> buffers;
  std::optional<Error> error;
};

/// Collective over `parent`. Makes a communicator with the ranks of `comm`, which may be null, but
/// without the program's attributes, whose callbacks would run. Returns MPI's code.
int create_shadow(MPI_Comm parent, MPI_Comm comm, MPI_Comm* shadow);

/// Needs the lock.
class Team : public std::enable_shared_from_this<Team> {
 public:
  /// `peers` has the session's rank for each rank, and all of them give the same `id`.
  Team(Teams& teams, uint64_t id, std::vector<int> peers, std::unique_ptr<Communicator> shadow);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }
  int peer(int rank) const { return peers_[rank]; }
  const Tree& tree();
  /// MPI wants a communicator's collectives started in one order on all ranks, but a non-blocking
  /// one that is rejected starts late. So all that need an agreement start on this shadow
  /// communicator instead. Null if some rank had too many, or if making one was not safe.
  MPI_Comm shadow() const { return shadow_ ? shadow_->get() : MPI_COMM_NULL; }
  bool idle() const { return queue_.empty(); }

  /// True if this rank should take part with host memory, in a call that only moves data.
  bool is_invited() const { return started_ < invited_until_; }
  /// A tag for messages on the shadow. All ranks get the same if they all call this.
  int next_tag() { return 1 + static_cast<int>(tags_++ % (max_tag() - 1)); }

  /// Counts a collective that this rank leaves to the MPI.
  void decline(bool blocks);
  /// A further team of these ranks, without a shadow. All must call this, but none waits.
  std::shared_ptr<Team> duplicate();

 private:
  friend class Collective;
  friend class Teams;

  /// Has this rank take part for some time after that call. False if it does so already.
  bool accept_invitation(uint64_t number);
  /// The same for all ranks, each of which tells the one before it.
  void invite(uint64_t number);

  Teams& teams_;
  std::vector<int> peers_;
  int rank_;
  uint64_t id_;
  uint64_t started_ = 0;
  uint64_t duplicates_ = 0;
  uint64_t tags_ = 0;
  uint64_t invited_until_ = 0;
  std::unique_ptr<Communicator> shadow_;
  std::optional<Tree> tree_;
  std::deque<Collective*> queue_;  ///< They run one at a time, and so can share scratch.
  std::weak_ptr<Scratch> scratch_;
  uint64_t no_direct_until_ = 0;  ///< After a refusal, which may have been a passing one.
};

/// All the teams of one session. Needs the lock, except where noted.
class Teams final : private Worker::Client {
 public:
  /// Makes a shadow communicator, and returns MPI's code.
  using MakeShadow = std::function<int(MPI_Comm* shadow)>;

  /// Collective, before the session starts and without the lock.
  explicit Teams(Session& session);

  /// Collective over `comm`, without the lock. Its ranks may form several teams, and one that gives
  /// no `peers` gets none. Either all of them run `make_shadow`, or none does.
  std::shared_ptr<Team> form(MPI_Comm comm, std::vector<int> peers, const MakeShadow& make_shadow);

  Session& session() const { return session_; }
  /// False if the settings say so, or if no rank could have a GPU.
  bool enabled() const { return enabled_; }
  /// Fails what is unfinished, here and on the other ranks.
  void abandon_all();

 private:
  friend class Collective;
  friend class Team;

  /// Null if the collective is over here.
  EarlyArrivals* arrivals_for(CallId call);
  void progress(Clock::time_point now) override;
  size_t expected_copies() const override;
  bool awaits_ams() const override { return busy(); }
  void describe(std::vector<std::string>& lines) const override;
  bool busy() const override { return !busy_.empty(); }

  Session& session_;
  bool enabled_;

  std::unordered_map<uint64_t, Team*> teams_;
  std::vector<Team*> busy_;
  std::pmr::map<CallId, EarlyArrivals> arrivals_;
  uint32_t teams_made_ = 0;
  int forming_ = 0;
  size_t shadows_ = 0;
  unsigned declines_ = 0;
};

}  // namespace gw
