// What the ranks of a window tell each other.
#pragma once

#include "p2p/session.hpp"

namespace gw {

enum WindowAm : AmId {
  kRegionAm = kWindowAms,
  kRegionSeenAm,
  kPostAm,
  kLayoutAm,
  kAccessAm,
  kOperandAm,
  kResultAm,
  kAccessDoneAm
};
static_assert(kAccessDoneAm < kAmIds);

/// GPU memory that a rank has in a window.
struct Region {
  uint64_t window;
  uint64_t address;
  uint64_t size;  ///< 0 takes the region back.
  uint32_t key;   ///< 0 for this process's own memory.
  uint32_t has_key;
  /// For the layer above.
  struct Note {
    int64_t host_word;  ///< A displacement that the MPI can read.
    uint64_t fences;    ///< How many the rank had made by then.
  } note;

  bool covers(uint64_t first, uint64_t bytes) const {
    return bytes <= size && first - address <= size - bytes;
  }
};

enum class AccessKind : uint32_t { put, get, accumulate, compare_and_swap };

/// Asks the target to take part. It follows the layout, if the bytes have one.
struct AccessHeader {
  uint64_t id;
  uint64_t window;
  uint64_t address;  ///< Of the layout's origin.
  uint64_t size;
  AccessKind kind;
  uint32_t fetches;
  // Predefined handles have the same Fortran numbers in every process.
  MPI_Fint op;
  MPI_Fint element;

  bool is_atomic() const { return kind >= AccessKind::accumulate; }
  /// An accumulate moves in fragments of whole elements, so that a fixed scratch serves any count.
  size_t fragment_size() const;
};

void post_layout(ActiveMessages& am, int peer, const Layout& layout);
/// From all the bytes that post_layout has sent.
std::shared_ptr<const Layout> layout_from(Bytes bytes);

/// The messages of one end of an access.
class AccessTransfers {
 public:
  AccessTransfers(Session& session, int peer) : session_{session}, peer_{peer} {}

  /// Nothing leaves before start_sends().
  void add_send(const Buffer& buffer);
  void start_sends(WindowAm id, uint64_t access);
  void receive(const Buffer& buffer, const Envelope& envelope);
  /// True once all have ended. Sends that have no receive yet are given up after an error, which is
  /// the first one that any has had.
  bool reap(std::optional<Error>& error);

 private:
  Session& session_;
  int peer_;
  std::list<Send> unstarted_;
  std::list<Send> sends_;
  std::list<Recv> receives_;
};

}  // namespace gw
