// The cube's part of the preparation. In each step it scores that step's items and folds those of the step
// before. The factors of each product load during the one before it.
#pragma once

#include "cube_memory.h"
#include "schedule.h"

namespace k3 {
namespace chunk {

// Works on the items that the two vector cores prepare in a step. The second may be missing.
class Products {
 public:
  __aicore__ inline Products(CubePorts& ports, const Workspace& workspace, const Items& items,
                             const GateArguments& gate, int32_t core)
      : ports_(ports),
        workspace_(workspace),
        items_(items),
        gate_(gate),
        core_(core),
        folds_(!UsesRegisters(gate)) {}

  // A step takes two turns, and the scan may run before each. Its packs are complete one step later. Without
  // Fold, the cube learns that from the next operands, so it takes two.
  __aicore__ inline int32_t TurnsUntilPacked(int32_t steps) const {
    return 2 * (steps + (folds_ ? 1 : 2)) - turn_;
  }

  __aicore__ inline void Turn() {
    const int32_t step = turn_ / 2;
    const bool folds = folds_ && step > 0;
    if (turn_++ % 2 == 0) {
      if (!folds) AwaitOperands(step);
      for (uint32_t side = folds; side < Sides(step); ++side) RequestOperands(step, side);
      return;
    }
    if (folds) RequestSquares(step - 1);
    for (uint32_t side = 0; side < Sides(step); ++side) Score(step, side);
    if (step < items_.steps) SignalVectors(kScoresReady);
    if (!folds_) return;
    if (folds && Sides(step - 1) > 0) Join(step - 1);
    if (step + 1 < items_.steps) AwaitOperands(step + 1);
    if (Sides(step + 1) > 0) RequestOperands(step + 1, 0);
    if (folds && Sides(step - 1) > 0) Fold(step - 1);
  }

 private:
  enum : uint32_t { kY, kAqk, kAkk };

  // Without operands to load, only the barrier that follows needs what the vector cores have written.
  __aicore__ inline void AwaitOperands(int32_t step) {
    Sides(step) > 0 ? Await(kOperandsReady) : Await<PIPE_FIX>(kOperandsReady);
  }

  __aicore__ inline void RequestOperands(int32_t step, uint32_t side) {
    const Halves slot = ports_.operands.Acquire<bfloat16_t>();
    const GmRows rows = Matrix(workspace_.Staging(side, step)[kStagingOperands], kLeftRows, kWideRow);
    LoadMatrices(slot, rows, kBlocks);
    for (uint32_t block = 0; block < kBlocks; ++block) {
      const uint32_t first = RightStart(block, gate_), keys = CubeReach(block, gate_);
      if (keys > 0) LoadMatrices(slot[first * kKeyDim], rows.Slice(first, keys));
    }
    ports_.operands.Publish();
  }

  // Aqk and Akk: each block of queries and keys against the keys so far. The registers take them transposed.
  __aicore__ inline void Score(int32_t step, uint32_t side) {
    constexpr uint32_t kRows = 2 * kBlock, kBytes = sizeof(float);
    const Halves slot = ports_.operands.Receive<bfloat16_t>();
    const Bytes scores = workspace_.Staging(side, step)[kStagingScores];
    for (uint32_t block = 0; block < kBlocks; ++block) {
      const uint32_t row = kRows * block, keys = CubeReach(block, gate_);
      if (keys == 0) continue;
      const L1Matrix left = Wide(slot, row, kRows), right = Wide(slot, RightStart(block, gate_), keys);
      ports_.cube.Multiply(folds_ ? left : right, (folds_ ? right : left).T());
      ports_.cube.Store<float>(folds_ ? Matrix(scores[row * kChunk * kBytes], kRows, kChunk * kBytes)
                                      : Matrix(scores[row * kBytes], keys, kLeftRows * kBytes));
      ports_.cube.Finish();
    }
    ports_.operands.Release();
  }

  __aicore__ inline void RequestSquares(int32_t step) {
    Await(kSolved);
    if (Sides(step) == 0) return;
    ports_.squares.Acquire<bfloat16_t>();
    for (uint32_t side = 0; side < Sides(step); ++side) {
      const Bytes solved = workspace_.Staging(side, step)[kStagingSolved];
      for (uint32_t square = 0; square < 3; ++square)
        LoadMatrices(Square(square, side, 1).data,
                     Matrix(solved[square * kSplitSquareBytes], kChunk, 2 * kNarrowRow));
    }
    ports_.squares.Publish();
  }

  // Completes W, while Kend loads.
  __aicore__ inline void Join(int32_t step) {
    const Halves slot = ports_.operands.Acquire<bfloat16_t>();
    for (uint32_t side = 0; side < Sides(step); ++side)
      LoadMatrices(Keys(slot, side).data, InPack(Pack(side, step), kPackZ, 2 * kWideRow));
    ports_.operands.Publish();
    ports_.squares.Receive<bfloat16_t>();
    for (uint32_t span = 1; span < kBlocks; span *= 2)
      Double(Square(kY, 0, Sides(step)), Square(kAkk, 0, Sides(step)), span);
  }

