// The tiling, and the buffer sizes that host and kernel must agree on.
#pragma once

#include "common/matmul_tiling.h"

namespace k3 {
namespace prolog {

// The floats that a vector core works on at a time. A latent must fit.
constexpr uint32_t kMaxRow = 4096;
// Half of a rotated head fits one repeat.
constexpr uint32_t kMaxRopeDim = 128;
constexpr uint32_t kMaxSplits = 4;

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
  MatmulTiling down;
  MatmulTiling up;
  MatmulTiling absorb;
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
