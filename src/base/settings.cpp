#include "base/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.hpp"

namespace gw {
namespace {

constexpr std::string_view kPrefix = "GPUWIRE_";
constexpr bool kAllRanks = true;
constexpr bool kPerRank = false;
constexpr size_t kUnbounded = size_t{1} << 53;

template <class T>
Setting choice(std::string_view name, bool must_agree, T Settings::*field,
               const std::vector<std::pair<std::string_view, T>>& options) {
  std::vector<std::string_view> words(options.size());
  std::transform(options.begin(), options.end(), words.begin(), [](auto& o) { return o.first; });
  return {name, must_agree, "one of " + join(words),
          [=](Settings& settings, std::string_view text) {
            const auto index = parse_word(text, words);
            if (index) settings.*field = options[*index].second;
            return index.has_value();
          },
          [=](const Settings& settings) {
            const auto chosen = [&](auto& option) { return option.second == settings.*field; };
            return std::string{std::find_if(options.begin(), options.end(), chosen)->first};
          }};
}

Setting on_off(std::string_view name, bool must_agree, bool Settings::*field) {
  return {name, must_agree, "on or off (1 or 0, yes or no, true or false)",
          [=](Settings& settings, std::string_view text) {
            const auto value = parse_switch(text);
            if (value) settings.*field = *value;
            return value.has_value();
          },
          [=](const Settings& settings) { return settings.*field ? "on" : "off"; }};
}

Setting resident_kernel() {
  return {
      "GPUWIRE_RESIDENT_KERNEL", false, "auto, on or off (1 or 0, yes or no, true or false)",
      [](Settings& settings, std::string_view text) {
        const auto value = parse_switch(text);
        settings.resident_kernel = !value   ? ResidentUse::predicted
                                   : *value ? ResidentUse::always
                                            : ResidentUse::never;
        return value || normalized(text) == "auto";
      },
      [](const Settings& settings) {
        return std::array{"off", "auto", "on"}.at(static_cast<size_t>(settings.resident_kernel));
      }};
}

Setting number(std::string_view name, bool must_agree, size_t Settings::*field, size_t least,
               size_t most, std::string accepted,
               std::optional<size_t> (*parse)(std::string_view)) {
  return {name, must_agree, std::move(accepted),
          [=](Settings& settings, std::string_view text) {
            const auto value = parse(text);
            if (!value || *value < least || *value > most) return false;
            settings.*field = *value;
            return true;
          },
          [=](const Settings& settings) { return cat(settings.*field); }};
}

Setting size(std::string_view name, bool must_agree, size_t Settings::*field, size_t least,
             size_t most) {
  const std::string bound = most == kUnbounded ? " up" : " to " + size_text(most);
  return number(name, must_agree, field, least, most,
                cat("a size from ", size_text(least), bound, " (units: K, M, G)"), parse_size);
}

Setting count(std::string_view name, size_t Settings::*field, size_t least, size_t most) {
  return number(name, kPerRank, field, least, most,
                cat("a whole number from ", least, " to ", most), parse_count);
}

const Setting* setting_named(std::string_view name) {
  const std::vector<Setting>& table = setting_table();
  const auto row =
      std::find_if(table.begin(), table.end(), [&](const Setting& s) { return s.name == name; });
  return row != table.end() ? &*row : nullptr;
}

Setting hca_list() {
  return {"GPUWIRE_HCA", kPerRank,
          "auto, or HCAs with optional ports, such as mlx5_0,mlx5_1:1, or ^ and those to avoid",
          [](Settings& settings, std::string_view text) {
            settings.site_devices.clear();
            if (normalized(text) == "auto") return true;
            for (const std::string& name : split(text, ','))
              settings.hcas.push_back(normalized(name));
            return std::count(settings.hcas.begin(), settings.hcas.end(), "") == 0;
          },
          [](const Settings& settings) {
            const std::vector<std::string_view> names{settings.hcas.begin(), settings.hcas.end()};
            return names.empty() ? "auto" : join(names, ",");
          }};
}

Setting proxy_cpus() {
  return {"GPUWIRE_PROXY_CPUS", kPerRank, "auto, or a list of CPUs, such as 7 or 6-7,14-15",
          [](Settings& settings, std::string_view text) {
            settings.proxy_cpus = parse_cpu_list(text);
            return settings.proxy_cpus || normalized(text) == "auto";
          },
          [](const Settings& settings) {
            return settings.proxy_cpus ? cpu_list_text(*settings.proxy_cpus) : "auto";
          }};
}

/// As UCX does, it reads a partition key as hexadecimal even without "0x".
Setting optional_number(std::string_view name, std::optional<size_t> Settings::*field, size_t most,
                        int base = 10) {
  const auto show = [=](size_t value) {
    return base == 16 ? cat("0x", std::hex, value) : cat(value);
  };
  return {name, kPerRank, cat("auto, or a whole number from 0 to ", show(most)),
          [=](Settings& settings, std::string_view text) {
            const auto value = parse_count(text, base);
            if (value ? *value > most : normalized(text) != "auto") return false;
            settings.*field = value;
            return true;
          },
          [=](const Settings& settings) {
            return settings.*field ? show(*(settings.*field)) : "auto";
          }};
}

/// UCX's later names are for one transport, and override the earlier ones.
void take_site_defaults(Settings& settings, const Environment& environment) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kSameMeaning{
      {{"GPUWIRE_GID_INDEX", "GID_INDEX"},
       {"GPUWIRE_TRAFFIC_CLASS", "TRAFFIC_CLASS"},
       {"GPUWIRE_SERVICE_LEVEL", "SL"},
       {"GPUWIRE_PKEY", "PKEY"}}};
  for (const auto& [ours, theirs] : kSameMeaning) {
    for (const char* prefix : {"UCX_IB_", "UCX_RC_", "UCX_RC_MLX5_"}) {
      const auto found = environment.find(cat(prefix, theirs));
      if (found == environment.end() || normalized(found->second).empty()) continue;
      const Setting& row = *setting_named(ours);
      if (!row.parse(settings, found->second)) {
        warn_once(found->first,
                  cat(found->first, "='", found->second, "' is not taken as the default of ", ours,
                      ", which is ", row.accepted, "."));
      }
    }
  }
  if (const auto found = environment.find("UCX_NET_DEVICES"); found != environment.end()) {
    for (const std::string& name : split(found->second, ','))
      settings.site_devices.push_back(normalized(name));
  }
}

/// Module files define names such as GPUWIRE_ROOT in every job, so those pass without a word. One
/// of them, GPUWIRE_LIB, is near GPUWIRE_LOG.
void warn_of_unknown(const std::string& name) {
  constexpr std::array<std::string_view, 14> kOfModules{
      "root",  "home", "dir",    "prefix", "base", "version", "lib",
      "lib64", "libs", "libdir", "bin",    "inc",  "include", "incdir"};
  if (parse_word(name.substr(name.rfind('_') + 1), kOfModules)) return;
  std::vector<std::string_view> names;
  for (const Setting& setting : setting_table()) names.push_back(setting.name);
  const auto meant = likely_meant(name, names);
  warn_once(name,
            cat(name, " is not a setting and is ignored. ",
                meant ? cat("Did you mean ", *meant, "?") : "The settings are " + join(names)));
}

void reject_contradictions(const Settings& s) {
  const bool in_node_transport = s.transport == TransportId::shm;
  if (s.all_remote && (s.path == GPUWIRE_PATH_IPC || in_node_transport)) {
    throw Error{GPUWIRE_ERR_SETTING,
                in_node_transport ? "GPUWIRE_TRANSPORT=shm" : "GPUWIRE_PATH=ipc",
                " works only within a node, which GPUWIRE_ALL_REMOTE rules out. Unset one."};
  }
  if (s.path == GPUWIRE_PATH_RDMA && (in_node_transport || s.transport == TransportId::mpi)) {
    throw Error{GPUWIRE_ERR_SETTING,
                "GPUWIRE_PATH=rdma cannot run over GPUWIRE_TRANSPORT=", name_of(*s.transport),
                ". Unset one."};
  }
  if (s.network && s.transport && !in_node_transport && s.network != s.transport) {
    throw Error{GPUWIRE_ERR_SETTING,   "GPUWIRE_NETWORK=",
                name_of(*s.network),   " contradicts GPUWIRE_TRANSPORT=",
                name_of(*s.transport), ". Unset one."};
  }
  if (s.path == GPUWIRE_PATH_RDMA &&
      (s.network == TransportId::mpi || s.gpudirect_distance == Distance::none)) {
    throw Error{
        GPUWIRE_ERR_SETTING, "GPUWIRE_PATH=rdma cannot run with ",
        s.network == TransportId::mpi ? "GPUWIRE_NETWORK=mpi" : "GPUWIRE_GPUDIRECT_DISTANCE=off",
        ". Unset one."};
  }
  if (s.pinned_limit < 2 * s.chunk_size) {
    throw Error{GPUWIRE_ERR_SETTING,
                "GPUWIRE_PINNED_LIMIT (",
                size_text(s.pinned_limit),
                ") must hold one GPUWIRE_CHUNK_SIZE (",
                size_text(s.chunk_size),
                ") for each direction. Raise the limit or lower the chunk size."};
  }
}

}  // namespace

