// Where things lie in the workspace, and the flags that say when they are there.
#pragma once

#include "chunk_kda_fwd_tiling.h"
#include "common/flags.h"
#include "common/global.h"

namespace k3 {
namespace chunk {

constexpr uint16_t kIdentityReady = 0;
constexpr uint16_t kOperandsReady = 1;
constexpr uint16_t kScoresReady = 2;
constexpr uint16_t kSolved = 3;
constexpr uint16_t kStateReady = 4;  // one per scan
constexpr uint16_t kDeltaReady = kStateReady + kMaxScans;
constexpr uint16_t kDeltaTaken = kDeltaReady + kMaxScans;
static_assert(kDeltaTaken < 11, "SyncAll has the flags from 11 on");

__aicore__ inline GmRows Matrix(const Bytes& data, uint32_t rows, uint32_t rowBytes) {
  return {data, rows, rowBytes, rowBytes};
}

class Workspace {
 public:
  __aicore__ inline Workspace(GM_ADDR address, int64_t core, const ChunkKdaFwdTiling& tiling)
      : data_(Global(address)), mine_(data_[core * kCoreBytes]), tiling_(tiling) {}

  __aicore__ inline GmRows MinusIdentity() const {
    return Matrix(mine_[kCoreMinusIdentity], kChunk, kNarrowRow);
  }
  __aicore__ inline Bytes Staging(uint32_t side, int64_t step) const {
    return mine_[kCoreStaging + (side * 2 + step % 2) * kStagingBytes];
  }
  __aicore__ inline Bytes Pack(int64_t item) const {
    return data_[tiling_.packsOffset + item * tiling_.packBytes];
  }
  __aicore__ inline GmRows PackValues(int64_t item, uint32_t first, uint32_t width) const {
    return {Pack(item)[kPackValues + first * 2], kChunk, width * 2, tiling_.kda.valueDim * 2};
  }
  __aicore__ inline GmRows State(uint32_t scan, uint32_t rows) const {
    return Matrix(mine_[kCoreScans + scan * kScanBytes + kScanState], rows, kWideRow);
  }
  __aicore__ inline GmRows Delta(uint32_t scan, uint32_t rows) const {
    return Matrix(mine_[kCoreScans + scan * kScanBytes + kScanDelta], rows, kKeyDim * sizeof(float));
  }
  // The state of the sequence that enters `window` from the one before. Another may leave it meanwhile.
  __aicore__ inline GmRows Carry(int64_t window, int32_t head, uint32_t firstRow, uint32_t rows) const {
    const int64_t row = (window % 2 * tiling_.kda.heads + head) * tiling_.kda.valueDim + firstRow;
    return Matrix(data_[tiling_.carryOffset + row * kKeyDim * sizeof(float)], rows, kKeyDim * sizeof(float));
  }

 private:
  Bytes data_;
  Bytes mine_;
  const ChunkKdaFwdTiling& tiling_;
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