  // P^T = W^T Aqk^T and Z = W^T Kend. Their terms cancel where keys repeat, so each factor has two parts.
  __aicore__ inline void Fold(int32_t step) {
    const Halves keys = ports_.operands.Receive<bfloat16_t>();
    for (uint32_t side = 0; side < Sides(step); ++side) {
      Multiply(Square(kY, side, 1), Square(kAqk, side, 1).T());
      ports_.cube.Store<bfloat16_t>(InPack(Pack(side, step), kPackP, kNarrowRow));
      ports_.cube.Finish();
      StoreZ(Square(kY, side, 1), Keys(keys, side), Pack(side, step));
    }
    ports_.operands.Release();
    ports_.squares.Release();
  }

  __aicore__ inline uint32_t Sides(int32_t step) const {
    return items_.Has(items_.Of(core_, 0, step)) + items_.Has(items_.Of(core_, 1, step));
  }
  __aicore__ inline Bytes Pack(uint32_t side, int32_t step) const {
    return workspace_.Pack(items_.Of(core_, side, step));
  }

  // A split matrix is a batch: the high part and the low part, of each item in turn.
  __aicore__ static inline L1Matrix Square(uint32_t square, uint32_t side, uint32_t items) {
    return L1Matrix::Nz(Squares::Get<bfloat16_t>()[(2 * square + side) * 2 * kSquareFloats], kChunk, kChunk,
                        2 * items, kSquareFloats);
  }
  __aicore__ static inline L1Matrix Keys(const Halves& slot, uint32_t side) {
    return L1Matrix::Nz(slot[side * 2 * kTileFloats], kChunk, kKeyDim, 2, kTileFloats);
  }
  __aicore__ static inline L1Matrix Part(L1Matrix split, uint32_t part) {
    split.data = split[part].data;
    split.batch /= 2;
    split.batchStep *= 2;
    return split;
  }

  // Doubles the solved blocks of Y = W^T, which are `span` fractals wide: Y12 = (Y11 Akk21^T) Y22. At first
  // there are two such pairs. They go as one product, whose stray corner the second call overwrites.
  __aicore__ inline void Double(const L1Matrix& y, const L1Matrix& akk, uint32_t span) {
    constexpr uint32_t kSide = 2 * kBlock;
    const uint32_t step = 2 / span;
    const L1Matrix product =
        L1Matrix::Nz(ports_.kept.Acquire<bfloat16_t>(), kSide, kSide, y.batch, kSide * kSide);
    Multiply(y.Four(0, 0, step), akk.Four(span, 0, step).T());
    Keep(product);
    Multiply(product, y.Four(span, span, step));
    Keep(y.Four(0, span, step));
    ports_.kept.Recycle();
  }

  // Finishes the sum. Less its high part, it is the low part.
  __aicore__ inline void Keep(const L1Matrix& split) {
    ports_.cube.Keep(Part(split, 0));
    ports_.kept.HandOver();
    ports_.cube.MultiplyAdd(ports_.MinusIdentity(split.rows), Part(split, 0));
    ports_.cube.Keep(Part(split, 1));
    ports_.cube.Finish();
    ports_.kept.HandOver();
  }

  // Z's rounding error would pile up in the state, in directions that no later key corrects. So it is split.
  __aicore__ inline void StoreZ(const L1Matrix& y, const L1Matrix& keys, const Bytes& pack) {
    auto& cube = ports_.cube;
    const L1Matrix high = Wide(ports_.kept.Acquire<bfloat16_t>(), 0);
    Multiply(y, keys);
    cube.Store<bfloat16_t>(InPack(pack, kPackZ, kWideRow));
    cube.Keep(high);
    ports_.kept.HandOver();
    cube.operands.Load(Stacked(high), ports_.MinusIdentity());
    AddStacked(cube.sum, cube.operands.left, cube.operands.right, kTileFloats, false);
    cube.operands.Release();
    ports_.kept.Recycle();
    cube.Store<bfloat16_t>(InPack(pack, kPackZ + kWideRow, kWideRow));
    cube.Finish();
  }

  // Begins a sum for each item. The product of two low parts is left out.
  __aicore__ inline void Multiply(const L1Matrix& a, const L1Matrix& b) {
    auto& cube = ports_.cube;
    const uint32_t items = b.batch / 2;
    cube.Begin(a.rows, b.columns);
    cube.operands.Load(a, b);
    for (uint32_t term = 0; term < 3; ++term) {
      if (term > 0) OrderTerms(a.rows, b.columns);
      for (uint32_t i = 0; i < items; ++i) {
        Mmad(cube.sum[i * a.rows * b.columns], cube.operands.left[(2 * i + term / 2) * a.Size()],
             cube.operands.right[(2 * i + term % 2) * b.Size()],
             MmadParams(a.rows, b.columns, b.rows, 0, false, term == 0));
      }
    }
    cube.operands.Release();
  }

  CubePorts& ports_;
  const Workspace& workspace_;
  const Items& items_;
  const GateArguments& gate_;
  const int32_t core_;
  const bool folds_;
  int32_t turn_ = 0;
};

}  // namespace chunk
}  // namespace k3
