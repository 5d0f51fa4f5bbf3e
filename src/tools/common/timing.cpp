#include "tools/common/timing.hpp"

#include <algorithm>
#include <vector>

#include "base/mpi.hpp"

namespace gw::tools {

double microseconds_of(const std::function<void()>& round) {
  const Clock::time_point start = Clock::now();
  round();
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

Timing time_rounds(const std::function<void()>& round, std::optional<size_t> rounds,
                   const std::function<void()>& prepare) {
  constexpr double kBudget = 1e5;
  round();
  // Setting up a path can take 10 ms of any one of the first rounds.
  const double usual = std::min(microseconds_of(round), microseconds_of(round));
  auto count = static_cast<uint64_t>(std::clamp(kBudget / usual, 5.0, 1000.0));
  GW_MPI(Allreduce, MPI_IN_PLACE, &count, 1, MPI_UINT64_T, MPI_MIN, MPI_COMM_WORLD);
  std::vector<double> samples(rounds.value_or(count));
  for (double& sample : samples) {
    prepare();
    sample = microseconds_of(round);
  }
  std::sort(samples.begin(), samples.end());
  const size_t n = samples.size();
  return {samples[n / 2], samples[n / 10], samples[n - 1 - n / 10]};
}

}  // namespace gw::tools
