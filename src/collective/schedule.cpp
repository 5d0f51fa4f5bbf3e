#include "collective/schedule.hpp"

namespace gw {

void Schedule::add(const Action& action) {
  if (action.size == 0) return;
  constexpr size_t kUsual = 4 * Tree::kRadix;
  actions_.reserve(kUsual);
  const auto later = std::upper_bound(actions_.begin(), actions_.end(), action.step,
                                      [](unsigned step, const Action& a) { return step < a.step; });
  actions_.insert(later, action);
  longest_ = std::max(longest_, action.size);
  if (action.place.area == Area::scratch) slot_size_ = std::max(slot_size_, action.size);
}

void Schedule::reduce(unsigned step, Place to, std::span<const Place> from, size_t size) {
  add({Action::reduce, step, static_cast<int>(from.size()), to, size, sources_.size()});
  sources_.insert(sources_.end(), from.begin(), from.end());
}

size_t Schedule::fragment_size_for(size_t scratch) const {
  if (slots_ * slot_size() <= scratch) return kWhole;
  return round_down(scratch / slots_, kSlotAlignment);
}

Buffer ScheduleCursor::at(Place place, size_t size) const {
  const size_t offset = place.area == Area::scratch
                            ? place.offset * std::min(fragment_size_, schedule_.slot_size())
                            : place.offset + passed_;
  return areas_[static_cast<size_t>(place.area)].part(offset, size);
}

void ScheduleCursor::visit(const Schedule::Action& action, Visitor& visitor) const {
  const size_t size = std::min(fragment_size_, action.size - passed_);
  Buffer buffer = at(action.place, size);
  if (padded_ && action.kind != Schedule::Action::reduce) {
    buffer.range.size = size / padded_->extent() * padded_->size();
    buffer.layout = padded_;
  }
  if (action.kind == Schedule::Action::send) return visitor.send(action.peer, buffer);
  if (action.kind == Schedule::Action::receive) return visitor.receive(action.peer, buffer);
  kernel::Reduce reduce{{}, {buffer.range.data}, {}, size, 1, 0, reduce_op_};
  reduce.completion.leaves_gpu = buffer.kind() == GPUWIRE_MEMORY_MANAGED;
  for (const Place from : std::span{schedule_.sources_}.subspan(action.first_source, action.peer))
    reduce.from[reduce.sources++] = at(from, size).range.data;
  visitor.reduce(reduce);
}

bool ScheduleCursor::next_step(Visitor& visitor) {
  const auto actions = schedule_.actions();
  for (bool any = false; !any;) {
    if (next_ == actions.size()) {
      if (schedule_.longest_ - passed_ <= fragment_size_) return false;
      passed_ += fragment_size_;
      next_ = 0;
    }
    for (const unsigned step = actions[next_].step;
         next_ < actions.size() && actions[next_].step == step; ++next_) {
      if (actions[next_].size <= passed_) continue;
      visit(actions[next_], visitor);
      any = true;
    }
  }
  return true;
}

}  // namespace gw
