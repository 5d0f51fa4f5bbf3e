#include "transport/verbs/verbs_domain.hpp"

#include "transport/gpudirect.hpp"
#include "transport/verbs/self_test.hpp"

namespace gw {

Rail::Rail(Port port, uint8_t index)
    : port_{std::move(port)},
      index_{index},
      pd_{GW_IBV_MAKE(ibv_alloc_pd, ibv_dealloc_pd, port_.context.get())} {}

int Rail::remote_access() const {
  return IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
         (port_.limits.atomic_cap != IBV_ATOMIC_NONE ? IBV_ACCESS_REMOTE_ATOMIC : 0);
}

VerbsOwner<ibv_mr> Rail::register_range(const MemParams& params) const {
  // A completion covers earlier relaxed writes, and so does a write into an ordered region.
  // libibverbs drops the relaxed flag where the kernel or the HCA lacks it.
  const int access =
      IBV_ACCESS_LOCAL_WRITE | remote_access() | (params.ordered ? 0 : IBV_ACCESS_RELAXED_ORDERING);
  const Range range = params.range;
  try {
    if (on_gpu(params.kind)) return register_gpu_range(params, access);
    return GW_IBV_MAKE(ibv_reg_mr_iova2, ibv_dereg_mr, pd(), range.data, range.size, range.begin(),
                       access);
  } catch (const Error& error) {
    throw Error{
        GPUWIRE_ERR_UNSUPPORTED,
        cat("cannot register ", size_text(range.size), " of ", name_of(params.kind),
            " memory with ", port_.facts.name, ": ", error.what()),
        on_gpu(params.kind) ? " The GPU's BAR1 may be full: see 'nvidia-smi -q -d MEMORY'." : ""};
  }
}

VerbsOwner<ibv_mr> Rail::register_gpu_range(const MemParams& params, int access) const {
  Gpu& gpu = *params.gpu;
  const Range pages = params.range.widened_to(page_size());
  if (port_.facts.dmabuf && gpu.rdma().dmabuf) {
    try {
      const FileDescriptor dmabuf = gpu.export_dmabuf(pages);
      return GW_IBV_MAKE(ibv_reg_dmabuf_mr, ibv_dereg_mr, pd(), 0, pages.size, pages.begin(),
                         dmabuf.get(), access);
    } catch (const Error&) {
      if (!port_.facts.peermem) throw;
    }
  }
  return GW_IBV_MAKE(ibv_reg_mr_iova2, ibv_dereg_mr, pd(), pages.data, pages.size, pages.begin(),
                     access);
}

VerbsHandle::VerbsHandle(const MemParams& params, Rails rails)
    : MemHandle{params.range}, params_{params}, rails_{std::move(rails)} {
  for (const Rail* rail : rails_) on(*rail);
}

const ibv_mr* VerbsHandle::find(const Rail& rail) const {
  for (const OnRail* entry = first_; entry != nullptr; entry = entry->next) {
    if (entry->rail == &rail) return entry->mr.get();
  }
  return nullptr;
}

const ibv_mr& VerbsHandle::on(const Rail& rail) {
  if (const ibv_mr* known = find(rail)) return *known;
  const std::lock_guard lock{mutex_};
  if (const ibv_mr* known = find(rail)) return *known;
  first_ = &entries_.emplace_back(OnRail{&rail, rail.register_range(params_), first_});
  return *entries_.back().mr;
}

std::vector<std::byte> VerbsHandle::pack() const {
  VerbsKey key{id(), 0, {}, {}};
  for (const Rail* rail : rails_) {
    key.rails.at(key.count) = rail->index();
    key.rkeys.at(key.count++) = find(*rail)->rkey;
  }
  return {bytes_of(key).begin(), bytes_of(key).end()};
}

/// A handle that rkey_for can find.
class VerbsDomain::ListedHandle final : public VerbsHandle {
 public:
  ListedHandle(VerbsDomain& domain, const MemParams& params)
      : VerbsHandle{params, domain.serving(params)}, domain_{domain} {
    for (const Rail* rail : params.all_rails ? domain.ranked(params.gpu) : Rails{}) {
      if (domain.may_use(*rail, params)) on(*rail);
    }
    const std::lock_guard lock{domain_.handles_mutex_};
    domain_.handles_[id()] = this;
  }
  ~ListedHandle() override {
    const std::lock_guard lock{domain_.handles_mutex_};
    domain_.handles_.erase(id());
  }

