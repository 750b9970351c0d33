// The cube core's three stages: all of the algorithm's matrix products.
#pragma once

#include "common/cube.h"
#include "schedule.h"
#include "vector_memory.h"

namespace k3 {
namespace chunk {

// A slot holds what Score or Fold needs of two items, or what Scan needs of one.
constexpr uint32_t kItemElements = 6 * kSquareFloats + 2 * kTileFloats;
using MinusIdentity = InL1<0, kChunk * kNarrowRow>;
using Loaded = InL1<MinusIdentity::kEnd, 2 * kItemElements * sizeof(bfloat16_t), 2>;
using States = InL1<Loaded::kEnd, kMaxWidth * kWideRow, 2>;
using Kept = InL1<States::kEnd, kChunk * kWideRow, 2>;
static_assert((kLeftRows + kRightRows) * kKeyDim <= kItemElements);
static_assert(States::kBytes <= Cube::kMaxOperandBytes);

// The items that the two vector cores prepare in one step. The second may be missing.
struct ItemPair {
  int64_t step;
  int64_t items[2];
  uint32_t count;
};

// A matrix in two bfloat16 parts, whose sum has 16 good bits.
struct Split {
  L1Matrix high, low;

  __aicore__ inline Split T() const { return {high.T(), low.T()}; }
  __aicore__ inline Split Four(uint32_t row, uint32_t column, uint32_t step) const {
    return {high.Four(row, column, step), low.Four(row, column, step)};
  }
  __aicore__ inline Split operator[](uint32_t i) const { return {high[i], low[i]}; }
};

class Products {
 public:
  __aicore__ inline Products(const Workspace& workspace, GM_ADDR out, const KdaArguments& kda)
      : workspace_(workspace), out_(out, kda.out), kda_(kda) {
    Await(kIdentityReady);
    LoadMatrices(MinusIdentity::Get<bfloat16_t>(), workspace_.MinusIdentity());
  }

  // Aqk and Akk: each block of queries and keys against the keys so far.
  __aicore__ inline void Score(const ItemPair& pair) {
    Await(kOperandsReady);
    const Slot slot = loaded_.Acquire<bfloat16_t>();
    for (uint32_t side = 0; side < pair.count; ++side) {
      const GmRows rows = Matrix(workspace_.Staging(side, pair.step)[kStagingOperands], kLeftRows, kWideRow);
      LoadMatrices(slot[side * kItemElements], rows, kBlocks);
      for (uint32_t block = 0; block < kBlocks; ++block) {
        const uint32_t first = RightStart(block, kda_.gate), keys = CubeReach(block, kda_.gate);
        if (keys > 0) LoadMatrices(slot[side * kItemElements + first * kKeyDim], rows.Slice(first, keys));
      }
    }
    loaded_.HandOver();
    for (uint32_t side = 0; side < pair.count; ++side) {
      const Slot operands = slot[side * kItemElements];
      for (uint32_t block = 0; block < kBlocks; ++block) {
        const uint32_t row = 2 * kBlock * block, keys = CubeReach(block, kda_.gate);
        if (keys == 0) continue;
        cube_.Multiply(Wide(operands, row, 2 * kBlock),
                       Wide(operands, RightStart(block, kda_.gate), keys).T());
        cube_.Store<float>(Matrix(workspace_.Staging(side, pair.step)[kStagingScores + row * kScoreRow],
                                  2 * kBlock, kScoreRow));
        cube_.Finish();
      }
    }
    loaded_.Recycle();
    SignalVectors(kScoresReady);
  }

