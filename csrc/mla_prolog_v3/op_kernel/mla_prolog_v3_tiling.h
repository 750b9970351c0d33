// The tiling, and the buffer sizes that host and kernel must agree on.
#pragma once

#include <cstdint>

namespace k3 {
namespace prolog {

// The floats that a vector core works on at a time. A latent must fit.
constexpr uint32_t kMaxRow = 4096;
// Half of a rotated head fits one repeat.
constexpr uint32_t kMaxRopeDim = 128;
constexpr uint32_t kMaxSplits = 4;

constexpr uint32_t kWeightSlotBytes = 96 * 1024;
constexpr uint32_t kTokenSlotBytes = 64 * 1024;
constexpr uint32_t kOperandBytes = 32 * 1024;
constexpr uint32_t kSumBytes = 128 * 1024;

// A product of tokens with a weight [depth, width], and how it is tiled. The weight's rows come in parts,
// each with sums of its own: the heads of the absorption, or shares of the down projection's depth.
struct MatmulTiling {
  uint32_t depth;
  uint32_t width;
  uint32_t elementBytes;
  uint32_t parts;
  uint32_t partDepth;
  uint32_t tileRows;
  uint32_t tileColumns;
  uint32_t stepDepth;  // what L1 takes at a time
  uint32_t cubeDepth;  // and L0
};

// In elements. A chunk is 16 values of one token.
struct CacheStrides {
  int64_t page;
  int64_t token;
  int64_t chunk;
};

}  // namespace prolog

// The workspace holds a window's bfloat16 queries, their int32 sums if the weight is int8, and the sums of
// the down projection for two windows.
struct MlaPrologV3Tiling {
  int64_t tokens;
  int64_t tokenStride;
  int64_t pages;
  int64_t pageSize;
  prolog::CacheStrides kvCache;
  prolog::CacheStrides krCache;
  int64_t querySumsOffset;
  int64_t latentSumsOffset;
  prolog::MatmulTiling down;
  prolog::MatmulTiling up;
  prolog::MatmulTiling absorb;
  uint32_t window;
  uint32_t qRank;
  uint32_t kvRank;
  uint32_t heads;
  uint32_t nopeDim;
  uint32_t ropeDim;
  int32_t hasRope;
  int32_t hasSmoothing;
  float qEpsilon;
  float kvEpsilon;
  float qScale;
  float kvScale;
};

}  // namespace k3
