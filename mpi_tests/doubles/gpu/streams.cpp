// Streams, and the thread that runs their work late and in no fixed order among them.
#include <cstring>
#include <fstream>
#include <future>
#include <random>
#include <thread>
#include <utility>

#include "device/kernels/stream_ops.hpp"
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
    for (CUctx_st& context : m.contexts) {
      // No work is left that could miss them.
      if (!m.unflushed.empty() && is_idle(&context)) flush_remote_writes(&context);
    }
    if (ran) m.changed.notify_all();
    if (waiting) {
      m.changed.wait_for(lock, std::chrono::microseconds{20});
    } else {
      m.changed.wait(lock);
    }
  }
}

/// One stream stands for the legacy default stream and for that of each thread.
bool is_default(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

CUstream resolve(CUstream stream, CUcontext context) {
  if (is_default(stream)) return context->default_stream;
  if (!machine().streams.contains(stream)) misuse("a stream that has been destroyed");
  if (stream->context != context) misuse("a stream of a context that is not current");
  return stream;
}

/// The legacy stream also waits for the blocking ones.
bool has_finished(CUstream stream, CUcontext context) {
  const bool legacy = stream == nullptr || stream == CU_STREAM_LEGACY;
  return resolve(stream, context)->queue.empty() &&
         std::none_of(machine().streams.begin(), machine().streams.end(), [&](CUstream other) {
           return legacy && other->context == context && other->blocking && !other->queue.empty();
         });
}

/// Work on the legacy stream would depend on `other`, which is being captured.
bool joins_capture(CUstream stream, CUcontext context, CUstream other) {
  return (stream == nullptr || stream == CU_STREAM_LEGACY) && other->context == context &&
         other->blocking && other->capture != nullptr;
}

/// The body of a call that uses a stream.
template <class Body>
CUresult on_stream(CUstream stream, DuringCapture during_capture, const Body& body) {
  return in_context(
      [&](Lock& lock, CUcontext context) {
        if (invalidate_captures([&](CUstream s) { return joins_capture(stream, context, s); }))
          return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
        return body(lock, context);
      },
      during_capture);
}

/// cuMemcpy and its kin.
CUresult write_blocking(CUdeviceptr to, const std::function<void()>& write) {
  ++emulated_gpu_controls.copies;
  return on_stream(nullptr, DuringCapture::unsafe, [&](Lock& lock, CUcontext context) {
    flush_remote_writes();
    Block* block = block_at(to);
    const bool late = emulated_gpu_controls.late_blocking_copies && block != nullptr &&
                      block->kind != Kind::pinned && !block->sync_memops &&
                      (context->flags & kSyncMemops) == 0;
    if (late) ++block->late_copies;
    auto& queue = context->default_stream->queue;
    queue.push_back({[=] {
                       write();
                       if (late) --block->late_copies;
                       return true;
                     },
                     Clock::now() + std::chrono::milliseconds{late ? 300 : 0}});
    machine().changed.notify_all();
    machine().changed.wait(lock, [&] { return late || queue.empty(); });
    return context->fault;
  });
}

}  // namespace

bool invalidate_captures(const std::function<bool(CUstream)>& conflicts) {
  bool any = false;
  for (CUstream stream : machine().streams) {
    if (stream->capture != nullptr && conflicts(stream)) any = stream->capture->invalidated = true;
  }
  return any;
}

bool invalidate_captures_in(CUcontext context) {
  return invalidate_captures([&](CUstream stream) { return stream->context == context; });
}

bool invalidate_global_captures() {
  return capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && invalidate_captures([](CUstream stream) {
           return stream->capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
         });
}

CUstream new_stream(CUcontext context) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread{run_streams}.detach(); });
  return *machine().streams.insert(new CUstream_st{context, {}}).first;
}

CUresult enqueue(CUstream stream, const std::function<bool(CUcontext)>& operation) {
  return on_stream(stream, DuringCapture::safe, [&](Lock& lock, CUcontext context) {
    await_frees(lock, context);
    if (CUgraph graph = resolve(stream, context)->capture) {
      graph->operations.push_back(operation);
      return CUDA_SUCCESS;
    }
    flush_remote_writes();
    static std::minstd_rand random{1};
    const auto due = Clock::now() + std::chrono::microseconds{10 + random() % 100};
    resolve(stream, context)->queue.push_back({[=] { return operation(context); }, due});
    machine().changed.notify_all();
    return CUDA_SUCCESS;
  });
}

bool is_idle(CUcontext context) {
  return std::none_of(machine().streams.begin(), machine().streams.end(),
                      [&](CUstream s) { return s->context == context && !s->queue.empty(); });
}

