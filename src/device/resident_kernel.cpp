#include "device/resident_kernel.hpp"

#include <cstring>

namespace gw {

bool ResidentKernel::is_running() const {
  return !dismissed_ && std::atomic_ref{parts_.ring->left.value}.load() != launches_;
}

bool ResidentKernel::try_order(kernel::Order order, ResidentUse use) {
  const bool stays = predictor_.on_copy(Clock::now()) || use == ResidentUse::always;
  awake_.store(true, std::memory_order_relaxed);
  const bool full =
      parts_.issued - parts_.flag.load(std::memory_order_acquire) >= kernel::kOrderSlots;
  if (full) on_burst();
  if (full || (!stays && !is_running())) return false;

  order.is_last = !stays;
  // To share an order takes longer than a second tile does.
  order.blocks =
      static_cast<uint8_t>(order.tiles > 2 ? std::min(order.tiles, kernel::kResidentBlocks) : 1);
  const uint32_t number = ++parts_.issued;
  std::array<uint32_t, kernel::kOrderWords> halves{};
  std::memcpy(halves.data(), &order, sizeof order);
  kernel::OrderSlot& slot = parts_.ring->slots[number % kernel::kOrderSlots];
  for (unsigned i = kernel::words_of(order.kind); i-- > 0;) {
    std::atomic_ref{slot.words[i]}.store(
        uint64_t{number} << 32 | halves[i],
        i > 0 ? std::memory_order_release : std::memory_order_seq_cst);
  }
  if (is_running()) {
    ++parts_.counters.resident_orders;
  } else {
    launch(order);
  }
  dismissed_ = order.is_last;
  return true;
}

void ResidentKernel::on_wait(ResidentUse use) {
  const bool pays = predictor_.on_wait(Clock::now()) || use == ResidentUse::always;
  awake_.store(true, std::memory_order_relaxed);
  if (!pays || is_running()) return;
  launch({});  // Earlier launches serve all the orders so far, so it never takes this one.
  dismissed_ = false;
}

void ResidentKernel::launch(const kernel::Order& first) {
  kernel::Resident op{parts_.ring, parts_.state,  reinterpret_cast<uint32_t*>(&parts_.flag),
                      ++launches_, parts_.issued, first};
  void* arguments = &op;
  const ContextScope scope{parts_.life.get()};
  GW_CU(cuLaunchKernel, parts_.function, kernel::kResidentBlocks, 1, 1, kernel::kThreads, 1, 1, 0,
        parts_.stream, &arguments, nullptr);
  ++parts_.counters.kernels;
  on_return();
}

void ResidentKernel::on_poll(Clock::time_point now) {
  constexpr std::chrono::microseconds kHeartbeatPeriod{2};
  predictor_.on_poll(now);
  if (!predictor_.expects_copy(now)) return awake_.store(false, std::memory_order_relaxed);
  if (dismissed_ || now - last_heartbeat_ < kHeartbeatPeriod) return;
  last_heartbeat_ = now;
  std::atomic_ref{parts_.ring->heartbeat.value}.store(now.time_since_epoch().count(),
                                                      std::memory_order_relaxed);
}

}  // namespace gw
