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

// A pack is what the scan needs of one chunk of one head, besides V. Long rows load faster, so its bfloat16
// matrices of 64 rows lie side by side. Byte offsets:
constexpr uint32_t kPackQueries = 0;
constexpr uint32_t kPackKeys = kPackQueries + kWideRow;
constexpr uint32_t kPackZ = kPackKeys + kWideRow;   // the high part, then the low part
constexpr uint32_t kPackP = kPackZ + 2 * kWideRow;  // transposed
constexpr uint32_t kPackRow = kPackP + kNarrowRow;
// Below them, the decay over the chunk: eight diagonal matrices of 16 x 16, high parts and then low parts.
constexpr uint32_t kPackDecay = kChunk * kPackRow;
constexpr uint32_t kPackBytes = kPackDecay + kBlock * 2 * kWideRow;

// Each vector core has two staging buffers, in which it exchanges a chunk's matrices with its cube core.
constexpr uint32_t kLeftRows = 2 * kChunk;                                // per block, 16 queries and 16 keys
constexpr uint32_t kRightRows = kBlock * kBlocks * (kBlocks + 1) / 2;     // per block, the keys up to its end
constexpr uint32_t kStagingOperands = 0;                                  // bfloat16 [left + right, K]
constexpr uint32_t kStagingScores = (kLeftRows + kRightRows) * kWideRow;  // float32 [left, 64], or transposed
// W^T, Aqk and Akk, each with its high and low parts side by side.
constexpr uint32_t kStagingSolved = kStagingScores + kLeftRows * kChunk * 4;
constexpr uint32_t kSplitSquareBytes = kChunk * 2 * kNarrowRow;
constexpr uint32_t kStagingBytes = kStagingSolved + 3 * kSplitSquareBytes;

// What a cube core shares with its two vector cores.
constexpr uint32_t kCoreIdentities = 0;  // bfloat16 [64, 64], then its last 16 rows as float32
constexpr uint32_t kCoreStaging = kChunk * kNarrowRow + kBlock * kChunk * 4;
constexpr uint32_t kCoreBytes = kCoreStaging + 4 * kStagingBytes;

}  // namespace chunk

// The workspace holds each core's part, then a ring of packs, then two float32 states of a group.
struct ChunkKdaFwdTiling {
  KdaArguments kda;
  TokenLayout outputGate;
  int64_t packsOffset;
  int64_t carryOffset;
  int32_t groupHeads;  // A window holds chunks of this many heads.
  int32_t windowChunks;
  int32_t ringSteps;  // The ring holds the packs of this many steps.
  SlotInputs given;
  int32_t hasNorm;
  float normEpsilon;
};

}  // namespace k3