void await_frees(Lock& lock, CUcontext context) {
  machine().changed.wait(lock, [&] { return context->freeing == 0; });
}

void drain(Lock& lock, CUcontext context) {
  flush_remote_writes();
  machine().changed.wait(lock, [&] { return is_idle(context); });
}

}  // namespace emulated

using namespace emulated;

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  return in_context([&](Lock&, CUcontext context) {
    if (emulated_gpu_controls.refuse_allocation) return CUDA_ERROR_OUT_OF_MEMORY;
    *stream = new_stream(context);
    (*stream)->blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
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
  return on_stream(stream, DuringCapture::unsafe, [&](Lock&, CUcontext context) {
    return has_finished(stream, context) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return on_stream(stream, DuringCapture::unsafe, [&](Lock& lock, CUcontext context) {
    flush_remote_writes();
    machine().changed.wait(lock, [&] { return has_finished(stream, context); });
    return context->fault;
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return on_stream(stream, DuringCapture::safe, [&](Lock&, CUcontext context) {
    *event = {context, stream};
    return CUDA_SUCCESS;
  });
}

CUresult cuEventQuery(CUevent event) {
  std::this_thread::yield();  // The streams' thread may need this core.
  return in_context([&](Lock&, CUcontext) {
    const bool reached =
        event->stream ? has_finished(*event->stream, event->context) : is_idle(event->context);
    return reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
  ++emulated_gpu_controls.launches;
  return enqueue(stream, [=](CUcontext context) {
    word_at(address, context).store(value);
    return true;
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  ++emulated_gpu_controls.copies;
  return enqueue(stream, [=, end = Clock::time_point{}](CUcontext) mutable {
    if (is_reached_by(PeerLink::slow, to) || is_reached_by(PeerLink::slow, from)) {
      if (end == Clock::time_point{}) end = Clock::now() + std::chrono::milliseconds{40};
      if (Clock::now() < end) return false;
    }
    std::memmove(view_for_writing(to, size), view(from, size), size);
    return true;
  });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return write_blocking(to, [=] { std::memmove(view(to, size), view(from, size), size); });
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t size) {
  return write_blocking(to, [=] { std::memset(view(to, size), value, size); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  const auto running = std::make_shared<std::future<void>>();
  return enqueue(stream, [=](CUcontext) {
    if (!running->valid()) {
      *running = std::async(std::launch::async, [=] {
        in_host_function = true;
        function(data);
      });
    }
    return running->wait_for(std::chrono::seconds{0}) == std::future_status::ready;
  });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value,
                             unsigned flags) {
  ++emulated_gpu_controls.launches;
  const gw::kernel::Condition condition{nullptr, value, flags == CU_STREAM_WAIT_VALUE_AND};
  return enqueue(stream,
                 [=](CUcontext context) { return is_ready(condition, word_at(address, context)); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const auto read_status = [&](Lock&, CUcontext context) {
    for (CUstream other : machine().streams) {
      if (joins_capture(stream, context, other)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    }
    *status = resolve(stream, context)->capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                           : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  };
  return in_context(read_status, DuringCapture::safe);
}

extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                              cuuint64_t* id, CUgraph*, const CUgraphNode**,
                                              size_t*) {
  const CUresult result = cuStreamIsCapturing(stream, status);
  if (result == CUDA_SUCCESS && *status == CU_STREAM_CAPTURE_STATUS_ACTIVE)
    *id = stream->capture->number;
  return result;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  const Lock lock{machine().mutex};
  stream->capture = new CUgraph_st{{}, mode};
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const Lock lock{machine().mutex};
  *graph = std::exchange(stream->capture, nullptr);
  if (!(*graph)->invalidated) return CUDA_SUCCESS;
  delete std::exchange(*graph, nullptr);
  return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* runnable, CUgraph graph, unsigned long long) {
  *runnable = reinterpret_cast<CUgraphExec>(new CUgraph_st{*graph});
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream) {
  ++emulated_gpu_controls.launches;
  for (const auto& operation : reinterpret_cast<CUgraph>(runnable)->operations) {
    if (const CUresult result = enqueue(stream, operation)) return result;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  *graph = new CUgraph_st;
  return CUDA_SUCCESS;
}

CUresult cuGraphDebugDotPrint(CUgraph graph, const char* path, unsigned) {
  std::ofstream file{path};
  file << "digraph dot {\nsubgraph cluster_" << graph->number << " {\n}\n}" << std::endl;
  return file ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec runnable) {
  return cuGraphDestroy(reinterpret_cast<CUgraph>(runnable));
}
