#pragma once

#include "common/matmul_tiling.h"

namespace k3 {
namespace front {

// The hidden width is a multiple of kHiddenUnit.
constexpr uint32_t kHiddenUnit = 128, kMaxHidden = 7168;
// A token's sums must fit the buffer of one bfloat16 row: those of an int8 latent, and the router's parts.
constexpr uint32_t kMaxSums = kMaxHidden / 2;
constexpr uint32_t kMaxTopK = 64;
// Of the attention residual, with the running sum.
constexpr uint32_t kMaxEntries = 16;

}  // namespace front

// It fits one line of the scalar unit's cache.
struct MoeFrontTiling {
  MatmulTiling router;  // hidden x experts
  MatmulTiling down;    // hidden x latent
  uint32_t tokens;
  float epsilon;
  float outEpsilon;
  float scale;
  uint8_t bankEntries;
  uint8_t blocks;
  uint8_t topK;
  uint8_t hasDelta;
  uint8_t renormalizes;
};

}  // namespace k3
