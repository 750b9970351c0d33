#pragma once

#include "common/situ_arguments.h"

namespace k3 {
namespace expert_ffn {

// A tile's rows, two for each token, fill L0C with 128 columns of sums.
constexpr uint32_t kTileTokens = 128;
// How many steps pass before a cube needs what the vectors made. The workspace has a slot for each.
constexpr uint32_t kLag = 3;
// A block of 32 bytes holds this many int4. Both widths are multiples of it.
constexpr uint32_t kBlockInt4s = 64;
// K3's widths, which fill L1 and the UB.
constexpr uint32_t kMaxHidden = 3584;
constexpr uint32_t kMaxIntermediate = 3072;
// A vector core keeps the scales of this many tokens of a tile.
constexpr uint32_t kMaxTokensOfCore = 8;

// One of the two products. Its rows and its sums lie at these offsets in each slot of the workspace.
struct ProductTiling {
  int64_t rows;
  int64_t sums;
  uint32_t depth;
  uint32_t width;
  uint32_t firstCube;
  uint32_t cubes;
};

}  // namespace expert_ffn

struct ExpertFfnTiling {
  SituArguments situ;
  expert_ffn::ProductTiling gateUp;
  expert_ffn::ProductTiling down;
  int64_t experts;
  int64_t slotBytes;
};

}  // namespace k3
