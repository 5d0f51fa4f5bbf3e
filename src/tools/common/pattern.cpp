#include "tools/common/pattern.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "device/runtime.hpp"

namespace gw::tools {
namespace {

constexpr size_t kStep = 4 * MiB;

void generate(std::vector<uint64_t>& words, size_t offset, size_t size, uint64_t seed) {
  words.resize((size + 7) / 8);
  for (size_t i = 0; i < words.size(); ++i) {
    const uint64_t mixed = (offset / 8 + i + (seed + 1) * 0xd1342543de82ef95) * 0x9e3779b97f4a7c15;
    words[i] = mixed ^ (mixed >> 29);
  }
}

}  // namespace

void fill_pattern(Range range, uint64_t seed) {
  std::vector<uint64_t> words;
  for (size_t offset = 0; offset < range.size; offset += kStep) {
    const size_t size = std::min(kStep, range.size - offset);
    generate(words, offset, size, seed);
    runtime::copy(range.data + offset, words.data(), size);
  }
}

std::optional<size_t> first_mismatch(Range range, uint64_t seed) {
  std::vector<uint64_t> words;
  std::vector<unsigned char> actual(std::min(kStep, range.size));
  for (size_t offset = 0; offset < range.size; offset += kStep) {
    const size_t size = std::min(kStep, range.size - offset);
    generate(words, offset, size, seed);
    runtime::copy(actual.data(), range.data + offset, size);
    if (std::memcmp(actual.data(), words.data(), size) == 0) continue;
    const auto* expected = reinterpret_cast<const unsigned char*>(words.data());
    return offset + (std::mismatch(expected, expected + size, actual.data()).first - expected);
  }
  return std::nullopt;
}

}  // namespace gw::tools
