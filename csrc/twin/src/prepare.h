// The two halves of a call's first phase. Between them a kernel can be compiled for the call's dtypes.
#pragma once

#include "chip.h"
#include "twin/executor.h"

namespace twin {

// CANN's rule: RecurrentKdaK3 runs the function recurrent_kda_k3.
std::string KernelName(const std::string& type);

// Checks the executor's node against its definition, and tiles it.
aclnnStatus Tile(const Package& package, const Chip& chip, aclOpExecutor& executor);
// Chooses the kernel's branch and cores by the tiling key.
aclnnStatus Bind(const Package& package, const std::string& name, aclOpExecutor& executor);

}  // namespace twin
