// What one rank does in a collective, as data.
#pragma once

#include <algorithm>
#include <vector>

#include "collective/tree.hpp"
#include "memory/buffer.hpp"

namespace gw {

/// From `first_block` on, each number is a block that has a datatype of its own.
enum class Area : uint32_t { input, output, scratch, first_block };

struct Place {
  Area area;
  size_t offset;  ///< Among the packed bytes; in scratch, the number of a slot.
};

/// All ranks number their steps alike, and a send has the step of its receive, so no ranks can
/// wait for each other in a cycle. Between two ranks, sends match receives in order.
class Schedule {
 public:
  struct Action {
    enum Kind : uint8_t { send, receive, reduce } kind;
    unsigned step;
    int peer;  ///< For a reduction, the number of its sources.
    Place place;
    size_t size;
    size_t first_source = 0;
  };

  void send(unsigned step, int peer, Place from, size_t size) {
    add({Action::send, step, peer, from, size});
  }
  void receive(unsigned step, int peer, Place to, size_t size) {
    add({Action::receive, step, peer, to, size});
  }
  /// `self` is this rank.
  void copy(unsigned step, int self, Place to, Place from, size_t size) {
    receive(step, self, to, size);
    send(step, self, from, size);
  }
  void reduce(unsigned step, Place to, std::span<const Place> from, size_t size);
  Place new_slot() { return {Area::scratch, slots_++}; }

  std::span<const Action> actions() const { return actions_; }
  size_t slots() const { return slots_; }
  /// What a slot must hold for the schedule to need only one round.
  size_t slot_size() const { return round_up(slot_size_, kSlotAlignment); }
  /// The longest fragment for which the slots fit in so much scratch; 0 if none does.
  size_t fragment_size_for(size_t scratch) const;

  static constexpr size_t kSlotAlignment = 256;
  static constexpr size_t kWhole = SIZE_MAX;

 private:
  friend class ScheduleCursor;
  void add(const Action& action);

  std::vector<Action> actions_;  ///< By step.
  std::vector<Place> sources_;
  size_t slots_ = 0;
  size_t slot_size_ = 0;
  size_t longest_ = 0;
};

/// A schedule laid over buffers. It is run in rounds, each on the next fragment of every action, so
/// that a fixed scratch serves any count. All ranks must give the same `fragment_size`.
class ScheduleCursor {
 public:
  class Visitor {
   public:
    virtual void send(int peer, const Buffer& buffer) = 0;
    virtual void receive(int peer, const Buffer& buffer) = 0;
    virtual void reduce(const kernel::Reduce& reduce) = 0;

   protected:
    ~Visitor() = default;
  };

  /// The buffers are in the order of Area. Both they and the schedule must outlive this.
  /// If the elements are `padded`, the buffers hold the padding too, and messages leave it out.
  ScheduleCursor(const Schedule& schedule, std::span<const Buffer> areas, size_t fragment_size,
                 kernel::ReduceOp reduce_op, std::shared_ptr<const Layout> padded = {})
      : schedule_{schedule},
        areas_{areas},
        fragment_size_{fragment_size},
        reduce_op_{reduce_op},
        padded_{std::move(padded)} {}

  /// Shows the visitor the actions of the next step, which may run side by side once the last
  /// step has finished. False if there is none.
  bool next_step(Visitor& visitor);

 private:
  Buffer at(Place place, size_t size) const;
  void visit(const Schedule::Action& action, Visitor& visitor) const;

  const Schedule& schedule_;
  std::span<const Buffer> areas_;
  size_t fragment_size_;
  kernel::ReduceOp reduce_op_;
  std::shared_ptr<const Layout> padded_;
  size_t passed_ = 0;  ///< Bytes of each action that earlier rounds have dealt with.
  size_t next_ = 0;
};

}  // namespace gw
