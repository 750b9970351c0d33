// Cube stage 3: Z = W^T Kend and P^T = W^T Aqk^T, for the two items of a step.
//
// Their terms cancel where keys repeat, so each factor has two parts. Z's rounding error would pile up in the
// state, in directions that no later key corrects, so Z is split too.
//
// L0A, in KiB: W^T 2 x 16, Z's high part 2 x 16. L0B: Kend 2 x 32, and then Aqk^T 2 x 16 and -I.
#pragma once

#include "cube_memory.h"

namespace k3 {
namespace chunk {

class Fold {
 public:
  __aicore__ inline Fold(CubePorts& ports, uint32_t items, const Bytes& firstPack, const Bytes& secondPack)
      : ports_(ports), items_(items), packs_{firstPack, secondPack} {}

  // Kend waits in the pack, in the place of Z.
  __aicore__ inline void Request() {
    const Halves slot = ports_.operands.Acquire<bfloat16_t>();
    for (uint32_t side = 0; side < items_; ++side)
      LoadMatrices(Keys(slot, side).data, EndKeysOf(packs_[side]));
    ports_.operands.Publish();
  }

  // A part of the first Kend. Score's half of L0B must be free.
  __aicore__ inline void Preload(uint32_t part) {
    if (part == 0) keys_ = ports_.operands.Receive<bfloat16_t>();
    LoadRight(RightKeys::Get<bfloat16_t>()[part * kTileFloats], Keys(keys_, 0)[part]);
  }

  // Frees the slot of Kend in L1.
  __aicore__ inline void Begin() {
    WaitFlag<HardEvent::FIX_MTE1>(kResultKept);
    for (uint32_t side = 0; side < items_; ++side) StoreHighZ(side);
    ports_.operands.Release();
  }

  __aicore__ inline void Finish() {
    ports_.AwaitProducts();
    LoadRight(MinusIdentity::Get<bfloat16_t>(), ports_.MinusIdentity());
    for (uint32_t side = 0; side < items_; ++side) StoreLowZ(side);
    for (uint32_t side = 0; side < items_; ++side) StoreP(side);
    ports_.squares.Release();
  }

 private:
  using LeftW = InL0A<0, kSplitSquareBytes, 2>;
  using LeftZ = InL0A<LeftW::kEnd, kChunk * kWideRow, 2>;
  using RightKeys = InL0B<0, 2 * kChunk * kWideRow, 2>;
  using RightScores = InL0B<0, kSplitSquareBytes, 2>;
  using MinusIdentity = InL0B<RightScores::kEnd, kFractalSize * sizeof(bfloat16_t)>;

  __aicore__ static inline L1Matrix Keys(const Halves& slot, uint32_t side) {
    return L1Matrix::Nz(slot[side * 2 * kTileFloats], kChunk, kKeyDim, 2, kTileFloats);
  }
  __aicore__ static inline L1Matrix HighZ(uint32_t side) { return Wide(Kept::Get<bfloat16_t>(side), 0); }

  __aicore__ inline void StoreHighZ(uint32_t side) {
    if (side > 0) LoadRight(RightKeys::Get<bfloat16_t>(side), Keys(keys_, side));
    LoadLeft(LeftW::Get<bfloat16_t>(side), Square(kW, side, 1).T());
    Multiply(side, RightKeys::Get<bfloat16_t>(side), kKeyDim);
    Store(side, kPackZ, kKeyDim);
    KeepSum(HighZ(side), ports_.sums[side].data, kChunk, kKeyDim);
    SetFlag<HardEvent::FIX_MTE1>(kResultKept + side);
  }

  __aicore__ inline void StoreLowZ(uint32_t side) {
    Sum& sum = ports_.sums[side];
    WaitFlag<HardEvent::FIX_MTE1>(kResultKept + side);
    LoadLeft(LeftZ::Get<bfloat16_t>(side), Stacked(HighZ(side)));
    ports_.AwaitLoads();
    AddStacked(sum.data, LeftZ::Get<bfloat16_t>(side), MinusIdentity::Get<bfloat16_t>(), kTileFloats, false);
    sum.HandOver();
    Store(side, kPackZ + kChunk * kWideRow, kKeyDim);
    sum.Finish();
    LoadRight(RightScores::Get<bfloat16_t>(side), Square(kAqk, side, 1).T());
  }

  __aicore__ inline void StoreP(uint32_t side) {
    Multiply(side, RightScores::Get<bfloat16_t>(side), kChunk);
    Store(side, kPackP, kChunk);
    ports_.sums[side].Finish();
  }

  // Begins a sum with W^T times `right`. The product of the two low parts is left out.
  __aicore__ inline void Multiply(uint32_t side, const Halves& right, uint32_t columns) {
    Sum& sum = ports_.sums[side];
    ports_.AwaitLoads();
    sum.Begin();
    for (uint32_t term = 0; term < 3; ++term) {
      Mmad(sum.data, LeftW::Get<bfloat16_t>(side)[term / 2 * kSquareFloats],
           right[term % 2 * kChunk * columns], MmadParams(kChunk, columns, kChunk, 0, false, term == 0));
    }
    sum.HandOver();
  }

  __aicore__ inline void Store(uint32_t side, uint32_t place, uint32_t columns) const {
    StoreSumNz<bfloat16_t>(packs_[side][place], kChunk, ports_.sums[side].data, kChunk, columns);
  }

  CubePorts& ports_;
  const uint32_t items_;
  const Bytes packs_[2];
  Halves keys_;
};

}  // namespace chunk
}  // namespace k3
