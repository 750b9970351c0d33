// The code that CANN's build generates around an operator's kernel, as far as it takes time or touches
// memory.
#pragma once

#include "machine.h"

namespace twin {

// Whether that code calls matmul::clearWorkspace, which also sets a flag.
inline bool ClearsWorkspace(const Kernel& kernel) {
  return kernel.architecture == kA3.architecture && kernel.type >= KERNEL_TYPE_MIX_AIC_1_1;
}

// On the running core: that code, and then the kernel.
void RunWrapped();

}  // namespace twin