 private:
  VerbsDomain& domain_;
};

VerbsDomain::VerbsDomain(const Settings& settings, size_t local_rank)
    : settings_{settings}, local_rank_{local_rank} {
  std::vector<Port> ports = find_ports(settings);
  ports.resize(std::min<size_t>(ports.size(), UINT8_MAX));
  require_usable(ports, settings);
  for (Port& port : ports) {
    const auto index = static_cast<uint8_t>(port_count());
    by_index_.push_back(port.facts.obstacle.empty() ? &rails_.emplace_back(std::move(port), index)
                                                    : nullptr);
  }
}

VerbsDomain::Choice& VerbsDomain::choice_for(Gpu* gpu) {
  const std::lock_guard lock{mutex_};
  if (gpu != nullptr) latest_gpu_ = gpu;
  Choice& choice = choices_[gpu];
  if (!choice.rails.empty()) return choice;
  std::map<Merit, Rails> by_merit;
  for (const Rail& rail : rails_) {
    const PortFacts& port = rail.port().facts;
    by_merit[{!port.compute, !port.compute && port.outclassed,
              gpu != nullptr ? distance_to_gpu(port.place, gpu->rdma().bus_id)
                             : distance_to_own_cpus(port.place)}]
        .push_back(&rail);
  }
  for (const auto& [merit, equals] : by_merit) {
    for (size_t i = 0; i < equals.size(); ++i) {
      choice.rails.push_back(equals[(local_rank_ + i) % equals.size()]);
      choice.merits.push_back(merit);
      if (merit != choice.merits.front() || i >= kMostRails) continue;
      const PortFacts& port = choice.rails.back()->port().facts;
      log(LogLevel::info, gpu != nullptr ? "GPU " + gpu->rdma().bus_id : "host memory", " uses ",
          port.name, " (", port.link, "; distance: ", text_of(std::get<Distance>(merit)), ")");
    }
  }
  return choice;
}

bool VerbsDomain::may_use(const Rail& rail, const MemParams& memory) {
  if (rail.down || !on_gpu(memory.kind)) return !rail.down;
  const Choice& choice = choice_for(memory.gpu);
  const std::lock_guard lock{mutex_};
  return !choice.without_gpudirect.contains(&rail);
}

Rails VerbsDomain::serving(const MemParams& memory) {
  const Choice& choice = choice_for(memory.gpu);
  Rails best;
  std::optional<Merit> merit;
  for (size_t i = 0; i < choice.rails.size() && best.size() < kMostRails; ++i) {
    if (merit.value_or(choice.merits[i]) != choice.merits[i] || !may_use(*choice.rails[i], memory))
      continue;
    merit = choice.merits[i];
    best.push_back(choice.rails[i]);
  }
  if (best.empty()) best.push_back(choice.rails.front());  // It fails in use, with the reason.
  return best;
}

std::unique_ptr<MemHandle> VerbsDomain::register_range(const MemParams& params) {
  return std::make_unique<ListedHandle>(*this, params);
}

std::optional<uint32_t> VerbsDomain::rkey_for(uint32_t handle, size_t rail_index) {
  const std::lock_guard lock{handles_mutex_};
  const auto found = handles_.find(handle);
  const Rail* wanted = rail(rail_index);
  std::optional<uint32_t> rkey;
  if (found != handles_.end() && wanted != nullptr && may_use(*wanted, found->second->params()))
    error_of([&] { rkey = found->second->on(*wanted).rkey; });
  return rkey;
}

std::string VerbsDomain::gpu_obstacle(Gpu* gpu) {
  const std::lock_guard lock{test_mutex_};
  if (!obstacles_.contains(gpu)) obstacles_[gpu] = find_obstacle(gpu);
  return obstacles_[gpu];
}

std::string VerbsDomain::obstacle_on(const Rail& rail, Gpu* gpu) const {
  const PortFacts& port = rail.port().facts;
  if (!port.peermem && !(port.dmabuf && (gpu == nullptr || gpu->rdma().dmabuf)))
    return cat("on ", port.name, ", ", kNoGpuRegistration);
  if (gpu == nullptr) return {};
  return gpudirect_obstacle(settings_, port.name, distance_to_gpu(port.place, gpu->rdma().bus_id),
                            [&](bool timed) { prove_gpudirect(rail, *gpu, timed); });
}

/// The nearest rails must all work. Other ones are for peers that those do not reach.
std::string VerbsDomain::find_obstacle(Gpu* gpu) {
  if (std::string obstacle = gpudirect_ruled_out(settings_, gpu); !obstacle.empty())
    return obstacle;
  const Rails nearest = serving({{}, GPUWIRE_MEMORY_PINNED, gpu});
  for (const Rail* rail : nearest) {
    if (std::string obstacle = obstacle_on(*rail, gpu); !obstacle.empty()) return obstacle;
  }
  Choice& choice = choice_for(gpu);
  size_t proven = nearest.size();
  for (const Rail* rail : gpu != nullptr ? choice.rails : Rails{}) {
    if (std::count(nearest.begin(), nearest.end(), rail) > 0) continue;
    if (rail->port().facts.compute && proven < 2 * kMostRails && obstacle_on(*rail, gpu).empty()) {
      ++proven;
      continue;
    }
    const std::lock_guard lock{mutex_};
    choice.without_gpudirect.insert(rail);
  }
  return {};
}

void VerbsDomain::check_port(const Rail& rail) const {
  rail.down = rail_count() > 1 && !rail.port().is_active();
}

std::optional<std::string> VerbsDomain::check_events(const Rail& rail) {
  const std::lock_guard lock{mutex_};
  ibv_context* context = rail.port().context.get();
  for (ibv_async_event event{}; verbs().ibv_get_async_event(context, &event) == 0;) {
    const ibv_event_type type = event.event_type;
    const std::string text =
        cat(verbs().ibv_event_type_str(type), ". Look for the HCA's own report in 'dmesg'.");
    if (type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
        type == IBV_EVENT_QP_ACCESS_ERR) {
      // The queue pair may be another worker's. It cannot be destroyed before the acknowledgement.
      *static_cast<std::atomic<bool>*>(event.element.qp->qp_context) = true;
    } else if (type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR ||
               type == IBV_EVENT_SRQ_ERR) {
      failed_.emplace(context, text);
    } else if (type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE) {
      if (type == IBV_EVENT_PORT_ERR) log(LogLevel::warn, rail.port().facts.name, ": ", text);
      for (const Rail& each : rails_) check_port(each);
    }
    verbs().ibv_ack_async_event(&event);
  }
  const auto found = failed_.find(context);
  if (found != failed_.end()) rail.down = rail_count() > 1;
  return found != failed_.end() ? std::optional{found->second} : std::nullopt;
}

}  // namespace gw
