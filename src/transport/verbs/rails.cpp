#include "transport/verbs/rails.hpp"

#include "transport/verbs/self_test.hpp"

namespace gw {

Rails::Rails(const Settings& settings, size_t local_rank)
    : settings_{settings},
      local_rank_{local_rank},
      ports_{usable_ports(settings)},
      rails_(ports_.size()) {
  // If a rank cannot make queues at all, every rank should know before the first message.
  const Rail trial{ports_.front()};
}

Rail& Rails::at(size_t index) {
  if (!rails_.at(index)) rails_[index] = std::make_unique<Rail>(ports_[index]);
  return *rails_[index];
}

const std::vector<size_t>& Rails::serving(Gpu* gpu) {
  std::vector<size_t>& choice = choices_[gpu];
  if (!choice.empty()) return choice;
  std::vector<Distance> distances(ports_.size(), Distance::unknown);
  for (size_t i = 0; gpu != nullptr && settings_.hcas.empty() && i < ports_.size(); ++i) {
    distances[i] = distance_to_gpu(ports_[i].facts.place, gpu->rdma().bus_id);
  }
  choice = nearest(distances, local_rank_, kMostPerGpu);
  for (const size_t i : choice) {
    log(LogLevel::info, gpu != nullptr ? "GPU " + gpu->rdma().bus_id : "host memory", " uses ",
        ports_[i].facts.name, " (", ports_[i].facts.link, "; distance: ", text_of(distances[i]),
        ")");
  }
  return choice;
}

std::string Rails::gpudirect_obstacle(Gpu* gpu) {
  if (gpu != nullptr && !gpu->rdma().supported) return "this GPU does not support it";
  for (const size_t index : serving(gpu)) {
    const Port& port = ports_[index];
    const std::string& name = port.facts.name;
    if (!port.facts.peermem && !(port.facts.dmabuf && (gpu == nullptr || gpu->rdma().dmabuf))) {
      return cat("on ", name, ", ", kNoGpuRegistration);
    }
    if (gpu == nullptr) continue;
    if (settings_.path != GPUWIRE_PATH_RDMA &&
        distance_to_gpu(port.facts.place, gpu->rdma().bus_id) == Distance::sockets) {
      return cat(name,
                 " is on another CPU socket than the GPU, where pinned chunks are usually "
                 "faster. Set GPUWIRE_PATH=rdma to use it all the same");
    }
    if (const auto error = error_of([&] { prove_gpudirect(port, *gpu); })) {
      const std::string_view text = error->what();
      return cat("the self-test with ", name,
                 " failed: ", text.substr(0, text.find_last_not_of('.') + 1));
    }
  }
  return {};
}

}  // namespace gw
