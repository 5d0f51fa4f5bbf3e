#include "base/counters.hpp"

#include "base/error.hpp"
#include "base/parse.hpp"

namespace gw {

std::vector<std::pair<std::string, uint64_t>> Counters::named() const {
  uint64_t staged = 0;
  for (const auto& [name, calls] : staged_calls) staged += calls.messages;
  std::vector<std::pair<std::string, uint64_t>> all{{"staged_bytes", staged_bytes},
                                                    {"staged_calls", staged},
                                                    {"gpu_collectives", gpu_collectives.messages},
                                                    {"kernels", process.kernels},
                                                    {"resident_orders", process.resident_orders},
                                                    {"registrations", process.registrations},
                                                    {"allocations", process.allocations},
                                                    {"pinned_memory", process.pinned_memory},
                                                    {"gpu_memory", process.gpu_memory},
                                                    {"cached_ranges", process.cached_ranges},
                                                    {"peer_mappings", process.peer_mappings},
                                                    {"queue_pairs", queue_pairs},
                                                    {"stream_calls", streams.calls},
                                                    {"stream_bytes", streams.sent_bytes},
                                                    {"proxy_puts", streams.proxy_puts}};
  for (size_t path = 0; path < kPathNames.size(); ++path) {
    const std::string name{kPathNames[path]};
    all.emplace_back(name + ".sent_messages", sent[path].messages);
    all.emplace_back(name + ".sent_bytes", sent[path].bytes);
    all.emplace_back(name + ".received_messages", received[path].messages);
    all.emplace_back(name + ".received_bytes", received[path].bytes);
  }
  for (size_t transport = 0; transport < kTransportNames.size(); ++transport) {
    all.emplace_back(cat(kTransportNames[transport], ".wire_bytes"), wire_bytes[transport]);
  }
  return all;
}

std::vector<std::string> Counters::report() const {
  std::vector<std::string> lines;
  for (size_t path = 0; path < kPathNames.size(); ++path) {
    if (sent[path].messages + received[path].messages == 0) continue;
    lines.push_back(cat("path ", kPathNames[path], ": sent ", sent[path].messages, " messages, ",
                        sent[path].bytes, " bytes; received ", received[path].messages,
                        " messages, ", received[path].bytes, " bytes"));
  }
  for (size_t transport = 0; transport < kTransportNames.size(); ++transport) {
    if (wire_bytes[transport] == 0) continue;
    lines.push_back(
        cat("transport ", kTransportNames[transport], ": sent ", wire_bytes[transport], " bytes"));
  }
  if (gpu_collectives.messages > 0) {
    lines.push_back(cat("collectives on the GPU: ", gpu_collectives.messages, " calls, ",
                        gpu_collectives.bytes, " bytes"));
  }
  if (streams.calls + streams.proxy_puts > 0) {
    lines.push_back(cat("on streams: ", streams.calls.load(), " calls sent ",
                        streams.sent_bytes.load(), " bytes; the proxy thread made ",
                        streams.proxy_puts.load(), " puts"));
  }
  for (const auto& [name, calls] : staged_calls) {
    lines.push_back(cat("staged through the host: ", calls.messages, " calls, ", calls.bytes,
                        " bytes, in ", name));
  }
  if (lines.empty()) lines.emplace_back("no messages");
  return lines;
}

uint64_t Counters::get(std::string_view name) const {
  const auto all = named();
  std::vector<std::string_view> names;
  names.reserve(all.size());
  for (const auto& counter : all) names.emplace_back(counter.first);
  if (const auto index = parse_word(name, names)) return all[*index].second;
  throw Error{GPUWIRE_ERR_ARGUMENT, "there is no counter '", name, "'. There are: ", join(names)};
}

}  // namespace gw
