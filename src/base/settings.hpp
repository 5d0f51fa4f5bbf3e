// The GPUWIRE_* variables.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/cpu_set.hpp"
#include "base/log.hpp"
#include "base/names.hpp"
#include "base/parse.hpp"
#include "base/units.hpp"

namespace gw {

enum class ResidentUse : uint8_t { never, predicted, always };

struct Settings {
  std::optional<gpuwire_path> path;
  std::optional<TransportId> transport;
  std::optional<TransportId> network;  ///< Between nodes alone.
  bool all_remote = false;
  bool strict = false;
  bool gpu_collectives = true;
  bool managed_is_host = false;
  ResidentUse resident_kernel = ResidentUse::predicted;
  LogLevel log = LogLevel::warn;
  bool report = false;
  size_t stall_report = 0;  ///< Seconds; 0 is never.
  size_t eager_limit = 16 * KiB;
  size_t chunk_size = 4 * MiB;
  size_t pinned_limit = 256 * MiB;
  size_t gpu_limit = 256 * MiB;
  size_t cache_size = 1024 * GiB;
  size_t cache_entries = 512;
  std::optional<Distance> gpudirect_distance;
  std::vector<std::string> hcas;
  /// From UCX_NET_DEVICES, which may also name other devices, or start with '^' for those to avoid.
  std::vector<std::string> site_devices;
  std::optional<size_t> gid_index;
  std::optional<size_t> traffic_class;
  std::optional<size_t> service_level;
  std::optional<size_t> pkey;
  bool sets_address =
      false;  ///< The GID or the key is given to gpuwire itself, and not only to UCX.
  size_t link_timeout = 30;  ///< Seconds.
  std::optional<CpuSet> proxy_cpus;
};

inline constexpr size_t kMaxEagerLimit = 64 * KiB;

/// One row of the table of settings.
struct Setting {
  std::string_view name;
  bool must_agree;       ///< All ranks need the same value.
  std::string accepted;  ///< What a valid value looks like.
  std::function<bool(Settings&, std::string_view)> parse;
  std::function<std::string(const Settings&)> show;
};

const std::vector<Setting>& setting_table();

using Environment = std::map<std::string, std::string>;
/// The GPUWIRE_* and UCX_* variables of this process.
Environment process_environment();
/// Throws on a bad value, or on values that contradict each other. An unknown name is ignored.
/// What a site has set for UCX gives the defaults for the network.
Settings parse_settings(const Environment& environment);

}  // namespace gw
