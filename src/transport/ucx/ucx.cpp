#include "transport/ucx/ucx.hpp"

#include <list>

#include "transport/signals.hpp"
#include "transport/ucx/ucx_domain.hpp"

namespace gw {
namespace {

/// A put is a tagged message: UCP's own put and get support GPU memory only in part.
class UcxTransport final : public Transport {
 public:
  UcxTransport(UcxDomain& domain, int rank, ActiveMessages& am)
      : Transport{{.two_sided = true, .early_put = true}, &domain},
        ucx_{domain},
        rank_{rank},
        am_{am} {
    make_worker(domain.first_context());
    am.listen(kUcxAm, [this](AmMessage& message) {
      take<int>(message.bytes);
      endpoints_.of(message.peer, *this).connect(message.bytes);
    });
  }

  ~UcxTransport() override { disconnect(); }

  bool needs_handle(gpuwire_memory kind) const override {
    return on_gpu(kind) || !ucx_.ucx_caches();
  }
  Endpoint& endpoint(int peer) override { return endpoints_.of(peer, *this); }
  bool watches_peers() const override { return !endpoints_.empty(); }

  void progress(Clock::time_point) override {
    if (endpoints_.empty()) return;
    progress_worker();
    for (; !failed_.empty(); failed_.pop_back()) {
      const auto [peer, status] = failed_.back();
      endpoint(peer).abort(failure(peer, status));
      if (on_lost) on_lost(peer, failure(peer, status));
    }
  }

  void disconnect() override {
    am_.listen(kUcxAm, nullptr);
    for (const auto& [peer, endpoint] : endpoints_)
      endpoint->abort(Error{GPUWIRE_ERR_PEER, "the context was closed."});
  }

 private:
  class UcxEndpoint final : public Endpoint {
   public:
    UcxEndpoint(UcxTransport& owner, int peer)
        : owner_{owner}, peer_{peer}, operations_{&owner.pool_} {}

    bool is_connected(Gpu*) override { return ep_ != nullptr && peer_ != owner_.rank_; }
    bool is_connecting() override {
      return introduced_ && ep_ == nullptr && !error_ && !no_endpoint_;
    }

    /// Both ends make an endpoint, so that both hear of a dead link.
    void connect(Bytes address) {
      if (error_) return;
      ucp_ep_params_t params{};
      params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
      params.address = reinterpret_cast<const ucp_address_t*>(address.data());
      if (peer_ != owner_.rank_) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler = {[](void* failed, ucp_ep_h, ucs_status_t why) {
                                auto& self = *static_cast<UcxEndpoint*>(failed);
                                self.owner_.failed_.emplace_back(self.peer_, why);
                              },
                              this};
      }
      no_endpoint_ = error_of([&] {
        introduce();
        GW_UCX(ucp_ep_create, owner_.worker_.get(), &params, &ep_);
      });
    }

    void put(const Local& from, const Remote&, Completion& completion,
             std::optional<SignalId> signal) override {
      if (error_ || no_endpoint_) throw Error{error_ ? *error_ : *no_endpoint_};
      if (ep_ == nullptr) throw_malformed("a request for ucx");  // The address comes first.
      start(from, completion, false, [&](ucp_request_param_t& params) {
        params.cb.send = [](void*, ucs_status_t status, void* operation) {
          finish(operation, status);
        };
        return ucx().ucp_tag_send_nbx(ep_, from.range.data, from.range.size,
                                      tag_of(owner_.rank_, signal.value()), &params);
      });
    }

    void await_signal(const Local& to, SignalId signal, Completion& completion) override {
      if (error_) throw Error{*error_};
      introduce();
      start(to, completion, true, [&](ucp_request_param_t& params) {
        params.cb.recv = [](void*, ucs_status_t status, const ucp_tag_recv_info_t*,
                            void* operation) { finish(operation, status); };
        return ucx().ucp_tag_recv_nbx(owner_.worker_.get(), to.range.data, to.range.size,
                                      tag_of(peer_, signal), ~ucp_tag_t{0}, &params);
      });
    }

    void cancel(SignalId, Completion& completion) override {
      cancel_receives([&](const Operation& o) { return o.completion == &completion; });
    }

    void abort(const Error& error) override {
      if (!error_) error_ = error;
      cancel_receives([](const Operation&) { return true; });  // UCP fails only the sends itself.
      if (ep_ == nullptr) return;
      ucp_request_param_t params{};
      params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
      // A flush would wait for a peer that may have closed first.
      params.flags = peer_ == owner_.rank_ ? 0 : UCP_EP_CLOSE_FLAG_FORCE;
      void* request = ucx().ucp_ep_close_nbx(std::exchange(ep_, nullptr), &params);
      if (!UCS_PTR_IS_PTR(request)) return;
      while (ucx().ucp_request_check_status(request) == UCS_INPROGRESS) owner_.progress_worker();
      ucx().ucp_request_free(request);
    }

