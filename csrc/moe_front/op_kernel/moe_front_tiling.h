#pragma once

#include "common/attn_residual_arguments.h"
#include "common/matmul_tiling.h"

namespace k3 {
namespace front {

// It fits one line of the scalar unit's cache.
struct Tiling {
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

}  // namespace front

// The same twice. Cores queue for addresses within 512 bytes, and the cubes must not wait behind the vectors.
struct MoeFrontTiling {
  front::Tiling cube;
  uint8_t gap[512];
  front::Tiling vector;
};

}  // namespace k3
