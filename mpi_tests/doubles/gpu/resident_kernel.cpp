// The resident kernel. The emulated GPU is slow, so it stays many times as long as the real one.
#include <cstring>

#include "device/kernels/resident.hpp"
#include "doubles/gpu/kernels.hpp"

namespace emulated {
namespace {

using namespace gw::kernel;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::nanoseconds kIdle{40 * kIdleNanoseconds};
constexpr std::chrono::nanoseconds kLife{10 * kLifeNanoseconds};

class RunningResident {
 public:
  explicit RunningResident(const Resident& op) : op_{op} {}

  bool operator()(CUcontext context) {
    ResidentState* state = op_.state;
    translate(state, sizeof *state, context);
    translate(op_.ring, sizeof *op_.ring, context);
    const Clock::time_point now = Clock::now();
    if (!end_) std::tie(end_, deadline_) = std::pair{now + kLife, now + kIdle};
    // It says that it leaves at one try and looks again at the next, so orders come in between.
    for (unsigned looks = 0; looks < kOrderSlots; ++looks) {
      const uint32_t number = state->served + 1;
      std::optional<Order> order = number == op_.first_number ? op_.first : read(number);
      if (!order) break;
      if (emulated_gpu_controls.fault_next_kernel.exchange(false)) {
        context->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
        return true;
      }
      serve(*order, context);
      word_at(reinterpret_cast<CUdeviceptr>(op_.flag), context) = state->served = number;
      if (order->is_last) return true;
      deadline_ = now + kIdle;
    }
    if (leaving_) return true;
    const uint64_t heartbeat = std::atomic_ref{op_.ring->heartbeat.value};
    if (std::exchange(heartbeat_, heartbeat) != heartbeat) deadline_ = now + kIdle;
    leaving_ = now > std::min(deadline_, *end_);
    if (leaving_) std::atomic_ref{op_.ring->left.value} = op_.launch;
    return false;
  }

 private:
  std::optional<Order> read(uint32_t number) const {
    OrderSlot& slot = op_.ring->slots[number % kOrderSlots];
    std::array<uint32_t, kOrderWords> halves{};
    for (unsigned i = 0; i < words_of(static_cast<Order::Kind>(halves[0] & 0xff)); ++i) {
      const uint64_t word = std::atomic_ref{slot.words[i]};
      if (word >> 32 != number) return std::nullopt;
      halves.at(i) = static_cast<uint32_t>(word);
    }
    Order order{};
    std::memcpy(&order, halves.data(), sizeof order);
    return order;
  }

  static void serve(Order& order, CUcontext context) {
    if (order.kind == Order::copy) translate(order.segment, context);
    if (order.kind == Order::strided) translate(order.strided_segment, context);
    if (order.kind == Order::reduction) translate(order.reduce, context);
    if (order.kind == Order::inline_copy) translate(order.inlined.to, order.inlined.size, context);
    for (unsigned block = order.blocks; block-- > 0;) work(order, {block, 0, 1});
  }

  Resident op_;
  std::optional<Clock::time_point> end_;
  Clock::time_point deadline_;
  uint64_t heartbeat_ = 0;
  bool leaving_ = false;
};

}  // namespace

CUresult launch_resident(CUstream stream, unsigned, const void* arguments) {
  return enqueue(stream, RunningResident{*static_cast<const Resident*>(arguments)});
}

}  // namespace emulated
