// Registration, and access to registered memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "doubles/hca/hca.hpp"

namespace soft_hca {
namespace {

constexpr size_t kBarUnit = size_t{64} << 10;
size_t bar1_used = 0;
size_t locked = 0;

ibv_mr* refuse(int error) {
  errno = error;
  return nullptr;
}

bool is_reachable(const Region& region) {
  return !region.on_gpu() || !soft_hca_controls.refuse_gpu_access;
}

template <class Word>
void store_word(uint64_t address, const void* from) {
  Word word = 0;
  std::memcpy(&word, from, sizeof word);
  std::atomic_ref{*reinterpret_cast<Word*>(address)} = word;
}

size_t cost_of(size_t size) { return (size + kBarUnit - 1) / kBarUnit * kBarUnit; }

ibv_mr* add_region(ibv_pd* pd, uint64_t iova, size_t size, unsigned access) {
  const GpuBuffer gpu = gpu_buffer_in(iova, size);
  const Lock lock{hca().mutex};
  if (size == 0 || ((access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0 &&
                    (access & IBV_ACCESS_LOCAL_WRITE) == 0)) {
    return refuse(EINVAL);
  }
  size_t& used = gpu.id != 0 ? bar1_used : locked;
  if (used + cost_of(size) > (gpu.id != 0 ? soft_hca_controls.bar1 : soft_hca_controls.lockable)) {
    return refuse(ENOMEM);
  }
  used += cost_of(size);
  if (gpu.id != 0) ++soft_hca_controls.gpu_registrations;
  const uint32_t key = hca().last_number += 2;
  ++static_cast<Domain*>(pd)->children;
  return hca().regions[key] =
             new Region{{pd->context, pd, reinterpret_cast<void*>(iova), size, 0, key, key + 1},
                        iova,
                        access,
                        gpu};
}

}  // namespace

const Region* region_for(uint32_t lkey, const ibv_pd* domain, uint64_t address, size_t size,
                         unsigned access) {
  const auto found = hca().regions.find(lkey);
  if (found == hca().regions.end()) return nullptr;
  const Region& region = *found->second;
  const bool covers = address >= region.iova && size <= region.length &&
                      address - region.iova <= region.length - size;
  const bool allows = (region.access & access) == access && is_reachable(region);
  return region.pd == domain && covers && allows ? &region : nullptr;
}

void read_memory(const Region& region, uint64_t address, void* into, size_t size) {
  if (!region.on_gpu()) {
    std::memcpy(into, reinterpret_cast<const void*>(address), size);
  } else if (!is_paced()) {
    read_gpu(region.gpu, address, into, size);
    soft_hca_controls.bytes_out_of_gpu += size;
  }
}

void write_memory(const Region& region, uint64_t address, const void* from, size_t size) {
  if (!region.on_gpu()) {
    // PCIe does not tear an aligned word, so a CPU or a GPU may poll it.
    if (size == sizeof(uint32_t) && address % size == 0) {
      store_word<uint32_t>(address, from);
    } else if (size == sizeof(uint64_t) && address % size == 0) {
      store_word<uint64_t>(address, from);
    } else {
      std::memcpy(reinterpret_cast<void*>(address), from, size);
    }
    soft_hca_controls.bytes_into_host += size;
  } else if (!is_paced()) {
    if (!soft_hca_controls.lose_gpu_writes) write_gpu(region.gpu, address, from, size);
    soft_hca_controls.bytes_into_gpu += size;
  }
}

}  // namespace soft_hca

using namespace soft_hca;

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* data, size_t size, uint64_t iova, unsigned access) {
  if (reinterpret_cast<uint64_t>(data) != iova)
    misuse("only a region's own address is offered as its iova");
  if (gpu_buffer_in(iova, size).id != 0 &&
      !std::filesystem::exists(soft_hca_controls.sysfs + "/module/nvidia_peermem")) {
    return refuse(EFAULT);
  }
  return add_region(pd, iova, size, access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t size, uint64_t iova, int fd,
                          int access) {
  if (!soft_hca_controls.dmabuf) return refuse(EOPNOTSUPP);
  const off_t length = lseek(fd, 0, SEEK_END);
  if (length < 0) return refuse(EBADF);
  const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  if (offset + size > static_cast<size_t>(length) || offset % page != iova % page ||
      gpu_buffer_in(iova, size).id == 0) {
    return refuse(EINVAL);
  }
  return add_region(pd, iova, size, access);
}

int ibv_dereg_mr(ibv_mr* mr) {
  const Lock lock{hca().mutex};
  auto* region = static_cast<Region*>(mr);
  if (hca().regions.erase(mr->lkey) == 0) misuse("deregistering twice");
  for (const auto& [number, queue] : hca().queues) {
    const auto& held = queue->responder.held;
    if (std::any_of(held.begin(), held.end(), [&](const HeldWrite& w) { return w.region == mr; }))
      place_held_writes(*queue);
  }
  (region->on_gpu() ? bar1_used : locked) -= cost_of(mr->length);
  --static_cast<Domain*>(mr->pd)->children;
  delete region;
  return 0;
}