  // P = Aqk W and Z = W^T Kend. Their terms cancel where keys repeat, so each factor comes in two parts.
  __aicore__ inline void Fold(const ItemPair& pair) {
    Await(kSolved);
    const Slot slot = loaded_.Acquire<bfloat16_t>(), keys = slot[6 * kSquareFloats];
    for (uint32_t side = 0; side < pair.count; ++side) {
      LoadMatrices(slot[side * kItemElements],
                   Matrix(workspace_.Staging(side, pair.step)[kStagingSolved], 6 * kChunk, kNarrowRow), 6);
    }
    loaded_.HandOver();
    for (uint32_t side = 0; side < pair.count; ++side) {
      LoadMatrices(keys[side * kItemElements],
                   Matrix(workspace_.Pack(pair.items[side])[kPackZ], 2 * kChunk, kWideRow), 2);
    }
    const Split y = Squares(slot, 0, 2, pair.count), aqk = Squares(slot, 1, 3, pair.count);
    for (uint32_t span = 1; span < kBlocks; span *= 2) Join(y, Squares(slot, 4, 5, pair.count), span);
    loaded_.HandOver();

    for (uint32_t side = 0; side < pair.count; ++side) {
      const Bytes pack = workspace_.Pack(pair.items[side]);
      Multiply(y[side], {Wide(keys[side * kItemElements], 0), Wide(keys[side * kItemElements], kChunk)});
      cube_.Store<bfloat16_t>(Matrix(pack[kPackZ], kChunk, kWideRow));
      // Z's rounding error would pile up in the state, in directions that no later key corrects.
      KeepHigh(Wide(kept_.Acquire<bfloat16_t>(), 0));
      kept_.Recycle();
      cube_.Store<bfloat16_t>(Matrix(pack[kPackZ + kChunk * kWideRow], kChunk, kWideRow));
      cube_.Finish();

      Multiply(aqk[side], y[side].T());
      cube_.Store<bfloat16_t>(Matrix(pack[kPackP], kChunk, kNarrowRow));
      cube_.Finish();
    }
    loaded_.Recycle();
  }

  // Each pack loads while the last is in use.
  __aicore__ inline void Scan(ChunkScans scans, uint32_t width) {
    ChunkScan* next = scans.Turn();
    if (next) RequestPack(*next, width);
    for (uint32_t step = 0; next; ++step) {
      const ChunkScan scan = *next;
      next->Next();
      next = scans.Turn();
      const Slot pack = loaded_.Receive<bfloat16_t>();
      cube_.Multiply(MinusIdentityOf(kChunk), L1Matrix::Nz(pack[kLoadedValues], kChunk, width));

      Await(kStateReady + scan.index);
      const L1Matrix state = Wide(states_.Acquire<bfloat16_t>(), 0, width);
      LoadMatrices(state.data, workspace_.State(scan.index, width));
      states_.HandOver();
      if (next) RequestPack(*next, width);
      ScanChunk(scan, pack, state, step);
    }
    for (uint32_t slot = 0; slot < Deltas::kSlots; ++slot) Await<PIPE_FIX>(kDeltaTaken);
  }

 private:
  using Slot = LocalTensor<bfloat16_t>;
  static constexpr uint32_t kScoreRow = kChunk * sizeof(float);
  // A loaded pack is K, Q and the two parts of Z, and then these.
  static constexpr uint32_t kLoadedP = 4 * kTileFloats, kLoadedValues = kLoadedP + kSquareFloats;

  __aicore__ static inline L1Matrix Wide(const Slot& slot, uint32_t first, uint32_t rows = kChunk) {
    return L1Matrix::Nz(slot[first * kKeyDim], rows, kKeyDim);
  }

  // Two of the matrices of 64 x 64 that each item has loaded.
  __aicore__ static inline Split Squares(const Slot& slot, uint32_t high, uint32_t low, uint32_t items) {
    return {L1Matrix::Nz(slot[high * kSquareFloats], kChunk, kChunk, items, kItemElements),
            L1Matrix::Nz(slot[low * kSquareFloats], kChunk, kChunk, items, kItemElements)};
  }

  __aicore__ static inline L1Matrix MinusIdentityOf(uint32_t size) {
    return L1Matrix::Nz(MinusIdentity::Get<bfloat16_t>(), kChunk, kChunk).Rows(0, size).Columns(0, size);
  }

