#include "memory/gdrcopy.hpp"

#include <algorithm>
#include <cstring>
#include <random>

#include "base/log.hpp"
#include "base/shared_library.hpp"

namespace gw {
namespace {

constexpr size_t kGpuPage = 64 * KiB;

void check_gdr(int result, const char* call) {
  if (result != 0) throw Error{GPUWIRE_ERR_UNSUPPORTED, call, " failed with code ", result};
}

void warn_unless_done(int result, const char* call) {
  if (result != 0) log(LogLevel::warn, call, " failed with code ", result);
}

}  // namespace

/// gdr_mh_t.
struct Gdrcopy::Pinning {
  unsigned long handle;
};

/// Few systems have gdrcopy's header, so the calls that we use are declared here.
struct Gdrcopy::Library {
  explicit Library(const SharedLibrary& library) {
    library.bind(open, "gdr_open");
    library.bind(close, "gdr_close");
    library.bind(pin, "gdr_pin_buffer");
    library.bind(unpin, "gdr_unpin_buffer");
    library.bind(map, "gdr_map");
    library.bind(unmap, "gdr_unmap");
    library.bind(copy_to, "gdr_copy_to_mapping");
    library.bind(copy_from, "gdr_copy_from_mapping");
    driver = {open(), [this](void* d) { warn_unless_done(close(d), "gdr_close"); }};
    if (!driver) throw Error{GPUWIRE_ERR_UNSUPPORTED, "gdr_open failed. Run 'modprobe gdrdrv'"};
  }

  void* (*open)() = nullptr;
  int (*close)(void*) = nullptr;
  int (*pin)(void*, unsigned long, size_t, uint64_t, uint32_t, Pinning*) = nullptr;
  int (*unpin)(void*, Pinning) = nullptr;
  int (*map)(void*, Pinning, void**, size_t) = nullptr;
  int (*unmap)(void*, Pinning, void*, size_t) = nullptr;
  int (*copy_to)(Pinning, void*, const void*, size_t) = nullptr;
  int (*copy_from)(Pinning, void*, const void*, size_t) = nullptr;
  std::unique_ptr<void, std::function<void(void*)>> driver;
  std::mutex mutex;  ///< gdrcopy keeps a list of its mappings, without a lock.
};

class Gdrcopy::Mapping final : public MemHandle {
 public:
  Mapping(Library& gdr, Range pages) : MemHandle{pages} {
    void* driver = gdr.driver.get();
    check_gdr(locked(gdr, gdr.pin, driver, pages.begin(), pages.size, 0, 0, &pinning),
              "gdr_pin_buffer");
    pinned_ = {pages.data, [&gdr, driver, this](std::byte*) {
                 warn_unless_done(locked(gdr, gdr.unpin, driver, pinning), "gdr_unpin_buffer");
               }};
    void* start = nullptr;
    check_gdr(locked(gdr, gdr.map, driver, pinning, &start, pages.size), "gdr_map");
    mapped_ = {static_cast<std::byte*>(start), [&gdr, driver, this](std::byte* p) {
                 warn_unless_done(locked(gdr, gdr.unmap, driver, pinning, p, range().size),
                                  "gdr_unmap");
               }};
  }

  std::byte* on_cpu(std::byte* on_gpu) const { return mapped_.get() + (on_gpu - range().data); }

  Pinning pinning{};

 private:
  static int locked(Library& gdr, auto call, auto... arguments) {
    const std::lock_guard lock{gdr.mutex};
    return call(arguments...);
  }

  Owned pinned_;
  Owned mapped_;
};

Gdrcopy::Gdrcopy() {
  const auto error = error_of([&] {
    const SharedLibrary library{"libgdrapi.so.2"};
    installed_ = true;
    library_ = std::make_unique<Library>(library);
  });
  if (error) obstacle_ = error->what();
}

Gdrcopy::~Gdrcopy() = default;

std::string Gdrcopy::gpu_obstacle(Gpu* gpu) {
  if (!library_ || gpu == nullptr) return obstacle_;
  const std::lock_guard lock{mutex_};
  if (!tested_.contains(gpu)) {
    const auto error = error_of([&] { test(*gpu); });
    tested_[gpu] = error ? cat("its self-test failed: ", error->what()) : "";
  }
  return tested_[gpu];
}

/// The CPU writes a pattern that CUDA reads back, and then the other way round.
void Gdrcopy::test(Gpu& gpu) {
  constexpr size_t kSize = 4 * KiB;
  ReleaseQueue& releases = gpu.releases();
  const Owned device = releases.deferred(gpu.allocate(2 * kGpuPage), 2 * kGpuPage);
  const Owned host = releases.deferred(map_pages(2 * kSize), 2 * kSize);
  const Owned pinning = releases.deferred(gpu.pin({host.get(), 2 * kSize}), 2 * kSize);
  const std::span pattern{host.get(), kSize};
  std::minstd_rand random{std::random_device{}()};
  const auto draw = [&] { return static_cast<std::byte>(random()); };
  std::ranges::generate(pattern, draw);

  std::byte* target = pointer_to(round_up(address_of(device.get()), kGpuPage) + 3);
  const auto handle = register_range({{target, kSize}, GPUWIRE_MEMORY_DEVICE, &gpu});
  write(*handle, target, pattern);
  await(gpu, gpu.copy({host.get() + kSize, target, kSize, Direction::to_host}));
  if (std::memcmp(host.get(), host.get() + kSize, kSize) != 0)
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "wrong bytes came into GPU memory"};

  std::ranges::generate(pattern, draw);
  await(gpu, gpu.copy({target, host.get(), kSize, Direction::from_host}));
  read(*handle, target, {host.get() + kSize, kSize});
  if (std::memcmp(host.get(), host.get() + kSize, kSize) != 0)
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "wrong bytes came out of GPU memory"};
}

std::unique_ptr<MemHandle> Gdrcopy::register_range(const MemParams& params) {
  std::unique_ptr<MemHandle> mapping;
  params.gpu->in_context(
      [&] { mapping = std::make_unique<Mapping>(*library_, params.range.widened_to(kGpuPage)); });
  return mapping;
}

void Gdrcopy::write(const MemHandle& handle, std::byte* to,
                    std::span<const std::byte> bytes) const {
  const auto& mapping = static_cast<const Mapping&>(handle);
  check_gdr(library_->copy_to(mapping.pinning, mapping.on_cpu(to), bytes.data(), bytes.size()),
            "gdr_copy_to_mapping");
}

void Gdrcopy::read(const MemHandle& handle, std::byte* from, Range into) const {
  const auto& mapping = static_cast<const Mapping&>(handle);
  check_gdr(library_->copy_from(mapping.pinning, into.data, mapping.on_cpu(from), into.size),
            "gdr_copy_from_mapping");
}

}  // namespace gw
