#pragma once

#include "common/matmul_tiling.h"
#include "kda_decode/op_kernel/kda_decode_tiling.h"

namespace k3 {
namespace sublayer {

constexpr uint32_t kMaxTokens = 256;
constexpr uint32_t kMaxHidden = 8192;
constexpr uint32_t kMaxLocalHeads = 128;
constexpr uint32_t kMaxGroups = 3;
// Of a product's depth.
constexpr uint32_t kMaxSplits = 8;

// The projections that have a column for each channel of each head, in their order in the workspace.
enum Projection : uint32_t { kQ, kK, kV, kOutputGate, kGate, kProjections };

// Where each tensor begins in the workspace, in bytes. The int8 tokens, [T, hidden], come first.
struct WorkspacePlan {
  uint32_t tokenScales;  // float32 [T, 8], each a block of one value
  uint32_t lowRankSums;  // float32 [T, splits, 128 + H]
  uint32_t lowRank;      // bfloat16 [T, lowRankStride]: f_a x, and then beta
  uint32_t sums;         // for each group, of q, k, v and the output gate: 32 bits [T, splits, its channels]
  uint32_t projected;    // bfloat16 [T, kProjections, H, 128]
  uint32_t attended;     // bfloat16 [T, H, 128]
  uint32_t decode;
};

// All that a cube core reads.
struct Products {
  MatmulTiling lowRank;     // x [f_a, b]
  MatmulTiling qkv;         // x times a group's columns of q, of k or of v
  MatmulTiling outputGate;  // and of g
  MatmulTiling gate;        // (f_a x) f_b
  MatmulTiling out;
  uint16_t tokens;
  uint16_t groups;
  uint16_t lowRankStride;
  WorkspacePlan workspace;
};

struct VectorTiling {
  Products products;
  KdaDecodeTiling decode;
};

}  // namespace sublayer

// Cores queue for addresses within 512 bytes, and the cubes must not wait behind the vectors.
struct KdaSublayerTiling {
  sublayer::Products cube;
  uint8_t gap[512];
  sublayer::VectorTiling vector;
};

}  // namespace k3
