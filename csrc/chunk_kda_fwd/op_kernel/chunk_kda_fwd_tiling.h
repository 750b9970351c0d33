// The tiling, and the sizes in the workspace that host and kernel must agree on.
#pragma once

#include "common/kda_arguments.h"

namespace k3 {
namespace chunk {

constexpr uint32_t kChunk = 64;
// Over a block, the bounded gate decays by no more than e^-80.
constexpr uint32_t kBlock = 16;
constexpr uint32_t kBlocks = kChunk / kBlock;
// The scan takes from kMinWidth to kMaxWidth value channels at a time.
constexpr uint32_t kMinWidth = 32;
constexpr uint32_t kMaxWidth = 128;

constexpr uint32_t kWideRow = kKeyDim * 2;   // bytes in a bfloat16 row of K channels
constexpr uint32_t kNarrowRow = kChunk * 2;  // and of a chunk's tokens

// A pack is what the scan needs of one chunk of one head, besides V. All of it is bfloat16. Byte offsets:
constexpr uint32_t kPackQueries = 0;
constexpr uint32_t kPackKeys = kPackQueries + kChunk * kWideRow;
constexpr uint32_t kPackZ = kPackKeys + kChunk * kWideRow;   // the high part, then the low part
constexpr uint32_t kPackP = kPackZ + 2 * kChunk * kWideRow;  // transposed
// The decay over the chunk: eight diagonal matrices of 16 x 16, high parts and then low parts.
constexpr uint32_t kPackDecay = kPackP + kChunk * kNarrowRow;
constexpr uint32_t kPackBytes = kPackDecay + kBlock * 2 * kWideRow;

// Each vector core has two staging buffers, in which it exchanges a chunk's matrices with its cube core.
constexpr uint32_t kLeftRows = 2 * kChunk;                             // per block, 16 queries and 16 keys
constexpr uint32_t kRightRows = kBlock * kBlocks * (kBlocks + 1) / 2;  // per block, the keys up to its end
constexpr uint32_t kStagingOperands = 0;                               // bfloat16 [left + right, K]
constexpr uint32_t kStagingScores =
    (kLeftRows + kRightRows) * kWideRow;  // float32 [left, 64] as NZ, or transposed
// Two NZ matrices, each in two parts: Akk with the blocks of W on its diagonal, and Aqk.
constexpr uint32_t kStagingSolved = kStagingScores + kLeftRows * kChunk * 4;
constexpr uint32_t kSplitSquareBytes = kChunk * 2 * kNarrowRow;
constexpr uint32_t kStagingBytes = kStagingSolved + 2 * kSplitSquareBytes;

// What a cube core shares with its two vector cores.
constexpr uint32_t kCoreIdentities = 0;  // bfloat16 [64, 64], then its last 16 rows as float32
constexpr uint32_t kCoreStaging = kChunk * kNarrowRow + kBlock * kChunk * 4;
constexpr uint32_t kCoreBytes = kCoreStaging + 4 * kStagingBytes;

// A cube core's scan may be this many steps behind the preparation.
constexpr int32_t kScanLag = 4;
// The packs form a ring of this many steps. The news that a step is scanned takes up to five more to reach
// the vector cores, so with a shorter ring the cores would wait for each other for ever.
constexpr int32_t kRingSteps = kScanLag + 5;

}  // namespace chunk

// The workspace holds each core's part, then the ring of packs.
struct ChunkKdaFwdTiling {
  KdaArguments kda;
  TokenLayout outputGate;
  PoolArguments convPool;  // It has no slots if there is no convolution.
  int32_t groupHeads;      // The kernel goes through the batch once for each group of this many heads.
  SlotInputs given;
  int32_t hasNorm;
  float normEpsilon;
};

}  // namespace k3