   private:
    struct Operation {
      UcxEndpoint* endpoint;
      Completion* completion;
      bool receives;
      bool discards;
      bool on_gpu;
      void* request = nullptr;
      std::pmr::list<Operation>::iterator place{};
    };

    static ucp_tag_t tag_of(int sender, SignalId signal) {
      return static_cast<ucp_tag_t>(sender) << 32 | signal;
    }

    static void finish(void* argument, ucs_status_t status) {
      const Operation operation = *static_cast<Operation*>(argument);
      UcxEndpoint& self = *operation.endpoint;
      if (self.starting_ == argument) self.starting_ = nullptr;
      self.operations_.erase(operation.place);
      self.owner_.on_gpu_ -= operation.on_gpu ? 1 : 0;
      if (operation.request != nullptr) ucx().ucp_request_free(operation.request);
      if (status == UCS_OK || (status == UCS_ERR_CANCELED && operation.receives && !self.error_) ||
          (status == UCS_ERR_MESSAGE_TRUNCATED && operation.discards)) {
        return operation.completion->complete();
      }
      operation.completion->fail(self.error_ ? *self.error_ : failure(self.peer_, status));
    }

    template <class Call>
    void start(const Local& local, Completion& completion, bool receives, const Call& call) {
      Operation& operation = operations_.emplace_back(
          Operation{this, &completion, receives, local.range.size == 0, on_gpu(local.kind)});
      operation.place = std::prev(operations_.end());
      completion.add();

      ucp_request_param_t params{};
      params.op_attr_mask =
          UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
      params.memory_type = ucs_type_of(local.kind);
      params.user_data = &operation;
      starting_ = &operation;
      void* request = nullptr;
      if (local.handle != nullptr) {
        params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
        params.memh = static_cast<UcxHandle*>(local.handle)->memory.get();
      }
      if (operation.on_gpu) {
        ++owner_.on_gpu_;
        (owner_.gpu_ = local.gpu)->in_context([&] { request = call(params); });
      } else {
        request = call(params);
      }
      if (std::exchange(starting_, nullptr) == nullptr) {  // The callback has run inside the call.
        if (UCS_PTR_IS_PTR(request)) ucx().ucp_request_free(request);
      } else if (UCS_PTR_IS_PTR(request)) {
        operation.request = request;
      } else {
        finish(&operation, UCS_PTR_STATUS(request));
      }
    }

    template <class Chosen>
    void cancel_receives(const Chosen& chosen) {
      for (auto next = operations_.begin(); next != operations_.end();) {
        const Operation& operation = *next++;  // It may end at once.
        if (operation.receives && chosen(operation))
          ucx().ucp_request_cancel(owner_.worker_.get(), operation.request);
      }
    }

    void introduce() {
      if (introduced_) return;
      owner_.make_worker(owner_.ucx_.context());
      owner_.am_.post(peer_, kUcxAm, 0, owner_.address_);
      introduced_ = true;
    }

    UcxTransport& owner_;
    int peer_;
    bool introduced_ = false;
    ucp_ep_h ep_ = nullptr;
    std::optional<Error> no_endpoint_;
    std::optional<Error> error_;
    std::pmr::list<Operation> operations_;
    Operation* starting_ = nullptr;
  };

  static Error failure(int peer, ucs_status_t status) {
    return Error{
        GPUWIRE_ERR_NETWORK,
        cat("UCX failed between this rank and rank ", peer, ": ", ucx().ucs_status_string(status),
            ". Check that the rank is alive and that the link is up.")};
  }

  /// Does nothing if the worker is of that context already.
  void make_worker(ucp_context_h context) {
    if (context == context_) return;
    worker_ = make_ucp_worker(context);
    address_ = worker_address(worker_.get());
    context_ = context;
  }

  void progress_worker() {
    const auto step = [this] { ucx().ucp_worker_progress(worker_.get()); };
    if (on_gpu_ == 0) return step();
    if (!in_host_function()) gpu_->in_context(step);
  }

  UcxDomain& ucx_;
  int rank_;
  ActiveMessages& am_;
  MemoryPool pool_;
  Endpoints<UcxEndpoint> endpoints_;
  std::vector<std::pair<int, ucs_status_t>> failed_;
  size_t on_gpu_ = 0;   ///< Operations on GPU memory, for which UCX expects a current context.
  Gpu* gpu_ = nullptr;  ///< That of the latest.
  ucp_context_h context_ = nullptr;
  UcxOwner<ucp_worker_h> worker_;
  std::vector<std::byte> address_;
};

}  // namespace

std::unique_ptr<Transport> open_ucx(const Settings& settings, int rank, Domains& domains,
                                    ActiveMessages& am, bool needs_rdma) {
  auto& domain = domains.open<UcxDomain>(UcxDomain::name_for(settings), settings);
  if (needs_rdma && !domain.has_rdma()) throw Error{GPUWIRE_ERR_UNSUPPORTED, kNoUcxRdma, "."};
  return std::make_unique<UcxTransport>(domain, rank, am);
}

}  // namespace gw
