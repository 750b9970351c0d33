// Finds the tiles of a product for common/matmul.h.
#pragma once

#include "common/host/operands.h"
#include "common/matmul_tiling.h"

namespace k3 {

// No depth or width is larger, and no stride between tokens: a load into L1 steps over rows with 16 bits.
constexpr int64_t kMaxMatmulSize = UINT16_MAX;

// The depth is whole blocks of 32 bytes. So is the width, unless the weight is transposed.
struct MatmulShape {
  int64_t tokens;
  int64_t depth;
  int64_t width;
  int64_t elementBytes;
  WeightLayout layout;
};

namespace matmul {

constexpr int64_t kFractalRows = 16;
constexpr int64_t kBlockBytes = 32;
// Rows load fastest in whole lines of L2, and a shorter row costs as much as one of three lines.
constexpr int64_t kLineBytes = 128;
constexpr int64_t kShortestRowBytes = 3 * kLineBytes;
// Cubes queue for the same tokens in pieces of this size, so two steps should not share one.
constexpr int64_t kQueueBytes = 512;
// One step is multiplied while the next two load.
constexpr int64_t kLeastSteps = 3;

inline int64_t RoundUp(int64_t a, int64_t unit) { return DivideUp(a, unit) * unit; }

// Short steps keep L1 fuller and end sooner after their last byte, but short rows cost more.
inline int64_t StepBytes(const MatmulTiling& t) {
  const int64_t rows = t.tileRows, columns = t.tileColumns;
  const bool rowsAreFew = rows == kFractalRows && t.layout != WeightLayout::kTransposedNd;
  const int64_t shortest = rowsAreFew ? kLineBytes : kShortestRowBytes;
  const auto fitting = [&](int64_t steps) { return MatmulTiling::kStepsBytes / steps / (rows + columns); };
  const int64_t bytes = std::min(std::max(fitting(MatmulTiling::kMaxSteps), shortest), fitting(kLeastSteps));
  return bytes - bytes % (bytes >= kQueueBytes  ? kQueueBytes
                          : bytes >= kLineBytes ? kLineBytes
                                                : kBlockBytes);
}

// A cube's time goes with the bytes that it moves. Each sum is written and read again, and the
// last ones while nothing else happens, so they count double.
inline int64_t BytesOfBusiestCube(const MatmulTiling& t, int64_t tokens) {
  const int64_t tiles = DivideUp(tokens, t.tileRows) * DivideUp(t.width, t.tileColumns) * t.parts;
  const int64_t stepBytes = t.stepDepth * t.elementBytes, rowBytes = t.tileColumns * t.elementBytes;
  const int64_t dense = t.partDepth * t.elementBytes;
  const int64_t inRows = dense * std::max(stepBytes, kShortestRowBytes) / stepBytes;
  const int64_t weights = t.layout == WeightLayout::kNd ? t.partDepth * std::max(rowBytes, kShortestRowBytes)
                          : t.layout == WeightLayout::kTransposedNd ? t.tileColumns * inRows
                                                                    : t.tileColumns * dense;
  return DivideUp(tiles, t.cubes) * (weights + t.tileRows * (inRows + 4 * t.tileColumns * sizeof(float)));
}

}  // namespace matmul

// How many cubes to launch for products of `tokens` tokens. With few, the memory sets the pace, and on A3 a
// dozen cubes can take all that it gives. Each further core only lengthens the launch, and the queues.
inline int64_t CubesToLaunch(const platform_ascendc::PlatformAscendC& platform, int64_t tokens) {
  const int64_t all = platform.GetCoreNumAic();
  const bool isA3 = platform.GetCurNpuArch() == NpuArch::DAV_2201;
  const int64_t enough = tokens <= 16 ? 12 : tokens <= 64 ? 16 : all;
  return isA3 ? std::min(all, enough) : all;
}

// For the first `cubes` cubes. `parts` may come out fewer, where the depth is too small for so many.
inline MatmulTiling TileMatmul(const MatmulShape& shape, int64_t cubes, int64_t parts = 1) {
  const int64_t unit = matmul::kBlockBytes / shape.elementBytes;
  MatmulTiling t{};
  t.depth = shape.depth;
  t.width = shape.width;
  t.elementBytes = shape.elementBytes;
  t.layout = shape.layout;
  t.cubes = cubes;
  t.partDepth = matmul::RoundUp(DivideUp(shape.depth, parts), unit);
  t.parts = DivideUp(shape.depth, t.partDepth);
  const int64_t rows = DivideUp(shape.tokens, DivideUp(shape.tokens, MatmulTiling::kMaxTileRows));
  t.tileRows = matmul::RoundUp(rows, matmul::kFractalRows);

  const int64_t widest =
      std::min<int64_t>({matmul::RoundUp(shape.width, unit), MatmulTiling::kSumBytes / (t.tileRows * 4),
                         MatmulTiling::kMaxTileColumns});
  MatmulTiling best{};
  for (t.tileColumns = unit; t.tileColumns <= widest; t.tileColumns += unit) {
    t.stepDepth = matmul::StepBytes(t) / t.elementBytes;
    if (!best.cubes ||
        matmul::BytesOfBusiestCube(t, shape.tokens) <= matmul::BytesOfBusiestCube(best, shape.tokens))
      best = t;
  }
  return best;
}

// With few tokens, cubes that share the depth read less of them, and the weight divides more evenly.
inline MatmulTiling TileSplitK(const MatmulShape& shape, int64_t cubes, int64_t mostParts) {
  MatmulTiling best = TileMatmul(shape, cubes);
  for (int64_t parts = 2; parts <= mostParts; ++parts) {
    const MatmulTiling t = TileMatmul(shape, cubes, parts);
    if (matmul::BytesOfBusiestCube(t, shape.tokens) < matmul::BytesOfBusiestCube(best, shape.tokens))
      best = t;
  }
  return best;
}

}  // namespace k3
