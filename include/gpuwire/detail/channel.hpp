// How a kernel works on a channel. Use gpuwire/device.cuh, not this header.
//
// Programs compile this in, so the layouts and the meaning of each word are a part of the ABI.
// A Group is the threads that call together, with their atomic loads and stores.
#ifndef GPUWIRE_DETAIL_CHANNEL_HPP
#define GPUWIRE_DETAIL_CHANNEL_HPP

#include <gpuwire/device_channel.h>

#ifdef __CUDACC__
#define GPUWIRE_DEVICE __device__ __forceinline__
#else
#define GPUWIRE_DEVICE inline
#endif

namespace gpuwire::detail {

/// A signal adds this to the peer's count. The blocks of one large put each add a share.
inline constexpr uint32_t kSignal = 256;

/// In host memory, where the CPU sees it and can set it with no CUDA call.
struct Status {
  uint32_t failed;        ///< Once it is set, every wait gives up.
  uint32_t mismatch;      ///< 1 + the rank whose message differs in size from its receive.
  uint32_t out_of_range;  ///< 1 + the target of a put that lies outside a buffer.
};

/// What a long wait tells the CPU.
enum Waiting : uint32_t { kNotWaiting, kWaitingForData, kWaitingForRoom };

/// In GPU memory, for one peer.
struct ChannelState {
  uint64_t signalled;  ///< To the peer.
  uint64_t awaited;
  uint64_t packets_out;
  uint64_t packets_in;
  uint64_t receiving;  ///< Non-zero while a group copies a packet.
};

// Where the peer is not mapped, packets pass through slots in host memory. A slot's word is twice
// its number of earlier uses, and one more while it is full. The next word is the packet's length.
inline constexpr unsigned kPacketSlots = 4;
inline constexpr unsigned kWordsPerSlot = 16;
inline constexpr size_t kPacketStride = 5120;
inline constexpr size_t kLongestPacket = 4992;

/// Over RDMA it only names the bytes. Otherwise they follow it.
struct Packet {
  uint64_t to;
  uint64_t from;
  uint64_t size;
  uint64_t signal;
};

struct Put {
  Packet rest;
  uint64_t number = 0;  ///< 1 + that of the packet, once it has one.
};

GPUWIRE_DEVICE bool has_reached(uint32_t word, uint32_t value) {
  return static_cast<int32_t>(word - value) >= 0;
}
GPUWIRE_DEVICE uint32_t free_value(uint64_t packet) {
  return static_cast<uint32_t>(packet / kPacketSlots * 2);
}
GPUWIRE_DEVICE uint32_t* word_of(uint32_t* words, uint64_t packet) {
  return words + packet % kPacketSlots * kWordsPerSlot;
}
GPUWIRE_DEVICE Packet* packet_of(char* slots, uint64_t packet) {
  return reinterpret_cast<Packet*>(slots + packet % kPacketSlots * kPacketStride);
}
GPUWIRE_DEVICE ChannelState& state_of(const gpuwire_device_channel& channel) {
  return *static_cast<ChannelState*>(channel.state);
}
GPUWIRE_DEVICE Status& status_of(const gpuwire_device_channel& channel) {
  return *static_cast<Status*>(channel.status);
}

struct alignas(16) Wide {
  uint64_t low;
  uint64_t high;
};

template <class Unit>
GPUWIRE_DEVICE void copy_units(char* to, const char* from, size_t size, size_t thread,
                               size_t threads) {
  const size_t units = size / sizeof(Unit);
  for (size_t i = thread; i < units; i += threads)
    reinterpret_cast<Unit*>(to)[i] = reinterpret_cast<const Unit*>(from)[i];
  for (size_t i = units * sizeof(Unit) + thread; i < size; i += threads) to[i] = from[i];
}

GPUWIRE_DEVICE void copy(char* to, const char* from, size_t size, size_t thread, size_t threads) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
  if ((bits | size) % 16 == 0) {
    copy_units<Wide>(to, from, size, thread, threads);
  } else if (bits % 8 == 0) {
    copy_units<uint64_t>(to, from, size, thread, threads);
  } else if (bits % 4 == 0) {
    copy_units<uint32_t>(to, from, size, thread, threads);
  } else {
    copy_units<char>(to, from, size, thread, threads);
  }
}

/// Repeats `step` until it is true. False if the transfers have failed first.
template <class Group, class Step>
GPUWIRE_DEVICE bool poll(const Status& status, uint32_t* waiting, Waiting why, const Step& step) {
  constexpr unsigned kPeriod = 128;  // Host memory is slow to read.
  for (unsigned polls = 0; polls < kPeriod; ++polls) {
    if (step()) return true;
  }
  if (Group::index() == 0) Group::store(waiting, uint32_t{why});
  bool done = false;
  while (!done && Group::once([&] { return Group::load(&status.failed); }) == 0) {
    for (unsigned polls = 0; polls < kPeriod && !done; ++polls) done = step();
  }
  if (Group::index() == 0) Group::store(waiting, uint32_t{kNotWaiting});
  return done;
}

