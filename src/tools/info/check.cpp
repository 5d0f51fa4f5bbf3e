// Findings that come from real messages between all the ranks.
#include <gpuwire/gpuwire.hpp>

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <map>

#include "base/settings.hpp"
#include "tools/common/pattern.hpp"
#include "tools/info/finding.hpp"

namespace gw::tools {
namespace {

struct Delivery {
  int source;
  std::string route;  ///< "path over transport"
  std::string reason;
  double gigabytes_per_second = 0;
  std::string failure{};
};

/// Receives from every rank in turn, while sending to another. A lone rank sends to itself.
std::vector<Delivery> exchange_with_all(const gpuwire::Context& context, gpuwire_memory kind,
                                        size_t size, int rounds) {
  const int rank = rank_in(MPI_COMM_WORLD);
  const int ranks = size_of(MPI_COMM_WORLD);
  const Owned out = runtime::allocate(kind, size);
  const Owned in = runtime::allocate(kind, size);
  std::vector<Delivery> deliveries;
  for (int shift = ranks > 1 ? 1 : 0; shift < ranks; ++shift) {
    const int dest = (rank + shift) % ranks;
    Delivery& delivery =
        deliveries.emplace_back(Delivery{(rank + ranks - shift) % ranks, "failed", ""});
    for (int round = 0; round < rounds; ++round) {
      const auto seed_of = [&](int sender) {
        return (uint64_t{1} * sender * ranks + shift) * rounds + round;
      };
      fill_pattern({out.get(), size}, seed_of(rank));
      try {
        context.sendrecv(nullptr, 0, delivery.source, 1, nullptr, 0, dest, 1);  // Start together.
        const Clock::time_point start = Clock::now();
        const gpuwire::Route route =
            context.sendrecv(out.get(), size, dest, 0, in.get(), size, delivery.source, 0).route;
        const double nanoseconds =
            std::chrono::duration<double, std::nano>(Clock::now() - start).count();
        delivery.gigabytes_per_second =
            std::max(delivery.gigabytes_per_second, static_cast<double>(size) / nanoseconds);
        delivery.route = cat(name_of(route.path), " over ", route.transport);
        delivery.reason = route.reason;
        if (const auto wrong = first_mismatch({in.get(), size}, seed_of(delivery.source))) {
          delivery.failure =
              cat("byte ", *wrong, " is wrong. Do not run on this path until that is explained");
        }
      } catch (const gpuwire::Error& error) {
        if (delivery.failure.empty()) delivery.failure = error.what();
      }
    }
  }
  std::sort(deliveries.begin(), deliveries.end(),
            [](auto& a, auto& b) { return a.source < b.source; });
  return deliveries;
}

/// One finding for each run of ranks whose messages fared alike.
void summarize(const std::vector<Delivery>& deliveries, const std::string& topic,
               const std::string& label, Findings& findings) {
  for (auto first = deliveries.begin(); first != deliveries.end();) {
    auto last = first;
    double slowest = first->gigabytes_per_second;
    for (auto next = last + 1; next != deliveries.end() && next->source == last->source + 1 &&
                               next->route == first->route && next->reason == first->reason &&
                               next->failure == first->failure;
         last = next++) {
      slowest = std::min(slowest, next->gigabytes_per_second);
    }
    const std::string sources = first == last
                                    ? cat("from rank ", first->source)
                                    : cat("from ranks ", first->source, '-', last->source);
    const std::string speed =
        label.empty() ? "" : cat(", ", std::setprecision(3), slowest, " GB/s");
    findings.push_back({topic, label + sources, cat(first->route, speed, " (", first->reason, ")"),
                        first->failure, !first->failure.empty()});
    first = last + 1;
  }
}

gpuwire_memory kind_for(const std::optional<runtime::GpuFacts>& gpu) {
  return gpu ? GPUWIRE_MEMORY_DEVICE : GPUWIRE_MEMORY_PAGEABLE;
}

}  // namespace

Findings survey_routes(const std::optional<runtime::GpuFacts>& gpu) {
  Findings findings;
  const gpuwire::Context context{MPI_COMM_WORLD};
  summarize(exchange_with_all(context, kind_for(gpu), 2 * kMaxEagerLimit, 1), "route", "",
            findings);
  return findings;
}

Findings check_site(const std::optional<runtime::GpuFacts>& gpu) {
  constexpr std::array<std::pair<const char*, const char*>, 7> kChoices{{{"auto", "auto"},
                                                                         {"pinned", "shm"},
                                                                         {"rdma", "ucx"},
                                                                         {"pinned", "ucx"},
                                                                         {"rdma", "verbs"},
                                                                         {"pinned", "verbs"},
                                                                         {"pinned", "mpi"}}};
  const bool all_remote = parse_settings(process_environment()).all_remote;
  Findings findings;
  for (const auto& [path, transport] : kChoices) {
    if (all_remote && std::string_view{transport} == "shm") continue;
    const std::string label = cat(path, '/', transport, ' ');
    if (setenv("GPUWIRE_PATH", path, 1) != 0 || setenv("GPUWIRE_TRANSPORT", transport, 1) != 0) {
      throw Error{GPUWIRE_ERR_NO_MEMORY, "cannot change the environment."};
    }
    std::optional<gpuwire::Context> context;
    try {
      context.emplace(MPI_COMM_WORLD);
    } catch (const gpuwire::Error& error) {
      if (error.result() != GPUWIRE_ERR_UNSUPPORTED) throw;
      if (rank_in(MPI_COMM_WORLD) == 0)
        findings.push_back({"check", label, "not available", error.what()});
      continue;
    }
    std::vector<Delivery> deliveries = exchange_with_all(*context, kind_for(gpu), 16 * MiB, 3);
    for (Delivery& delivery : deliveries) {
      // The node has all that GPUDirect RDMA needs, so a message that avoids it shows a fault.
      if (gpu && std::string_view{path} == "rdma" && delivery.failure.empty() &&
          delivery.route.starts_with("pinned")) {
        delivery.failure =
            "GPUDirect RDMA should work here but does not; the warning above gives the cause";
      }
    }
    summarize(deliveries, "check", label, findings);
  }
  return findings;
}

}  // namespace gw::tools
