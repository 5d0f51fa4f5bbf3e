// Rank 0 waits for rank 1 on a queue, a plan, a reducer and a channel, and prints how each ends.
// Rank 1 comes so many milliseconds late or, without an argument, ends.
#include <unistd.h>

#include <gpuwire/stream.hpp>

#include <cstdio>
#include <thread>

#include "support/stream.hpp"

namespace {

void run(std::optional<std::chrono::milliseconds> delay) {
  constexpr size_t kSize = 4096;
  const int peer = 1 - gw::rank_in(MPI_COMM_WORLD);
  const gw::Owned memory = gw::runtime::allocate(GPUWIRE_MEMORY_DEVICE, 4 * kSize);
  const auto part = [&](size_t i) { return memory.get() + i * kSize; };
  const gpuwire::Context context{MPI_COMM_WORLD};
  const gpuwire::Queue queue{context, {peer}};
  const gpuwire::Plan plan{
      context, {{peer == 1 ? GPUWIRE_RECEIVE : GPUWIRE_SEND, peer, part(0), kSize, MPI_BYTE}}};
  const gpuwire::Reducer reducer{context};
  const gpuwire::Channel channel{context, {peer}, part(1), kSize};
  const std::array<gw::test::Stream, 4> streams;
  if (peer == 0) {
    std::this_thread::sleep_for(delay.value_or(std::chrono::milliseconds{300}));
    // To gpuwire that is a death. To the launcher it is none, so that rank 0 lives on.
    if (!delay) execlp("sleep", "sleep", "60", nullptr);
  }
  peer == 1 ? queue.recv(part(2), kSize, peer, streams[0])
            : queue.send(part(2), kSize, peer, streams[0]);
  plan.start(streams[1]);
  plan.finish(streams[1]);
  reducer.allreduce(MPI_IN_PLACE, part(3), kSize / sizeof(int), MPI_INT, MPI_SUM, streams[2]);
  peer == 1 ? channel.wait(peer, 1, streams[3]) : channel.put_signal(peer, 0, 0, kSize, streams[3]);
  for (const gw::test::Stream& stream : streams) stream.synchronize();
  if (peer == 0) return;
  const auto say = [](const char* name, gpuwire_result result) {
    std::printf("%s: %s\n", name, result == GPUWIRE_SUCCESS ? "done" : gpuwire_last_error());
  };
  say("queue", gpuwire_queue_check(queue.get()));
  say("plan", gpuwire_plan_check(plan.get()));
  say("reducer", gpuwire_reducer_check(reducer.get()));
  say("channel", gpuwire_channel_check(channel.get()));
  std::fflush(stdout);
  if (!delay) MPI_Abort(MPI_COMM_WORLD, 1);
}

}  // namespace

int main(int argc, char** argv) {
  if (gw::runtime::gpu_count() == 0) {
    std::puts("Skipped: there is no GPU.");
    return 0;
  }
  MPI_Init(&argc, &argv);
  run(argc > 1 ? std::optional{std::chrono::milliseconds{std::stoi(argv[1])}} : std::nullopt);
  return MPI_Finalize();
}
