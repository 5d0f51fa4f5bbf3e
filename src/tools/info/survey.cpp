// The hardware and software of one node.
#include "base/settings.hpp"
#include "tools/info/finding.hpp"
#include "transport/ucx/ucx.hpp"
#include "transport/verbs/verbs.hpp"

namespace gw::tools {
namespace {

const char* yes_no(bool value) { return value ? "yes" : "no"; }

Finding describe_gpu(int ordinal, const runtime::GpuFacts& gpu) {
  Finding finding{
      "gpu", cat(ordinal),
      cat(gpu.name, " at ", gpu.rdma.bus_id, "; GPUDirect RDMA: ", yes_no(gpu.rdma.supported),
          "; dma-buf: ", yes_no(gpu.rdma.dmabuf), "; MPS: ", yes_no(gpu.under_mps))};
  if (!gpu.rdma.supported) {
    finding.obstacle =
        "GPUDirect RDMA needs a data-centre or workstation GPU; this one will use pinned";
  }
  return finding;
}

Finding describe_port(const PortFacts& port, const std::vector<runtime::GpuFacts>& gpus) {
  Finding finding{"hca", port.name,
                  cat(port.link, "; dma-buf: ", yes_no(port.dmabuf),
                      "; nvidia-peermem: ", yes_no(port.peermem)),
                  port.obstacle};
  bool dmabuf_works = port.dmabuf;
  for (size_t i = 0; i < gpus.size(); ++i) {
    finding.text +=
        cat("; to GPU ", i, ": ", text_of(distance_to_gpu(port.place, gpus[i].rdma.bus_id)));
    dmabuf_works = dmabuf_works && gpus[i].rdma.dmabuf;
  }
  if (finding.obstacle.empty() && !dmabuf_works && !port.peermem)
    finding.obstacle = kNoGpuRegistration;
  return finding;
}

}  // namespace

Findings survey_node() {
  Findings findings{{"node", host_name(), mpi_version()}};
  findings.push_back(
      {"mpi", "CUDA support", mpi_supports_cuda() ? "yes" : "no; gpuwire does not need it"});

  std::vector<runtime::GpuFacts> gpus;
  for (int ordinal = 0; ordinal < runtime::gpu_count(); ++ordinal) {
    findings.push_back(describe_gpu(ordinal, gpus.emplace_back(runtime::gpu_facts(ordinal))));
  }
  if (gpus.empty()) {
    findings.push_back({"gpu", "none", runtime::why_no_gpu(),
                        "if the node has a GPU, check 'nvidia-smi' and CUDA_VISIBLE_DEVICES"});
  }

  const auto no_hca = error_of([&] {
    for (const PortFacts& port : survey_ports(parse_settings(process_environment()))) {
      findings.push_back(describe_port(port, gpus));
    }
  });
  if (no_hca) findings.push_back({"hca", "none", "", no_hca->what()});

  const std::string limit = locked_memory_hint();
  findings.push_back({"limit", "ulimit -l", limit.empty() ? "unlimited" : "limited",
                      limit.empty() ? "" : limit.substr(1)});

  const auto no_ucx = error_of([&] {
    const UcxFacts ucx = ucx_facts();
    findings.push_back({"ucx", ucx.version,
                        cat("CUDA support: ", yes_no(ucx.has_cuda),
                            "; GPUDirect RDMA: ", yes_no(ucx.gpudirect_obstacle.empty())),
                        ucx.gpudirect_obstacle.empty()
                            ? ""
                            : ucx.gpudirect_obstacle + ", or use the verbs transport"});
  });
  if (no_ucx) findings.push_back({"ucx", "none", "", no_ucx->what()});
  return findings;
}

}  // namespace gw::tools
