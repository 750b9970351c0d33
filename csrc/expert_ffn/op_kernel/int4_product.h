// A cube core's columns of one product: sums = rows W^T, from int4 to int32.
//
// The tile's rows stay in L1 while the weights stream past them, in passes of 128 columns. A pass fills L0C,
// so unit flags let its Fixpipe overlap the last Mmad before it and the first one after it.
#pragma once

#include "common/cube.h"
#include "tiles.h"

namespace k3 {
namespace expert_ffn {

class Int4Product {
 public:
  __aicore__ inline Int4Product(const ProductTiling& tiling, GM_ADDR weights)
      : tiling_(tiling),
        weights_(Global<int8_t>(weights)),
        blocks_(tiling.depth / kBlockInt4s),
        first_(FirstColumn(GetBlockIdx())),
        end_(FirstColumn(GetBlockIdx() + 1)) {
    // The order in which a row-major Fixpipe reads L0C.
    SetMMRowMajor();
  }
  __aicore__ inline ~Int4Product() { SetMMColumnMajor(); }

  __aicore__ inline void Run(const Tile& tile) {
    if (tile.tokens == 0) return;
    const GmRows rows = tile.Rows(tiling_);
    AwaitRoomForRows();
    for (uint32_t column = first_; column < end_; column += kPassColumns) {
      const uint32_t columns = Lesser(kPassColumns, end_ - column);
      for (uint32_t block = 0; block < blocks_; block += kStageBlocks) {
        const Stage stage{rows.count, columns, block, Lesser(kStageBlocks, blocks_ - block)};
        const LocalTensor<int8_t> weights = weightQueue_.Acquire<int8_t>();
        LoadWeights(weights, tile.expert, column, stage);
        if (column == first_ && block % kChunkBlocks == 0) LoadRows(rows, block);
        weightQueue_.HandOver();
        Multiply(weights, stage);
      }
      Store(tile.Sums(tiling_), column, columns);
    }
  }

 private:
  static constexpr uint32_t kTileRows = 2 * kTileTokens;
  static constexpr uint32_t kPassColumns = kL0CBytes / sizeof(int32_t) / kTileRows;
  // Depths, in blocks: of one Mmad, whose rows fill half of L0A, and of one copy of the rows into L1.
  static constexpr uint32_t kStageBlocks = 4, kChunkBlocks = 16;
  static constexpr uint32_t kFractalBytes = kFractalSide * kBlockBytes;
  // The values of unitFlag.
  static constexpr uint8_t kKeepSum = 2, kPassSumOn = 3;

  // A slot for each block of the depth, as NZ has it.
  using Rows = InL1<0, kTileRows * kBlockBytes, kMaxHidden / kBlockInt4s>;
  using Stages = InL1<Rows::kEnd, kPassColumns * kStageBlocks * kBlockBytes, 4>;
  using Lefts = Region<TPosition::A2, kL0ABytes, 0, kStageBlocks * Rows::kBytes, 2>;
  using Rights = Region<TPosition::B2, kL0BBytes, 0, Stages::kBytes, 2>;
  using Sums = Region<TPosition::CO1, kL0CBytes, 0, kL0CBytes, 1>;

  // The part of a pass that one Mmad computes.
  struct Stage {
    uint32_t rows;
    uint32_t columns;
    uint32_t firstBlock;
    uint32_t blocks;
  };

  __aicore__ inline uint32_t FirstColumn(uint32_t cube) const {
    return tiling_.width / kFractalSide * (cube - tiling_.firstCube) / tiling_.cubes * kFractalSide;
  }

  // A chunk of rows replaces the one that the last tile read a pass ago. A free slot for weights proves that
  // this is over, unless the pass is too short.
  __aicore__ inline void AwaitRoomForRows() const {
    if (DivideUp(blocks_, kStageBlocks) + 1 >= kChunkBlocks / kStageBlocks + Stages::kSlots) return;
    SetFlag<HardEvent::MTE1_MTE2>(L1Queue<Stages>::kNextEvent);
    WaitFlag<HardEvent::MTE1_MTE2>(L1Queue<Stages>::kNextEvent);
  }

  __aicore__ inline void LoadWeights(const LocalTensor<int8_t>& target, int64_t expert, uint32_t column,
                                     const Stage& stage) const {
    const int64_t first = (expert * blocks_ + stage.firstBlock) * tiling_.width + column;
    DataCopy(target, weights_[first * kBlockBytes],
             DataCopyParams(stage.blocks, stage.columns, tiling_.width - stage.columns, 0));
  }

  __aicore__ inline void LoadRows(const GmRows& rows, uint32_t block) const {
    const uint32_t blocks = Lesser(kChunkBlocks, blocks_ - block);
    const LocalTensor<int8_t> target(TPosition::A1, block * Rows::kBytes, blocks * Rows::kBytes);
    DataCopy(target, As<int8_t>(rows.data)[block * kBlockBytes],
             Nd2NzParams(1, rows.count, blocks * kBlockBytes, 0, rows.stride, kTileRows, 1, 0));
  }

  // Frees the weights' slot.
  __aicore__ inline void Multiply(const LocalTensor<int8_t>& weights, const Stage& stage) {
    // One pair of events covers a slot of L0A and the same slot of L0B.
    const LocalTensor<int8_t> left = operands_.Acquire<int8_t>(), right = Rights::Get<int8_t>(slot_);
    slot_ ^= 1;
    const uint32_t down = DivideUp(stage.rows, kFractalSide), across = stage.columns / kFractalSide;
    for (uint32_t i = 0; i < stage.blocks; ++i) {
      LoadData(left[i * kFractalBytes], Rows::Get<int8_t>(stage.firstBlock + i),
               LoadData2DParams(0, down, 1, 0, stage.blocks - 1, false, 0));
    }
    LoadData(right, weights, LoadData2DParams(0, stage.blocks * across, 1, 0, 0, false, 0));
    weightQueue_.Recycle();
    operands_.HandOver();
    const uint8_t unitFlag = stage.firstBlock + stage.blocks < blocks_ ? kKeepSum : kPassSumOn;
    Mmad(Sums::Get<int32_t>(), left.ReinterpretCast<int4b_t>(), right.ReinterpretCast<int4b_t>(),
         MmadParams(stage.rows, stage.columns, stage.blocks * kBlockInt4s, unitFlag, false,
                    stage.firstBlock == 0));
    // The hardware orders the terms of a sum by itself only if it has ten fractals or more.
    if (stage.rows / kFractalSide * across < 10) PipeBarrier<PIPE_M>();
    operands_.Recycle();
  }

  __aicore__ inline void Store(const GmRows& sums, uint32_t column, uint32_t columns) const {
    const uint32_t paddedRows = DivideUp(sums.count, kFractalSide) * kFractalSide;
    FixpipeParamsV220 parameters(columns, sums.count, paddedRows, tiling_.width, false);
    parameters.unitFlag = kPassSumOn;
    Fixpipe<int32_t, int32_t, CFG_ROW_MAJOR>(As<int32_t>(sums.data)[column], Sums::Get<int32_t>(),
                                             parameters);
  }

  const ProductTiling& tiling_;
  const GlobalTensor<int8_t> weights_;
  const uint32_t blocks_;
  const uint32_t first_;
  const uint32_t end_;
  L1Queue<Stages> weightQueue_;
  Channel<Lefts, HardEvent::MTE1_M, HardEvent::M_MTE1, 0> operands_;
  uint32_t slot_ = 0;
};

}  // namespace expert_ffn
}  // namespace k3
