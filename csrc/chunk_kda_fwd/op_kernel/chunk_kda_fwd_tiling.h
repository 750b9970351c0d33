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
// Each cube core scans up to this many units in turn, which hide each other's round trips to the vector
// cores.
constexpr uint32_t kMaxScans = 3;

constexpr uint32_t kWideRow = kKeyDim * 2;   // bytes in a bfloat16 row of K channels
constexpr uint32_t kNarrowRow = kChunk * 2;  // and of a chunk's tokens

// A pack is all that the scan needs of one chunk of one head. Byte offsets:
constexpr uint32_t kPackKeys = 0;                                 // bfloat16 [64, K], decayed from the start
constexpr uint32_t kPackQueries = kPackKeys + kChunk * kWideRow;  // the same
constexpr uint32_t kPackZ = kPackQueries + kChunk * kWideRow;     // high and low parts of [64, K]
constexpr uint32_t kPackP = kPackZ + 2 * kChunk * kWideRow;       // bfloat16 [64, 64]
constexpr uint32_t kPackDecay = kPackP + kChunk * kNarrowRow;     // float32 [K], over the whole chunk
constexpr uint32_t kPackValues = kPackDecay + kKeyDim * 4;        // bfloat16 [64, V]

// Each vector core has two staging buffers, in which it exchanges a chunk's matrices with its cube core.
constexpr uint32_t kLeftRows = 2 * kChunk;                             // per block, 16 queries then 16 keys
constexpr uint32_t kRightRows = kBlock * kBlocks * (kBlocks + 1) / 2;  // per block, the keys up to its end
constexpr uint32_t kStagingOperands = 0;                               // bfloat16 [left + right, K]
constexpr uint32_t kStagingScores = (kLeftRows + kRightRows) * kWideRow;  // float32 [left, 64]
constexpr uint32_t kStagingSolved =
    kStagingScores + kLeftRows * kChunk * 4;  // high and low parts of [W^T; Aqk]
constexpr uint32_t kStagingAkk = kStagingSolved + 4 * kChunk * kNarrowRow;  // and of Akk
constexpr uint32_t kStagingBytes = kStagingAkk + 2 * kChunk * kNarrowRow;

// What a cube core shares with its two vector cores.
constexpr uint32_t kScanState = 0;                     // bfloat16 [width, K]
constexpr uint32_t kScanDelta = kMaxWidth * kWideRow;  // float32 [width, K]
constexpr uint32_t kScanBytes = kScanDelta + kMaxWidth * kKeyDim * 4;
constexpr uint32_t kCoreMinusIdentity = 0;  // bfloat16 [64, 64]
constexpr uint32_t kCoreStaging = kChunk * kNarrowRow;
constexpr uint32_t kCoreScans = kCoreStaging + 4 * kStagingBytes;
constexpr uint32_t kCoreBytes = kCoreScans + kMaxScans * kScanBytes;

}  // namespace chunk

// The workspace holds each core's part, then a window's packs, then two float32 states of all heads.
struct ChunkKdaFwdTiling {
  KdaArguments kda;
  int64_t windowChunks;
  int64_t packBytes;
  int64_t packsOffset;
  int64_t carryOffset;
  TokenLayout outputGate;
  SlotInputs given;
  int32_t hasNorm;
  float normEpsilon;
};

}  // namespace k3
