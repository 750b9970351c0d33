// Finds the best tiles of a matmul for the cube cores.
#pragma once

#include "common/host/operands.h"
#include "mla_prolog_v3/op_kernel/mla_prolog_v3_tiling.h"

namespace k3 {
namespace prolog {

constexpr int64_t kFractalRows = 16;
constexpr int64_t kFractalRowBytes = 32;
constexpr int64_t kMaxTileRows = 128;
// Rows of tokens load fastest in multiples of this.
constexpr int64_t kLineBytes = 512;

inline int64_t RoundUp(int64_t a, int64_t unit) { return DivideUp(a, unit) * unit; }

// A cube's time goes with the bytes that it moves. Each sum is written, and read again.
inline int64_t BytesOfBusiestCore(const MatmulTiling& tiling, int64_t tokens, int64_t cores) {
  const int64_t tiles =
      DivideUp(tokens, tiling.tileRows) * DivideUp(tiling.width, tiling.tileColumns) * tiling.parts;
  const int64_t operands =
      int64_t{tiling.partDepth} * (tiling.tileColumns + tiling.tileRows) * tiling.elementBytes;
  return DivideUp(tiles, cores) * (operands + 2 * tiling.tileRows * tiling.tileColumns * sizeof(float));
}

// `parts` may come out fewer, where the depth is too small for so many.
inline MatmulTiling BestTiling(int64_t tokens, uint32_t depth, uint32_t width, uint32_t elementBytes,
                               int64_t parts, int64_t cores) {
  const uint32_t unit = kFractalRowBytes / elementBytes;
  MatmulTiling tiling{depth, width, elementBytes, 0, 0, 0, unit, 0, 0};
  tiling.partDepth = RoundUp(DivideUp(depth, parts), unit);
  tiling.parts = DivideUp(depth, tiling.partDepth);
  tiling.tileRows = RoundUp(DivideUp(tokens, DivideUp(tokens, kMaxTileRows)), kFractalRows);

  const uint32_t widest =
      std::min<int64_t>({width, kSumBytes / (tiling.tileRows * 4), kOperandBytes / kFractalRowBytes});
  for (MatmulTiling wider = tiling; wider.tileColumns <= widest; wider.tileColumns += unit) {
    if (BytesOfBusiestCore(wider, tokens, cores) <= BytesOfBusiestCore(tiling, tokens, cores)) tiling = wider;
  }

  const int64_t stepBytes =
      std::min(kWeightSlotBytes / tiling.tileColumns, kTokenSlotBytes / tiling.tileRows);
  const int64_t stepUnit = stepBytes < kLineBytes ? kFractalRowBytes : kLineBytes;
  tiling.stepDepth = stepBytes / stepUnit * stepUnit / elementBytes;
  const int64_t deepest =
      kOperandBytes / std::max(tiling.tileRows, tiling.tileColumns) / kFractalRowBytes * unit;
  tiling.cubeDepth = RoundUp(DivideUp(tiling.stepDepth, DivideUp(tiling.stepDepth, deepest)), unit);
  return tiling;
}

// With few tokens, cores that share the depth read less of them, and the weight divides more evenly.
inline MatmulTiling BestSplitKTiling(int64_t tokens, uint32_t depth, uint32_t width, uint32_t elementBytes,
                                     int64_t cores) {
  MatmulTiling best = BestTiling(tokens, depth, width, elementBytes, 1, cores);
  for (int64_t parts = 2; parts <= kMaxSplits; ++parts) {
    const MatmulTiling tiling = BestTiling(tokens, depth, width, elementBytes, parts, cores);
    if (BytesOfBusiestCore(tiling, tokens, cores) < BytesOfBusiestCore(best, tokens, cores)) best = tiling;
  }
  return best;
}

}  // namespace prolog
}  // namespace k3
