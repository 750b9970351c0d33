// Cube stage 1: Aqk and Akk. Each block of 16 queries and 16 keys meets the keys up to its end.
#pragma once

#include "cube_memory.h"

namespace k3 {
namespace chunk {

class Score {
 public:
  // Where there is a Join, Score takes only the first half of L0A and of L0B.
  __aicore__ inline Score(CubePorts& ports, const GateArguments& gate)
      : ports_(ports), gate_(gate), slots_(Lefts::kSlots / (UsesRegisters(gate) ? 1 : 2)), factors_(slots_) {}

  __aicore__ inline void Request(const Bytes& staging) {
    const Halves slot = ports_.operands.Acquire<bfloat16_t>();
    const GmRows rows = Matrix(staging[kStagingOperands], kLeftRows, kWideRow);
    LoadMatrices(slot, rows, kBlocks);
    for (uint32_t block = 0; block < kBlocks; ++block) {
      const uint32_t first = RightStart(block, gate_), keys = CubeReach(block, gate_);
      if (keys > 0) LoadMatrices(slot[first * kKeyDim], rows.Slice(first, keys));
    }
    ports_.operands.Publish();
  }

  // The blocks of one item go in order.
  __aicore__ inline void Run(uint32_t block, const Halves& operands, const Bytes& staging, Sum& sum) {
    if (block == 0) sum.Begin();
    if (CubeReach(block, gate_) > 0) Multiply(block, operands, staging[kStagingScores], sum);
    if (block + 1 == kBlocks) sum.Finish();
  }

 private:
  using Lefts = InL0A<0, kChunk * kWideRow, 4>;
  using Rights = InL0B<0, kChunk * kWideRow, 4>;

  __aicore__ inline void Multiply(uint32_t block, const Halves& operands, const Bytes& scores, Sum& sum) {
    constexpr uint32_t kRows = 2 * kBlock, kBytes = sizeof(float);
    const uint32_t keys = CubeReach(block, gate_);
    const L1Matrix rows = Wide(operands, kRows * block, kRows);
    const L1Matrix columns = Wide(operands, RightStart(block, gate_), keys);
    // The registers take the scores transposed.
    const bool transposes = UsesRegisters(gate_);
    const L1Matrix a = transposes ? columns : rows, b = (transposes ? rows : columns).T();

    const Halves left = factors_.Acquire<bfloat16_t>(), right = Rights::Get<bfloat16_t>(slot_);
    slot_ = (slot_ + 1) % slots_;
    LoadLeft(left, a);
    LoadRight(right, b);
    factors_.HandOver();
    const LocalTensor<float> part = sum.data[kRows * (RightStart(block, gate_) - kLeftRows)];
    Mmad(part, left, right, MmadParams(a.rows, b.columns, kKeyDim, 0, false, true));
    factors_.Recycle();
    sum.HandOver();
    if (transposes) {
      StoreSum<float>(Matrix(scores[kRows * block * kBytes], keys, kLeftRows * kBytes), part, keys, kRows);
    } else {
      StoreSumNz<float>(scores[block * kScorePairBytes], kLeftRows, part, kRows, keys);
    }
  }

  CubePorts& ports_;
  const GateArguments& gate_;
  const uint32_t slots_;
  Channel<Lefts, HardEvent::MTE1_M, HardEvent::M_MTE1, 0> factors_;
  uint32_t slot_ = 0;
};

}  // namespace chunk
}  // namespace k3
