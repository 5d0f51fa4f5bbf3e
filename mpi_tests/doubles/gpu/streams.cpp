// Streams, and the thread that runs their work late and in no fixed order among them.
#include <cstring>
#include <random>
#include <thread>

#include "doubles/gpu/machine.hpp"

namespace emulated {
namespace {

using Clock = std::chrono::steady_clock;

[[noreturn]] void run_streams() {
  Machine& m = machine();
  Lock lock{m.mutex};
  for (;;) {
    bool waiting = false;
    bool ran = false;
    for (CUstream stream : m.streams) {
      auto& queue = stream->queue;
      while (!queue.empty() && queue.front().due <= Clock::now() &&
             (stream->context->fault != CUDA_SUCCESS || queue.front().run())) {
        queue.pop_front();
        ran = true;
      }
      waiting |= !queue.empty();
    }
    if (ran) m.changed.notify_all();
    if (waiting) {
      m.changed.wait_for(lock, std::chrono::microseconds{20});
    } else {
      m.changed.wait(lock);
    }
  }
}

CUstream resolve(CUstream stream, CUcontext context) {
  if (stream == nullptr) return context->default_stream;
  if (!machine().streams.contains(stream)) misuse("a stream that has been destroyed");
  if (stream->context != context) misuse("a stream of a context that is not current");
  return stream;
}

}  // namespace

CUstream new_stream(CUcontext context) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread{run_streams}.detach(); });
  return *machine().streams.insert(new CUstream_st{context, {}}).first;
}

CUresult enqueue(CUstream stream, const std::function<bool(CUcontext)>& operation) {
  return in_context([&](Lock&, CUcontext context) {
    static std::minstd_rand random{1};
    const auto due = Clock::now() + std::chrono::microseconds{10 + random() % 100};
    resolve(stream, context)->queue.push_back({[=] { return operation(context); }, due});
    machine().changed.notify_all();
    return CUDA_SUCCESS;
  });
}

void drain(Lock& lock, CUcontext context) {
  machine().changed.wait(lock, [&] {
    return std::none_of(machine().streams.begin(), machine().streams.end(),
                        [&](CUstream s) { return s->context == context && !s->queue.empty(); });
  });
}

}  // namespace emulated

using namespace emulated;

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) {
  return in_context([&](Lock&, CUcontext context) {
    *stream = new_stream(context);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return in_context([&](Lock&, CUcontext context) {
    if (!resolve(stream, context)->queue.empty()) misuse("destroying a stream that has work");
    machine().streams.erase(stream);
    delete stream;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return in_context([&](Lock&, CUcontext context) {
    return resolve(stream, context)->queue.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&](Lock& lock, CUcontext context) {
    machine().changed.wait(lock, [&] { return resolve(stream, context)->queue.empty(); });
    return context->fault;
  });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  return enqueue(stream, [=](CUcontext context) {
    word_at(address, context).store(value);
    return true;
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return enqueue(stream, [=](CUcontext) {
    std::memmove(view(to, size), view(from, size), size);
    return true;
  });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  const CUresult result = cuMemcpyAsync(to, from, size, nullptr);
  return result != CUDA_SUCCESS ? result : cuStreamSynchronize(nullptr);
}
