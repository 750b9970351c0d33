// Where things lie in the workspace, and the flags that say when they are there.
#pragma once

#include "chunk_kda_fwd_tiling.h"
#include "common/flags.h"
#include "common/global.h"

namespace k3 {
namespace chunk {

constexpr uint16_t kIdentitiesReady = 0;
constexpr uint16_t kOperandsReady = 1;
constexpr uint16_t kScoresReady = 2;
constexpr uint16_t kSolved = 3;
constexpr uint16_t kStepScanned = 4;
constexpr uint16_t kOperandsUsed = 5;
constexpr uint16_t kCubesMeet = 6;  // and the next one

constexpr uint32_t kTileFloats = kChunk * kKeyDim;
constexpr uint32_t kSquareFloats = kChunk * kChunk;
// A block of Aqk and the same of Akk.
constexpr uint32_t kScorePairBytes = 2 * kBlock * kBlock * sizeof(float);
// The solved squares, in their order.
constexpr uint32_t kW = 0, kAqk = 1;

// D falls to e^-80 within a block, where small entries of q D would underflow. So under a bounded gate it is
// kept 2^40 times too large.
constexpr float kLift = 1099511627776.0f;

// A5 prepares K3's inputs in its registers, and there it also solves for P and Z without the cube.
__aicore__ inline bool UsesRegisters(const GateArguments& gate) {
  return K3_VECTOR_REGISTERS && gate.form == kGateBounded && gate.layout.elementBytes == sizeof(bfloat16_t);
}

__aicore__ inline GmRows Matrix(const Bytes& data, uint32_t rows, uint32_t rowBytes) {
  return {data, rows, rowBytes, rowBytes};
}

// Long rows load faster, so the vector cores write a pack's matrices side by side. The cube writes NZ.
__aicore__ inline GmRows InPack(const Bytes& pack, uint32_t first, uint32_t end, uint32_t rows = kChunk) {
  return Matrix(pack[first], rows, (end - first) / rows);
}
__aicore__ inline GmRows QueriesAndKeysOf(const Bytes& pack) { return InPack(pack, kPackQueries, kPackZ); }
__aicore__ inline GmRows EndKeysOf(const Bytes& pack) { return InPack(pack, kPackZ, kPackP); }
__aicore__ inline GmRows SolvedOf(const Bytes& pack) { return InPack(pack, kPackZ, kPackDecay); }
__aicore__ inline GmRows DecayOf(const Bytes& pack) { return InPack(pack, kPackDecay, kPackBytes, kBlock); }
// The first or the second of two matrices that lie side by side.
__aicore__ inline GmRows Half(const GmRows& both, uint32_t half) {
  return {both.data[half * both.bytes / 2], both.count, both.bytes / 2, both.stride};
}

// One chunk of one head, as a vector core prepares it.
struct Item {
  TokenRange tokens;
  int64_t sequence, before, length;  // Of its sequence's tokens, `before` precede it.
  Bytes staging;
  Bytes pack;
};

class Workspace {
 public:
  __aicore__ inline Workspace(GM_ADDR address, int32_t core)
      : data_(Global(address)), mine_(data_[core * kCoreBytes]) {}

  // A diagonal of 32 times -1, then 32 times 1.
  __aicore__ inline GmRows Identities() const { return Matrix(mine_[kCoreIdentities], kChunk, kNarrowRow); }
  __aicore__ inline GmRows LastRowsAsFloats() const {
    return Matrix(mine_[kCoreIdentities + kChunk * kNarrowRow], kBlock, kChunk * sizeof(float));
  }
  __aicore__ inline Bytes Staging(uint32_t side, int32_t step) const {
    return mine_[kCoreStaging + (side * 2 + step % 2) * kStagingBytes];
  }
  __aicore__ inline Bytes Pack(int32_t item) const {
    const int32_t cores = GetBlockNum();
    return data_[cores * kCoreBytes + item % (kRingSteps * 2 * cores) * kPackBytes];
  }

 private:
  Bytes data_;
  Bytes mine_;
};

// How many keys the cube scores `block` against. Only a bounded gate lets it take the block's own.
__aicore__ inline uint32_t CubeReach(uint32_t block, const GateArguments& gate) {
  return kBlock * (gate.form == kGateBounded ? block + 1 : block);
}

// The first row of those keys among a staging buffer's operands.
__aicore__ inline uint32_t RightStart(uint32_t block, const GateArguments& gate) {
  return kLeftRows + block * CubeReach(0, gate) + kBlock * block * (block - 1) / 2;
}

}  // namespace chunk
}  // namespace k3
