#include "plugin/sending.hpp"

#include "collective/packed_type.hpp"
#include "collective/scratch.hpp"
#include "core/staged_call.hpp"
#include "memory/bounce_buffer.hpp"
#include "memory/staging.hpp"

namespace gw::plugin {
namespace {

/// A send that the MPI makes, from the program's buffer or from a copy.
class NativeSend final : public NativeRequest {
 public:
  NativeSend(Worker& worker, const Typed& typed, const Address& to, Mode mode,
             BounceBuffer copy = {}, std::optional<StagedCall> staged = {}, size_t size = 0)
      : NativeRequest{worker, start(typed, to, mode)},
        copy_{std::move(copy)},
        staged_{staged},
        size_{size} {}

 private:
  bool try_finish() override {
    if (!NativeRequest::try_finish()) return false;
    if (staged_) report_staged(worker(), *staged_, size_);
    return true;
  }

  static MPI_Request start(const Typed& typed, const Address& to, Mode mode) {
#if MPI_VERSION >= 4
    constexpr std::array kCalls{PMPI_Isend_c, PMPI_Issend_c, PMPI_Ibsend_c};
    const MPI_Count count = typed.count;
#else
    constexpr std::array kCalls{PMPI_Isend, PMPI_Issend, PMPI_Ibsend};
    if (typed.count > INT_MAX)
      return start({typed.origin, 1, contiguous_type(typed.count, typed.type)->get()}, to, mode);
    const auto count = static_cast<int>(typed.count);
#endif
    MPI_Request request = MPI_REQUEST_NULL;
    pass_on(kCalls[static_cast<size_t>(mode)](typed.origin, count, typed.type, to.rank, to.tag,
                                              to.comm, &request));
    return request;
  }

  BounceBuffer copy_;
  std::optional<StagedCall> staged_;  ///< Set if the copy is of GPU memory.
  size_t size_;
};

/// fill(range) writes the packed bytes.
RequestPtr send_packed(size_t size, const Address& to, Mode mode,
                       const std::optional<StagedCall>& staged, const auto& fill) {
  BounceBuffer copy{size};
  copy.note_written(size);
  fill(Range{copy.data(), size});
  const Typed packed{copy.data(), static_cast<MPI_Count>(size), MPI_PACKED};
  return plugin().make<NativeSend>(plugin().worker(), packed, to, mode, std::move(copy), staged,
                                   size);
}

RequestPtr send_copy(const StagedCall& call, const Buffer& gpu, const Address& to, Mode mode) {
  const Worker& worker = plugin().worker();
  return send_packed(gpu.range.size, to, mode, call, [&](Range copy) {
    download(gpu, {copy, {}}, worker.runtime->pools, worker.settings);
  });
}

class SendFromScratch final : public Request {
 public:
  SendFromScratch(Worker& worker, std::unique_ptr<Scratch> scratch, RequestPtr send)
      : Request{worker}, scratch_{std::move(scratch)}, send_{std::move(send)} {}

 private:
  bool try_finish() override {
    if (!send_->test()) return false;
    outcome_ = send_->outcome();
    return true;
  }

  std::unique_ptr<Scratch> scratch_;
  RequestPtr send_;
};

RequestPtr send_gpu_copy(const char* call, const Buffer& gpu, const Address& to) {
  const size_t size = gpu.range.size;
  std::unique_ptr<Scratch> scratch;
  error_of([&] {
    const WorkerLock lock{plugin().worker()};
    scratch = std::make_unique<Scratch>(plugin().session(), *gpu.gpu, size);
  });
  if (!scratch || scratch->buffer.range.size < size)
    return send_copy({call, StagedCall::replace}, gpu, to, Mode::standard);
  const Buffer copy = scratch->buffer.part(0, size);
  await(*gpu.gpu, copy_out(gpu, 0, copy.range, GPUWIRE_MEMORY_DEVICE));
  return plugin().make<SendFromScratch>(plugin().worker(), std::move(scratch),
                                        send_from_gpu(call, copy, to, Mode::standard, false));
}

/// The MPI packs what it can, so that the type need not be flattened.
RequestPtr send_host_copy(const Typed& typed, const Address& to) {
  if (typed.origin == MPI_BOTTOM && !is_predefined_type(typed.type)) {
    // MPICH 4.0 refuses to pack from MPI_BOTTOM, so any other origin stands in.
    const SharedType all = contiguous_type(typed.count, typed.type);
    const SharedType moved = displaced_type(-static_cast<MPI_Aint>(address_of(&to)), all->get());
    return send_host_copy({&to, 1, moved->get()}, to);
  }
  const MPI_Count each = bytes_in(typed.type);
  return send_packed(typed.count * each, to, Mode::standard, std::nullopt, [&](Range copy) {
    if (each > INT_MAX) {
      copy_out(host_buffer(typed.origin, typed.count, datatype_of(typed.type)), 0, copy);
      return;
    }
    const MPI_Count most = INT_MAX / std::max<MPI_Count>(each, 1);
    for (MPI_Count first = 0; first < typed.count; first += most) {
      const MPI_Count count = std::min(most, typed.count - first);
      int position = 0;
      pass_on(PMPI_Pack(pointer_to(address_of(typed.origin) + first * extent_of(typed.type)),
                        static_cast<int>(count), typed.type, copy.data + first * each,
                        static_cast<int>(count * each), &position, to.comm));
    }
  });
}

}  // namespace

RequestPtr send_from_gpu(const char* call, const Buffer& buffer, const Address& to, Mode mode,
                         bool blocks) {
  Plugin& self = plugin();
  Pooled<Send> send;
  bool holds_order = false;
  if (mode != Mode::buffered && to.tag >= 0 && to.tag <= self.max_tag()) {
    const WorkerLock lock{self.worker()};
    if (const std::optional<int> peer = self.peer_of(to.comm, to.rank)) {
      self.matcher().announce_envelopes(self.worker().peer(*peer));
      send = self.matcher().send(buffer, self.worker().peer(*peer), to,
                                 mode == Mode::synchronous ? SendMode::synchronous
                                 : blocks                  ? SendMode::blocking
                                                           : SendMode::nonblocking);
      holds_order = !blocks && send->holds_order();
    }
  }
  // A copy also serves a rank of another job, and lets the MPI report a bad rank or tag itself.
  if (!send) {
    return send_copy(
        {call, mode == Mode::buffered ? StagedCall::buffered_send : StagedCall::other_job}, buffer,
        to, mode);
  }
  if (holds_order) self.matcher().keep_order(*send);
  return send;
}

RequestPtr start_send(const char* call, const Typed& typed, const std::optional<Buffer>& gpu,
                      const Address& to, bool copy, bool blocks) {
  if (to.rank != MPI_PROC_NULL) {
    if (gpu)
      return copy ? send_gpu_copy(call, *gpu, to)
                  : send_from_gpu(call, *gpu, to, Mode::standard, blocks);
    if (copy && typed.count > 0 && typed.type != MPI_DATATYPE_NULL)
      return send_host_copy(typed, to);
  }
  return plugin().make<NativeSend>(plugin().worker(), typed, to, Mode::standard);
}

}  // namespace gw::plugin
