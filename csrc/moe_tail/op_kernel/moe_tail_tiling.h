// The tiling, and the sizes that host and kernel must agree on.
#pragma once

#include "common/matmul_tiling.h"

namespace k3 {
namespace tail {

// The floats that a vector core works on at a time. A latent must fit.
constexpr uint32_t kMaxRow = 4096;
// In the workspace, a token's scale follows its latent, in 512 bytes of its own: no cores queue to write
// them.
constexpr uint32_t kScaleBytes = 512;

struct Sizes {
  uint32_t tokens;
  float epsilon;
  uint16_t window;
  MatmulTiling up;
};

}  // namespace tail

// The same twice. Cores queue for addresses within 512 bytes, and the cubes must not wait behind the vectors.
struct MoeTailTiling {
  tail::Sizes cube;
  uint8_t gap[512];
  tail::Sizes vector;
};

}  // namespace k3