/// For one thread, after the stores that the signal stands for.
template <class Group>
GPUWIRE_DEVICE void signal_mapped(const gpuwire_device_channel& channel, uint64_t share) {
  if (channel.path == GPUWIRE_DEVICE_SAME_GPU)
    return Group::add_on_gpu(channel.remote_signals, share);
  // PCIe may have no atomics. A late store can take the count back, so its thread looks again.
  uint64_t* signalled = &state_of(channel).signalled;
  Group::fence();
  uint64_t count = Group::fetch_add(signalled, share) + share;
  for (uint64_t stored = 0; stored != count; count = Group::load(signalled)) {
    Group::store(channel.remote_signals, stored = count);
    Group::fence();
  }
}

GPUWIRE_DEVICE bool fits(const gpuwire_device_channel& channel, const Packet& put) {
  return put.size <= channel.local_size && put.from <= channel.local_size - put.size &&
         put.size <= channel.remote_size && put.to <= channel.remote_size - put.size;
}

/// One of `blocks` equal groups of a put to a mapped peer.
template <class Group>
GPUWIRE_DEVICE void put_mapped(const gpuwire_device_channel& channel, const Packet& put,
                               size_t block, size_t blocks) {
  copy(channel.remote + put.to, channel.local + put.from, put.size,
       block * Group::size() + Group::index(), blocks * Group::size());
  Group::sync();
  if (put.signal != 0 && Group::index() == 0) signal_mapped<Group>(channel, put.signal / blocks);
}

/// Fills slots while there are free ones. True once the whole put is in them.
template <class Group>
GPUWIRE_DEVICE bool try_put(const gpuwire_device_channel& channel, Put& put) {
  constexpr uint64_t kMostBytes = kLongestPacket - sizeof(Packet);
  const bool carries = channel.path == GPUWIRE_DEVICE_PINNED;
  Packet& rest = put.rest;
  do {
    if (put.number == 0)
      put.number =
          1 + Group::once([&] { return Group::fetch_add(&state_of(channel).packets_out, 1); });
    const uint64_t number = put.number - 1;
    uint32_t* word = word_of(channel.out_words, number);
    if (Group::once([&] { return has_reached(Group::load(word), free_value(number)); }) == 0)
      return false;
    Packet* packet = packet_of(channel.out_slots, number);
    const uint64_t size = carries && rest.size > kMostBytes ? kMostBytes : rest.size;
    if (carries) {
      copy(reinterpret_cast<char*>(packet + 1), channel.local + rest.from, size, Group::index(),
           Group::size());
    }
    Group::sync();
    if (Group::index() == 0) {
      *packet = {rest.to, rest.from, size, size == rest.size ? rest.signal : 0};
      word[1] = static_cast<uint32_t>(sizeof(Packet) + (carries ? size : 0));
      Group::fence();
      Group::store(word, free_value(number) + 1);
    }
    put = {{rest.to + size, rest.from + size, rest.size - size, rest.signal}};
  } while (rest.size > 0);
  return true;
}

/// True once the network has read the sources of the first `packets` puts.
template <class Group>
GPUWIRE_DEVICE bool are_sent(const gpuwire_device_channel& channel, uint64_t packets) {
  return packets == 0 || Group::once([&] {
                           return has_reached(Group::load(word_of(channel.out_words, packets - 1)),
                                              free_value(packets - 1) + 2);
                         }) != 0;
}

/// Copies a packet into the buffer, if one has come and no other group is at work.
template <class Group>
GPUWIRE_DEVICE bool try_receive(const gpuwire_device_channel& channel) {
  ChannelState& state = state_of(channel);
  const uint64_t next = Group::once([&]() -> uint64_t {
    if (Group::exchange(&state.receiving, 1) != 0) return 0;
    const uint64_t number = Group::load(&state.packets_in);
    if (Group::load(word_of(channel.in_words, number)) == free_value(number) + 1) return number + 1;
    Group::exchange(&state.receiving, 0);
    return 0;
  });
  if (next == 0) return false;
  const Packet* slot = packet_of(channel.in_slots, next - 1);
  const Packet packet = *slot;
  copy(channel.local + packet.to, reinterpret_cast<const char*>(slot + 1), packet.size,
       Group::index(), Group::size());
  Group::sync();
  if (Group::index() == 0) {
    Group::add_on_gpu(channel.signals, packet.signal);
    Group::store(word_of(channel.in_words, next - 1), free_value(next - 1) + 2);
    Group::store(&state.packets_in, next);
    Group::exchange(&state.receiving, 0);
  }
  return true;
}

/// Takes the next `count` signals, and returns what the channel's count must reach for them.
template <class Group>
GPUWIRE_DEVICE uint64_t take_signals(const gpuwire_device_channel& channel, uint64_t count) {
  return count * kSignal +
         Group::once([&] { return Group::fetch_add(&state_of(channel).awaited, count * kSignal); });
}

template <class Group>
GPUWIRE_DEVICE bool try_wait(const gpuwire_device_channel& channel, uint64_t goal) {
  while (Group::once([&] { return Group::load(channel.signals); }) < goal) {
    if (channel.path != GPUWIRE_DEVICE_PINNED || !try_receive<Group>(channel)) return false;
  }
  return true;
}

}  // namespace gpuwire::detail
#endif
