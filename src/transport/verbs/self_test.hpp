#pragma once

#include "transport/verbs/rail.hpp"

namespace gw {

/// No attribute proves that PCIe really carries writes between an HCA and a GPU, so this moves a
/// pattern into GPU memory and another out of it. Throws, with the likely cure, if either fails.
void prove_gpudirect(const Port& port, Gpu& gpu);

}  // namespace gw
