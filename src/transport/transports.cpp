#include "transport/transports.hpp"

#include <algorithm>

#include "transport/host_mpi/host_mpi.hpp"
#include "transport/mapped/mapped.hpp"
#include "transport/ucx/ucx.hpp"
#include "transport/verbs/verbs.hpp"

namespace gw {
namespace {

struct Candidate {
  TransportId id;
  bool needs_gpudirect;
};

/// UCX has the most tuning behind it, so it comes first wherever it can do GPUDirect RDMA.
std::vector<Candidate> candidates(const Settings& settings) {
  const bool rdma = settings.path == GPUWIRE_PATH_RDMA;
  if (settings.transport == TransportId::mpi) return {};
  if (network_is_forced(settings) && settings.transport) return {{*settings.transport, rdma}};
  if (rdma) return {{TransportId::ucx, true}, {TransportId::verbs, true}};
  return {{TransportId::ucx, true}, {TransportId::verbs, false}, {TransportId::ucx, false}};
}

std::unique_ptr<Transport> open(Candidate candidate, const Settings& settings, Control& control,
                                Counters& counters) {
  auto transport = candidate.id == TransportId::ucx ? open_ucx(control)
                                                    : open_verbs(settings, control, counters);
  const std::string obstacle =
      candidate.needs_gpudirect ? transport->gpudirect_obstacle(nullptr) : "";
  if (!obstacle.empty()) throw Error{GPUWIRE_ERR_UNSUPPORTED, obstacle, "."};
  return transport;
}

}  // namespace

bool network_is_forced(const Settings& settings) {
  return settings.path == GPUWIRE_PATH_RDMA ||
         (settings.transport && settings.transport != TransportId::shm);
}

Transports::Transports(const Settings& settings, Control& control, Counters& counters)
    : rank_{control.comm().rank()},
      all_remote_{settings.all_remote},
      node_{control.ranks_of_node()} {
  open_[index_of(TransportId::ipc)] = open_ipc(control, counters);
  open_[index_of(TransportId::shm)] = open_shm(control, counters);
  open_[index_of(TransportId::mpi)] = open_host_mpi(control);
  if (all_remote_ || network_is_forced(settings) ||
      node_.size() < static_cast<size_t>(control.comm().size())) {
    choose_network(settings, control, counters);
  }
}

void Transports::choose_network(const Settings& settings, Control& control, Counters& counters) {
  std::string reasons;
  for (const Candidate candidate : candidates(settings)) {
    std::unique_ptr<Transport> transport;
    const auto error = control.comm().first_error(
        error_of([&] { transport = open(candidate, settings, control, counters); }));
    if (!error) {
      network_ = candidate.id;
      open_[index_of(network_)] = std::move(transport);
      break;
    }
    if (error->code() == GPUWIRE_ERR_SETTING) throw Error{*error};
    reasons += cat(' ', name_of(candidate.id), " on ", error->what());
  }
  if (network_ == TransportId::mpi && !reasons.empty() && network_is_forced(settings)) {
    throw Error{GPUWIRE_ERR_UNSUPPORTED,
                settings.path == GPUWIRE_PATH_RDMA
                    ? "GPUWIRE_PATH=rdma"
                    : cat("GPUWIRE_TRANSPORT=", name_of(*settings.transport)),
                " is not possible:", reasons};
  }
  if (control.comm().rank() != 0) return;
  // Only our own transport failing for want of locked memory is a surprise worth a warning.
  const bool limited = reasons.find("ulimit -l") != std::string::npos;
  log(limited ? LogLevel::warn : LogLevel::info, "transport between nodes: ", name_of(network_),
      '.', reasons.empty() ? "" : " Passed over:", reasons);
}

Link Transports::link_to(int peer) const {
  const bool self = peer == rank_;
  return {self, self || (!all_remote_ && std::binary_search(node_.begin(), node_.end(), peer)),
          network_};
}

bool Transports::regions_released() const {
  return std::all_of(open_.begin(), open_.end(), [](const auto& transport) {
    return !transport || transport->regions_released();
  });
}

void Transports::disconnect() {
  for (const auto& transport : open_) {
    if (transport) transport->disconnect();
  }
}

}  // namespace gw
