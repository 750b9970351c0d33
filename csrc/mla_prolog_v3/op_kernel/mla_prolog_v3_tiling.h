// The tiling, and the buffer sizes that host and kernel must agree on.
#pragma once

#include "common/matmul_tiling.h"

namespace k3 {
namespace prolog {

// The floats that a vector core works on at a time. A latent must fit.
constexpr uint32_t kMaxRow = 4096;
// Half of a rotated head fits one repeat.
constexpr uint32_t kMaxRopeDim = 128;
// The parts of a down projection's sums must fit this many rows.
constexpr uint32_t kRowsOfSums = 3;
// Enough tiles for every core, and sums that still fit L2.
constexpr uint32_t kMaxWindow = 1024;
// Of a window, for each vector core.
constexpr uint32_t kMaxOwnTokens = 256;
// The workspace holds a multiple of this many tokens, so that each of its parts starts on 512 bytes.
constexpr uint32_t kWindowUnit = 16;
// The bytes between two tokens' scales there. Cores would queue to write closer ones.
constexpr uint32_t kScaleStride = 512;

struct ProductsTiling {
  uint32_t tokens;
  uint16_t tokenStride;
  uint16_t window : 15;
  uint16_t packsQuery : 1;  // whether each head's RoPE part follows its absorbed one, in one tensor
  MatmulTiling downQ;
  MatmulTiling downKv;
  MatmulTiling up;
  MatmulTiling absorb;
};
static_assert(sizeof(ProductsTiling) <= 64, "a cube reads it as one line of its cache");

// In elements. A chunk is 16 values of one token.
struct CacheStrides {
  int64_t page;
  int64_t token;
  int64_t chunk;
};

struct StagesTiling {
  ProductsTiling products;
  int64_t pages;
  int64_t pageSize;
  CacheStrides kvCache;
  CacheStrides krCache;
  uint32_t hidden;
  uint32_t qRank;
  uint32_t kvRank;
  uint32_t heads;
  uint32_t nopeDim;
  uint32_t ropeDim;
  int32_t slotsAreInt64;
  int32_t hasRope;
  int32_t hasSmoothing;
  float qEpsilon;
  float kvEpsilon;
  float qScale;
  float kvScale;
};

}  // namespace prolog

// Cores queue for addresses within 512 bytes of each other, and the cubes must not wait behind the vectors.
struct MlaPrologV3Tiling {
  prolog::ProductsTiling cube;
  uint8_t gap[512];
  prolog::StagesTiling vector;
};

}  // namespace k3
