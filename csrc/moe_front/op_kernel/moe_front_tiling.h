#pragma once

#include "common/attn_residual_arguments.h"
#include "common/matmul_tiling.h"

namespace k3 {

// It fits one line of the scalar unit's cache.
struct MoeFrontTiling {
  // A token's sums must fit the buffer of one bfloat16 row: those of the latent, and the router's parts.
  static constexpr uint32_t kMaxSums = ResidualArguments::kMaxWidth / 2;
  static constexpr uint32_t kMaxTopK = 64;

  ResidualArguments residual;
  MatmulTiling router;  // hidden x experts
  MatmulTiling down;    // hidden x latent
  float scale;
  uint8_t topK;
  uint8_t renormalizes;
};

}  // namespace k3
