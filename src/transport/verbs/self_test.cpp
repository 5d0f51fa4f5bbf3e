#include "transport/verbs/self_test.hpp"

#include <random>
#include <thread>

namespace gw {
namespace {

constexpr size_t kSize = 64 * KiB;
constexpr size_t kTimeoutSeconds = 4;

class SelfTest {
 public:
  SelfTest(const Rail& rail, Gpu& gpu) : rail_{rail}, gpu_{gpu} {
    loop_.connect(loop_.address(), kTimeoutSeconds);
  }

  /// In each direction CUDA makes the other half of the round trip. Otherwise a write that went
  /// astray, and was read back from the same wrong place, would pass.
  void run() {
    draw_pattern();
    write(*gpu_region_, device_.get(), *host_region_, pattern());
    gpu_.flush_remote_writes();
    copy({echo(), device_.get(), kSize, Direction::to_host});
    compare("into");

    draw_pattern();
    copy({device_.get(), pattern(), kSize, Direction::from_host});
    write(*host_region_, echo(), *gpu_region_, device_.get());
    compare("out of");
  }

 private:
  std::byte* pattern() const { return host_.get(); }
  std::byte* echo() const { return host_.get() + kSize; }

  void draw_pattern() {
    for (std::byte& byte : std::span{pattern(), kSize}) byte = static_cast<std::byte>(random_());
  }

  void compare(const char* direction) const {
    if (std::memcmp(pattern(), echo(), kSize) == 0) return;
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "wrong bytes came ", direction,
                " GPU memory. Turn PCIe ACS off ('lspci -vvv' shows SrcValid+) and put the IOMMU "
                "in passthrough mode; a virtual machine needs ATS."};
  }

  void copy(const Copy& copy) { await(gpu_, gpu_.copy(copy)); }

  void write(const ibv_mr& to_region, std::byte* to, const ibv_mr& from_region, std::byte* from) {
    ibv_sge source{address_of(from), kSize, from_region.lkey};
    ibv_send_wr request{};
    request.sg_list = &source;
    request.num_sge = 1;
    request.send_flags = IBV_SEND_SIGNALED;
    request.wr.rdma = {address_of(to), to_region.rkey};
    // A write's own completion does not prove that the bytes are in place; the receiver's does.
    request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    ibv_send_wr* bad = nullptr;
    check_verbs(ibv_post_send(loop_.get(), &request, &bad), "ibv_post_send");

    const Clock::time_point deadline = Clock::now() + 2 * std::chrono::seconds{kTimeoutSeconds};
    for (int missing = 2; missing > 0; std::this_thread::yield()) {
      ibv_wc completion{};
      const int count = ibv_poll_cq(rail_.completions(), 1, &completion);
      if (count < 0 || Clock::now() > deadline) {
        throw Error{GPUWIRE_ERR_UNSUPPORTED,
                    "a write never completed. Check PCIe ACS and the IOMMU."};
      }
      if (count == 1 && completion.status != IBV_WC_SUCCESS) {
        throw Error{GPUWIRE_ERR_UNSUPPORTED, explain(completion.status, rail_.port())};
      }
      missing -= count;
    }
  }

  const Rail& rail_;
  Gpu& gpu_;
  std::minstd_rand random_{std::random_device{}()};
  Owned host_ = map_pages(2 * kSize);
  Owned pinning_ = gpu_.pin({host_.get(), 2 * kSize});
  Owned device_ = gpu_.allocate(kSize);
  VerbsOwner<ibv_mr> host_region_ =
      rail_.register_range({{host_.get(), 2 * kSize}, GPUWIRE_MEMORY_PINNED});
  VerbsOwner<ibv_mr> gpu_region_ =
      rail_.register_range({{device_.get(), kSize}, GPUWIRE_MEMORY_DEVICE, &gpu_});
  QueuePair loop_{rail_};
};

}  // namespace

void prove_gpudirect(const Port& port, Gpu& gpu) {
  const Rail rail{port};  // Its own, so that a failure here harms no connection.
  SelfTest{rail, gpu}.run();
}

}  // namespace gw
