// Registration, and access to registered memory. GPU memory is reached through the CUDA driver,
// real or emulated, on a stream of the HCA's own.
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "doubles/hca/hca.hpp"
#ifdef WITH_CUDA
#include "device/context.hpp"
#endif

namespace soft_hca {
namespace {

constexpr size_t kBarUnit = size_t{64} << 10;
size_t bar1_used = 0;
size_t locked = 0;

/// A region is whole pages, so its ends may lie outside the small allocation that it was made for.
uint64_t middle_of(uint64_t address, size_t size) { return address + size / 2; }

#ifdef WITH_CUDA
struct GpuFacts {
  unsigned type = 0;
  unsigned long long buffer = 0;
  int ordinal = 0;
};

GpuFacts gpu_facts(uint64_t address) {
  GpuFacts facts;
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_BUFFER_ID,
                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 3> values{&facts.type, &facts.buffer, &facts.ordinal};
  const gw::Driver* cuda = gw::find_driver();
  const bool known = cuda != nullptr && cuda->cuPointerGetAttributes(3, names.data(), values.data(),
                                                                     address) == CUDA_SUCCESS;
  return known && facts.type == CU_MEMORYTYPE_DEVICE ? facts : GpuFacts{};
}

unsigned long long gpu_buffer_at(uint64_t address) { return gpu_facts(address).buffer; }

void gpu_copy(const Region& region, uint64_t to, uint64_t from, size_t size) {
  const GpuFacts facts = gpu_facts(middle_of(region.iova, region.length));
  if (facts.buffer != region.gpu_buffer) misuse("DMA through the registration of freed GPU memory");
  static std::map<int, std::pair<CUcontext, CUstream>> lanes;
  auto& [context, stream] = lanes[facts.ordinal];
  if (context == nullptr) GW_CU(cuDevicePrimaryCtxRetain, &context, facts.ordinal);
  const gw::ContextScope scope{context};
  if (stream == nullptr) GW_CU(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, 0);
  GW_CU(cuMemcpyAsync, to, from, size, stream);
  GW_CU(cuStreamSynchronize, stream);
}
#else
unsigned long long gpu_buffer_at(uint64_t) { return 0; }
void gpu_copy(const Region&, uint64_t, uint64_t, size_t) { misuse("there is no GPU"); }
#endif

ibv_mr* refuse(int error) {
  errno = error;
  return nullptr;
}

size_t cost_of(size_t size) { return (size + kBarUnit - 1) / kBarUnit * kBarUnit; }

ibv_mr* add_region(ibv_pd* pd, uint64_t iova, size_t size, unsigned access) {
  const unsigned long long gpu_buffer = gpu_buffer_at(middle_of(iova, size));
  const Lock lock{hca().mutex};
  if (size == 0 ||
      ((access & IBV_ACCESS_REMOTE_WRITE) != 0 && (access & IBV_ACCESS_LOCAL_WRITE) == 0)) {
    return refuse(EINVAL);
  }
  size_t& used = gpu_buffer != 0 ? bar1_used : locked;
  if (used + cost_of(size) >
      (gpu_buffer != 0 ? soft_hca_controls.bar1 : soft_hca_controls.lockable)) {
    return refuse(ENOMEM);
  }
  used += cost_of(size);
  const uint32_t key = hca().last_number += 2;
  ++static_cast<Domain*>(pd)->children;
  return hca().regions[key] =
             new Region{{pd->context, pd, reinterpret_cast<void*>(iova), size, 0, key, key + 1},
                        iova,
                        access,
                        gpu_buffer};
}

}  // namespace

const Region* region_for(uint32_t lkey, const ibv_pd* domain, uint64_t address, size_t size) {
  const auto found = hca().regions.find(lkey);
  if (found == hca().regions.end()) return nullptr;
  const Region& region = *found->second;
  const bool covers = address >= region.iova && address + size <= region.iova + region.length;
  return region.pd == domain && covers ? &region : nullptr;
}

bool read_memory(const Region& region, uint64_t address, void* into, size_t size) {
  if (region.gpu_buffer == 0) {
    std::memcpy(into, reinterpret_cast<const void*>(address), size);
    return true;
  }
  if (soft_hca_controls.refuse_gpu_access) return false;
  gpu_copy(region, reinterpret_cast<uint64_t>(into), address, size);
  return true;
}

bool write_memory(const Region& region, uint64_t address, const void* from, size_t size) {
  if (region.gpu_buffer == 0) {
    std::memcpy(reinterpret_cast<void*>(address), from, size);
    soft_hca_controls.bytes_into_host += size;
    return true;
  }
  if (soft_hca_controls.refuse_gpu_access) return false;
  if (!soft_hca_controls.lose_gpu_writes)
    gpu_copy(region, address, reinterpret_cast<uint64_t>(from), size);
  soft_hca_controls.bytes_into_gpu += size;
  return true;
}

}  // namespace soft_hca

using namespace soft_hca;

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* data, size_t size, uint64_t iova, unsigned access) {
  if (reinterpret_cast<uint64_t>(data) != iova)
    misuse("only a region's own address is offered as its iova");
  if (gpu_buffer_at(middle_of(iova, size)) != 0 &&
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
      gpu_buffer_at(middle_of(iova, size)) == 0) {
    return refuse(EINVAL);
  }
  return add_region(pd, iova, size, access);
}

int ibv_dereg_mr(ibv_mr* mr) {
  const Lock lock{hca().mutex};
  auto* region = static_cast<Region*>(mr);
  if (hca().regions.erase(mr->lkey) == 0) misuse("deregistering twice");
  (region->gpu_buffer != 0 ? bar1_used : locked) -= cost_of(mr->length);
  --static_cast<Domain*>(mr->pd)->children;
  delete region;
  return 0;
}