  // Doubles the solved blocks of Y = W^T, which are `span` fractals wide: Y12 = Y11 Akk21^T Y22. At first
  // there are two such pairs. They go as one product, whose stray corner the second call overwrites.
  __aicore__ inline void Join(const Split& y, const Split& akk, uint32_t span) {
    constexpr uint32_t kSide = 2 * kBlock, kSize = kSide * kSide;
    const uint32_t step = 2 / span;
    Multiply(y.Four(0, 0, step), akk.Four(span, 0, step).T());
    const Slot kept = kept_.Acquire<bfloat16_t>();
    const Split product{L1Matrix::Nz(kept, kSide, kSide, y.high.batch, 2 * kSize),
                        L1Matrix::Nz(kept[kSize], kSide, kSide, y.high.batch, 2 * kSize)};
    Keep(product);
    Multiply(product, y.Four(span, span, step));
    Keep(y.Four(0, span, step));
    kept_.Recycle();
  }

  __aicore__ inline void RequestPack(const ChunkScan& scan, uint32_t width) {
    const Bytes pack = workspace_.Pack(scan.Item());
    const Slot slot = loaded_.Acquire<bfloat16_t>();
    LoadMatrices(slot, Matrix(pack[kPackKeys], 4 * kChunk, kWideRow), 4);
    LoadMatrices(slot[kLoadedP], Matrix(pack[kPackP], kChunk, kNarrowRow));
    LoadMatrices(slot[kLoadedValues], workspace_.PackValues(scan.Item(), scan.FirstChannel(), width));
    loaded_.Publish();
  }

  // With -V in the sum:  R = K S^T - V;  O = Q S^T + P R;  delta = R^T Z. The cube takes Q S^T while R
  // travels.
  __aicore__ inline void ScanChunk(const ChunkScan& scan, const Slot& pack, const L1Matrix& state,
                                   uint32_t step) {
    cube_.MultiplyAdd(Wide(pack, 0), state.T());
    const L1Matrix r = L1Matrix::Nz(kept_.Acquire<bfloat16_t>(), kChunk, state.rows);
    cube_.Keep(r);
    cube_.Finish();

    cube_.Multiply(Wide(pack, kChunk), state.T());
    states_.Recycle();
    kept_.HandOver();
    cube_.MultiplyAdd(L1Matrix::Nz(pack[kLoadedP], kChunk, kChunk), r);
    cube_.Store<bfloat16_t>(out_.Rows(scan.Tokens(), state.rows, scan.FirstChannel()));
    cube_.Finish();

    cube_.Multiply(r.T(), Wide(pack, 2 * kChunk));
    cube_.MultiplyAdd(r.T(), Wide(pack, 3 * kChunk));
    kept_.Recycle();
    loaded_.Release();
    if constexpr (kCubeWritesUb) {
      Await<PIPE_FIX>(kDeltaTaken);
      cube_.Share(Deltas::Get(step % 2));
    } else {
      cube_.Store<float>(workspace_.Delta(scan.index, state.rows));
    }
    cube_.Finish();
    SignalVectors(kDeltaReady + scan.index);
  }

  __aicore__ inline void Multiply(const Split& a, const Split& b) {
    cube_.Multiply(a.high, b.high);
    cube_.MultiplyAdd(a.low, b.high);
    cube_.MultiplyAdd(a.high, b.low);
  }

  // Leaves in the sum what the rounding loses.
  __aicore__ inline void KeepHigh(const L1Matrix& target) {
    cube_.Keep(target);
    kept_.HandOver();
    cube_.MultiplyAdd(MinusIdentityOf(target.rows), target);
  }

  // Finishes the sum.
  __aicore__ inline void Keep(const Split& target) {
    KeepHigh(target.high);
    cube_.Keep(target.low);
    kept_.HandOver();
    cube_.Finish();
  }

  const Workspace& workspace_;
  TokenTensor out_;
  const KdaArguments& kda_;
  Cube cube_;
  L1Queue<Loaded> loaded_;
  L1Queue<States, Loaded::kSlots> states_;
  Channel<Kept, HardEvent::FIX_MTE1, HardEvent::MTE1_FIX, 0> kept_;
};

}  // namespace chunk
}  // namespace k3