const std::vector<Setting>& setting_table() {
  static const std::vector<Setting> table{
      choice("GPUWIRE_PATH", kAllRanks, &Settings::path,
             {{"auto", std::nullopt},
              {"ipc", GPUWIRE_PATH_IPC},
              {"rdma", GPUWIRE_PATH_RDMA},
              {"pinned", GPUWIRE_PATH_PINNED}}),
      choice("GPUWIRE_TRANSPORT", kAllRanks, &Settings::transport,
             {{"auto", std::nullopt},
              {"shm", TransportId::shm},
              {"ucx", TransportId::ucx},
              {"verbs", TransportId::verbs},
              {"mpi", TransportId::mpi}}),
      choice("GPUWIRE_NETWORK", kAllRanks, &Settings::network,
             {{"auto", std::nullopt},
              {"verbs", TransportId::verbs},
              {"ucx", TransportId::ucx},
              {"mpi", TransportId::mpi}}),
      on_off("GPUWIRE_ALL_REMOTE", kAllRanks, &Settings::all_remote),
      on_off("GPUWIRE_STRICT", kAllRanks, &Settings::strict),
      on_off("GPUWIRE_GPU_COLLECTIVES", kAllRanks, &Settings::gpu_collectives),
      choice("GPUWIRE_MANAGED", kPerRank, &Settings::managed_is_host,
             {{"gpu", false}, {"host", true}}),
      resident_kernel(),
      choice("GPUWIRE_LOG", kPerRank, &Settings::log,
             {{"off", LogLevel::off},
              {"warn", LogLevel::warn},
              {"info", LogLevel::info},
              {"debug", LogLevel::debug},
              {"0", LogLevel::off},
              {"1", LogLevel::info}}),
      on_off("GPUWIRE_REPORT", kPerRank, &Settings::report),
      number("GPUWIRE_STALL_REPORT", kPerRank, &Settings::stall_report, 0, 86400,
             "off, or seconds up to 86400", parse_seconds),
      size("GPUWIRE_EAGER_LIMIT", kAllRanks, &Settings::eager_limit, 0, kMaxEagerLimit),
      size("GPUWIRE_CHUNK_SIZE", kAllRanks, &Settings::chunk_size, kMaxEagerLimit, 64 * MiB),
      size("GPUWIRE_PINNED_LIMIT", kPerRank, &Settings::pinned_limit, 128 * KiB, kUnbounded),
      size("GPUWIRE_GPU_LIMIT", kPerRank, &Settings::gpu_limit, 4 * MiB, kUnbounded),
      size("GPUWIRE_CACHE_SIZE", kPerRank, &Settings::cache_size, 0, kUnbounded),
      count("GPUWIRE_CACHE_ENTRIES", &Settings::cache_entries, 0, 65536),
      hca_list(),
      optional_number("GPUWIRE_GID_INDEX", &Settings::gid_index, 255),
      optional_number("GPUWIRE_TRAFFIC_CLASS", &Settings::traffic_class, 255),
      optional_number("GPUWIRE_SERVICE_LEVEL", &Settings::service_level, 15),
      optional_number("GPUWIRE_PKEY", &Settings::pkey, 0xffff, 16),
      choice("GPUWIRE_GPUDIRECT_DISTANCE", kPerRank, &Settings::gpudirect_distance,
             {{"auto", std::nullopt},
              {"off", Distance::none},
              {"loc", Distance::none},
              {"pix", Distance::one_switch},
              {"pxb", Distance::several_switches},
              {"phb", Distance::host_bridge},
              {"node", Distance::numa_node},
              {"socket", Distance::socket},
              {"sys", Distance::sockets}}),
      number("GPUWIRE_LINK_TIMEOUT", kPerRank, &Settings::link_timeout, 1, 3600,
             "a whole number of seconds from 1 to 3600", parse_seconds),
      proxy_cpus(),
  };
  return table;
}

Environment process_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text{*entry};
    const size_t equals = text.find('=');
    if ((text.starts_with(kPrefix) || text.starts_with("UCX_")) &&
        equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

Settings parse_settings(const Environment& environment) {
  Settings settings;
  take_site_defaults(settings, environment);
  for (const auto& variable : environment) {
    if (!variable.first.starts_with(kPrefix)) continue;
    const Setting* row = setting_named(variable.first);
    if (row == nullptr) {
      warn_of_unknown(variable.first);
    } else if (!normalized(variable.second).empty() && !row->parse(settings, variable.second)) {
      throw Error{GPUWIRE_ERR_SETTING,     row->name,     "='", variable.second,
                  "' is not valid. Give ", row->accepted, "."};
    }
  }
  settings.sets_address =
      environment.contains("GPUWIRE_PKEY") || environment.contains("GPUWIRE_GID_INDEX");
  reject_contradictions(settings);
  return settings;
}

}  // namespace gw
