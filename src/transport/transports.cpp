#include "transport/transports.hpp"

#include <algorithm>

#include "transport/host_mpi/host_mpi.hpp"
#include "transport/mapped/mapped.hpp"
#include "transport/ucx/ucx.hpp"

namespace gw {
namespace {

void require_ucx_gpudirect() {
  const std::string obstacle = ucx_facts().gpudirect_obstacle;
  if (!obstacle.empty()) throw Error{GPUWIRE_ERR_UNSUPPORTED, obstacle};
}

}  // namespace

bool network_is_forced(const Settings& settings) {
  return settings.path == GPUWIRE_PATH_RDMA ||
         (settings.transport && settings.transport != TransportId::shm);
}

Transports::Transports(const Settings& settings, Control& control, Counters& counters)
    : rank_{control.comm().rank()},
      all_remote_{settings.all_remote},
      node_{control.ranks_of_node()},
      uses_network_{all_remote_ || network_is_forced(settings) ||
                    node_.size() < static_cast<size_t>(control.comm().size())} {
  open_[index_of(TransportId::ipc)] = open_ipc(control, counters);
  open_[index_of(TransportId::shm)] = open_shm(control, counters);
  open_[index_of(TransportId::mpi)] = open_host_mpi(control);
  if (uses_network_) choose_network(settings, control);
}

void Transports::choose_network(const Settings& settings, Control& control) {
  if (settings.transport == TransportId::mpi) return;
  if (settings.path == GPUWIRE_PATH_RDMA) {
    if (const auto error = control.comm().first_error(error_of(require_ucx_gpudirect))) {
      throw Error{GPUWIRE_ERR_UNSUPPORTED, "GPUWIRE_PATH=rdma is not possible on ", error->what()};
    }
  }
  const auto error = open_network(TransportId::ucx, control);
  if (error && settings.transport == TransportId::ucx) {
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "GPUWIRE_TRANSPORT=ucx is not possible on ",
                error->what()};
  }
  log(LogLevel::info, "transport between nodes: ", name_of(network_));
}

std::optional<Error> Transports::open_network(TransportId id, Control& control) {
  std::unique_ptr<Transport> transport;
  auto error = control.comm().first_error(error_of([&] { transport = open_ucx(control); }));
  if (error) {
    log(LogLevel::info, "no ", name_of(id), " transport on ", error->what());
  } else {
    open_[index_of(id)] = std::move(transport);
    network_ = id;
  }
  return error;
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
