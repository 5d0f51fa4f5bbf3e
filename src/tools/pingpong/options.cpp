#include "tools/pingpong/options.hpp"

#include <algorithm>

namespace gw::tools {
namespace {

std::vector<std::string> items_of(std::string_view flag, const std::string& text) {
  std::vector<std::string> items = split(text, ',');
  if (items.empty()) throw Error{GPUWIRE_ERR_ARGUMENT, flag, " needs a value. See --help."};
  return items;
}

std::vector<size_t> parse_sizes(const std::string& text) {
  std::vector<size_t> sizes;
  for (const std::string& item : items_of("--sizes", text)) {
    const size_t colon = item.find(':');
    const auto first = parse_size(item.substr(0, colon));
    const auto last = colon == std::string::npos ? first : parse_size(item.substr(colon + 1));
    if (!first || !last || *first > *last) {
      throw Error{GPUWIRE_ERR_ARGUMENT, "--sizes: '", item,
                  "' is neither a size nor a rising range. Examples: 4K, 8:64M."};
    }
    for (size_t size = *first; size <= *last; size = std::max<size_t>(1, 2 * size)) {
      sizes.push_back(size);
    }
  }
  return sizes;
}

template <class Enum>
std::vector<Enum> parse_words(std::string_view flag, const std::string& text,
                              std::span<const std::string_view> names) {
  std::vector<Enum> values;
  for (const std::string& item : items_of(flag, text)) {
    const auto index = parse_word(item, names);
    if (!index)
      throw Error{GPUWIRE_ERR_ARGUMENT, flag, ": '", item, "' is none of ", join(names), "."};
    values.push_back(static_cast<Enum>(*index));
  }
  return values;
}

size_t parse_positive(std::string_view flag, const std::string& text, size_t most) {
  const auto count = parse_count(text);
  if (!count || *count == 0 || *count > most) {
    throw Error{GPUWIRE_ERR_ARGUMENT, flag, ": '", text, "' is not a number from 1 to ", most, "."};
  }
  return *count;
}

}  // namespace

Options::Options() : sizes{parse_sizes("8:64M")} {}

bool Options::times(Timed method) const {
  return std::find(methods.begin(), methods.end(), method) != methods.end();
}

std::vector<Flag> flags_for(Options& o) {
  return {
      {"--sizes", "LIST", "sizes and doubling ranges, such as 4K,1M:64M (default 8:64M)",
       [&](const std::string& v) { o.sizes = parse_sizes(v); }},
      {"--tests", "LIST", "any of " + join(kTestNames) + " (default all)",
       [&](const std::string& v) { o.tests = parse_words<Test>("--tests", v, kTestNames); }},
      {"--memory", "KIND[,KIND]", "for both ranks, or for each: " + join(kMemoryNames),
       [&](const std::string& v) {
         const auto kinds = parse_words<gpuwire_memory>("--memory", v, kMemoryNames);
         if (kinds.size() > 2)
           throw Error{GPUWIRE_ERR_ARGUMENT, "--memory takes one or two kinds."};
         o.memory = {kinds.front(), kinds.back()};
       }},
      {"--window", "N", "messages in flight in the bandwidth tests (default 52, within 256 MiB)",
       [&](const std::string& v) { o.window = parse_positive("--window", v, 100'000); }},
      {"--iterations", "N", "rounds per figure (default: what fits in 0.1 s)",
       [&](const std::string& v) {
         o.iterations = parse_positive("--iterations", v, 100'000'000);
       }},
      {"--register", "", "register the buffers first",
       [&](const std::string&) { o.registered = true; }},
      {"--compare", "", "also time staging by hand, the MPI's own support and a bare transfer",
       [&](const std::string&) {
         o.methods = {Timed::gpuwire, Timed::by_hand, Timed::mpi, Timed::limit};
       }},
      {"--methods", "LIST", "time only these: any of " + join(kTimedNames),
       [&](const std::string& v) { o.methods = parse_words<Timed>("--methods", v, kTimedNames); }},
      {"--csv", "", "print CSV", [&](const std::string&) { o.format = Format::csv; }},
      {"--json", "", "print JSON", [&](const std::string&) { o.format = Format::json; }},
  };
}

}  // namespace gw::tools
