#include "collective/agreement.hpp"

namespace gw {
namespace {

/// A DirectCollective's proposals must all be of the first round.
constexpr int64_t kFanOut = kernel::kMostSources;

}  // namespace

Agreement::Agreement(ActiveMessages& am, const Team& team, EarlyArrivals& arrivals,
                     const Proposal& own, const DirectCollective* direct)
    : am_{am}, team_{team}, arrivals_{arrivals}, call_{own.call}, direct_{direct} {
  arrivals.merge(own);
  for (int64_t reach = 1; reach < team.size(); reach *= kFanOut) ++rounds_;
  if (arrivals.fragment_size != 0) post(0);
}

template <class Visit>
void Agreement::for_each_link(unsigned round, const Visit& visit) const {
  int64_t stride = 1;
  for (unsigned i = 0; i < round; ++i) stride *= kFanOut;
  for (int64_t i = 1; i < kFanOut && i * stride < team_.size(); ++i)
    visit(static_cast<int>(i * stride), round * (kFanOut - 1) + i - 1);
}

void Agreement::post(unsigned round) const {
  for_each_link(round, [&](int distance, uint64_t slot) {
    const int rank = (team_.rank() + distance) % team_.size();
    const auto buffers = direct_ != nullptr ? direct_->buffers_for(rank) : std::nullopt;
    am_.post(team_.peer(rank), kProposalAm,
             Proposal{call_, arrivals_.fragment_size, *arrivals_.signature, slot,
                      arrivals_.for_direct ? 1U : 0U, arrivals_.any_gpu ? 1U : 0U},
             buffers ? bytes_of(*buffers) : Bytes{});
  });
}

Agreement::Result Agreement::advance() {
  if (arrivals_.fragment_size == 0) {
    for (unsigned round = 0; round < rounds_; ++round) post(round);
    return Result::rejected;
  }
  for (; round_ < rounds_; post(++round_)) {
    bool all = true;
    for_each_link(round_, [&](int, uint64_t slot) { all &= arrivals_.has_heard(slot); });
    if (!all) return Result::pending;
  }
  return Result::agreed;
}

std::vector<int> Agreement::awaited() const {
  std::vector<int> peers;
  for_each_link(round_, [&](int distance, uint64_t slot) {
    if (!arrivals_.has_heard(slot))
      peers.push_back(team_.peer((team_.rank() - distance + team_.size()) % team_.size()));
  });
  return peers;
}

}  // namespace gw
