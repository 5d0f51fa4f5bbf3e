// GPU memory for the tests in Fortran.
#include <list>
#include <vector>

#include "device/runtime.hpp"

extern "C" void* gpu_integers(int count, int value) {
  static auto& kept = *new std::list<gw::Owned>;
  const std::vector<int> values(count, value);
  void* data =
      kept.emplace_back(gw::runtime::allocate(GPUWIRE_MEMORY_DEVICE, count * sizeof(int))).get();
  gw::runtime::copy(data, values.data(), count * sizeof(int));
  return data;
}

extern "C" int all_equal(const void* data, int count, int value) {
  std::vector<int> values(count);
  gw::runtime::copy(values.data(), data, count * sizeof(int));
  return values == std::vector<int>(count, value) ? 1 : 0;
}
