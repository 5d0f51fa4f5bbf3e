// gpuwire: puts and signals from inside a kernel. It needs C++17 and compute capability 7.0, and
// neither a library nor relocatable device code.
//
// gpuwire_channel_device gives the handle for a peer. Offsets are bytes from the start of the
// buffers that the two ranks have registered. Each call is made by a Thread, or by all the threads
// of a Block with the same arguments. It returns false if it has given up because the channel has
// failed; gpuwire_channel_check then says why.
#ifndef GPUWIRE_DEVICE_CUH
#define GPUWIRE_DEVICE_CUH

#include <gpuwire/detail/channel.hpp>

namespace gpuwire::detail {

struct Atomics {
  static GPUWIRE_DEVICE uint32_t load(const uint32_t* word) {
    uint32_t value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
  }
  static GPUWIRE_DEVICE uint64_t load(const uint64_t* word) {
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
  }
  template <class Word>
  static GPUWIRE_DEVICE void store(Word* word, Word value) {
    *static_cast<volatile Word*>(word) = value;
  }
  static GPUWIRE_DEVICE void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
  static GPUWIRE_DEVICE void add_on_gpu(uint64_t* word, uint64_t term) {
    asm volatile("red.release.gpu.add.u64 [%0], %1;" ::"l"(word), "l"(term) : "memory");
  }
  static GPUWIRE_DEVICE uint64_t fetch_add(uint64_t* word, uint64_t term) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(word), term);
  }
  static GPUWIRE_DEVICE uint64_t exchange(uint64_t* word, uint64_t value) {
    asm volatile("atom.acq_rel.gpu.exch.b64 %0, [%1], %0;" : "+l"(value) : "l"(word) : "memory");
    return value;
  }
};

}  // namespace gpuwire::detail

namespace gpuwire::device {

/// The calling thread alone.
struct Thread : detail::Atomics {
  static GPUWIRE_DEVICE unsigned index() { return 0; }
  static GPUWIRE_DEVICE unsigned size() { return 1; }
  static GPUWIRE_DEVICE void sync() {}
  template <class Function>
  static GPUWIRE_DEVICE uint64_t once(const Function& function) {
    return function();
  }
};

/// All the threads of the block. A call on it is also a __syncthreads().
struct Block : detail::Atomics {
  static GPUWIRE_DEVICE unsigned index() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }
  static GPUWIRE_DEVICE unsigned size() { return blockDim.x * blockDim.y * blockDim.z; }
  static GPUWIRE_DEVICE void sync() { __syncthreads(); }
  template <class Function>
  static GPUWIRE_DEVICE uint64_t once(const Function& function) {
    __shared__ uint64_t result;
    sync();
    if (index() == 0) result = function();
    sync();
    return result;
  }
};

}  // namespace gpuwire::device

namespace gpuwire::detail {

template <class Group>
GPUWIRE_DEVICE bool put(const gpuwire_device_channel& channel, const Packet& whole) {
  Group::sync();
  if (channel.path == GPUWIRE_DEVICE_NO_PEER) return true;
  if (!fits(channel, whole)) {
    Group::store(&status_of(channel).out_of_range, static_cast<uint32_t>(channel.peer + 1));
    return false;
  }
  if (channel.remote != nullptr) {
    put_mapped<Group>(channel, whole, 0, 1);
    return true;
  }
  Put put{whole};
  return poll<Group>(status_of(channel), channel.waiting, kWaitingForRoom,
                     [&] { return try_put<Group>(channel, put); });
}

}  // namespace gpuwire::detail

namespace gpuwire::device {

/// The peer's buffer, or null unless this GPU has it mapped. A later signal covers the stores that
/// its thread or block has made there.
template <class T = char>
GPUWIRE_DEVICE T* pointer(const gpuwire_device_channel& channel) {
  return reinterpret_cast<T*>(channel.remote);
}

/// Copies `size` bytes from offset `from` here to offset `to` at the peer, which may read them once
/// it has waited for a later signal. The source must stay unchanged until flush().
template <class Group>
GPUWIRE_DEVICE bool put(Group, const gpuwire_device_channel& channel, size_t to, size_t from,
                        size_t size) {
  return detail::put<Group>(channel, {to, from, size, 0});
}

/// The same, and then one signal. With a size of 0 it only signals.
template <class Group>
GPUWIRE_DEVICE bool put_signal(Group, const gpuwire_device_channel& channel, size_t to, size_t from,
                               size_t size) {
  return detail::put<Group>(channel, {to, from, size, detail::kSignal});
}

/// Waits for the next `count` signals of the peer, and uses them up.
template <class Group>
GPUWIRE_DEVICE bool wait(Group, const gpuwire_device_channel& channel, size_t count = 1) {
  Group::sync();
  if (channel.path == GPUWIRE_DEVICE_NO_PEER) return true;
  const uint64_t goal = detail::take_signals<Group>(channel, count);
  return detail::poll<Group>(detail::status_of(channel), channel.waiting, detail::kWaitingForData,
                             [&] { return detail::try_wait<Group>(channel, goal); });
}

/// Waits until the sources of all earlier puts to the peer may be written again.
template <class Group>
GPUWIRE_DEVICE bool flush(Group, const gpuwire_device_channel& channel) {
  Group::sync();
  if (channel.path != GPUWIRE_DEVICE_RDMA) return true;
  const uint64_t packets =
      Group::once([&] { return Group::load(&detail::state_of(channel).packets_out); });
  return detail::poll<Group>(detail::status_of(channel), channel.waiting, detail::kWaitingForRoom,
                             [&] { return detail::are_sent<Group>(channel, packets); });
}

}  // namespace gpuwire::device
#endif
