// Finding the ports of this node, and their addresses.
#pragma once

#include "transport/verbs/ibverbs.hpp"
#include "transport/verbs/verbs.hpp"

namespace gw {

struct Port {
  PortFacts facts;
  std::shared_ptr<ibv_context> context;  ///< Shared by the ports of one HCA.
  uint8_t number = 0;
  ibv_device_attr limits{};
  ibv_port_attr attributes{};
  ibv_gid gid{};
  uint8_t gid_index = 0;
  uint16_t pkey_index = 0;

  bool is_roce() const { return attributes.link_layer == IBV_LINK_LAYER_ETHERNET; }
  /// Asks the HCA again.
  bool is_active() const;
};

/// Throws GPUWIRE_ERR_UNSUPPORTED if there is none.
std::vector<Port> find_ports(const Settings& settings);
/// The ports without an obstacle, all of one fabric. Throws if there is none.
std::vector<Port> usable_ports(const Settings& settings);

}  // namespace gw
