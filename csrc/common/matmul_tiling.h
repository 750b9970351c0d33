// How a product of tokens with a weight is shared out to the cube cores. Host and kernel both include this.
#pragma once

#include <cstdint>

namespace k3 {

// How a weight lies in memory. K is the depth of the product, and N its width.
enum class WeightLayout : uint8_t {
  kNz,            // [K, N] in FRACTAL_NZ: what pack_nz gives, and how vllm-ascend keeps int8 weights
  kNd,            // [K, N], row by row
  kTransposedNd,  // [N, K], row by row, as torch's Linear keeps it. Only bfloat16
  kTransposedNz,  // [N, K] in FRACTAL_NZ, as with vllm-ascend's weight_nz_mode 2. Only bfloat16
};

// The depth comes in parts, each with sums of its own: shares of one sum (split K), or a batch's matrices.
// Tile i goes to cube firstCube + i % cubes. The fields are narrow, since all cores queue for a tiling.
struct MatmulTiling {
  static constexpr uint32_t kMaxTileRows = 128;
  static constexpr uint32_t kMaxTileColumns = 768;
  // A tile takes all of A3's L0C: smaller ones would overlap their stores, but ask more of L2 than it gives.
  static constexpr uint32_t kSumBytes = 128 * 1024;
  static constexpr uint32_t kOperandBytes = 32 * 1024;
  // L1 holds the operands of this many steps, if their bytes fit.
  static constexpr uint32_t kMaxSteps = 6;
  static constexpr uint32_t kStepsBytes = 512 * 1024;

  uint16_t depth;
  uint16_t width;
  uint16_t partDepth;
  uint16_t stepDepth;  // what L1 takes at a time
  uint16_t parts : 12;
  uint16_t elementBytes : 2;  // 1 for int8, and 2 for bfloat16
  WeightLayout layout : 2;
  uint16_t tileColumns : 10;
  uint16_t cubes : 6;
  uint8_t tileRows;
  uint8_t firstCube;
};

}  // namespace k3
