// Splits a row of int8 into two rows of int4, so that x = 16 high + low + 8.
//
// `high` is the upper four bits of x as they are. `low` is the lower four, less 8, which flips their top bit.
// A byte of either row holds the columns k and k + K / 2, as the weights do. So bits move only within a byte,
// and an instruction on 16-bit lanes moves those of two.
#pragma once

#include "ub_plan.h"

namespace k3 {
namespace expert_ffn {

class Int4Halves {
 public:
  using Lanes = LocalTensor<uint16_t>;

  __aicore__ inline Int4Halves() {
    const uint16_t masks[] = {0x0F0F, 0xF0F0, 0x7777, 0x8888};
    for (uint32_t i = 0; i < Ub::Masks::kSlots; ++i)
      Duplicate(Ub::Masks::Get<uint16_t>(i), masks[i], kBlockLanes);
  }

  // Writes the high row, and the low one after it. Overwrites WideHigh, and ends with a barrier.
  __aicore__ inline void Split(const Lanes& target, const Lanes& x, uint32_t columns) const {
    const uint32_t lanes = columns / 4;
    const Lanes left = x, right = x[lanes];
    // The same, each as [high, low]: what goes to a byte's first half, and to its second.
    const Lanes first = Ub::WideHigh::Get<uint16_t>(), second = first[2 * lanes];
    ShiftRight(first, left, uint16_t{4}, lanes);
    DataCopy(first[lanes], left, lanes);
    DataCopy(second, right, lanes);
    ShiftLeft(second[lanes], right, uint16_t{4}, lanes);
    Barrier();
    Merge(target, first, second, kByHalves, 2 * lanes);

    const Lanes low = target[lanes];
    Not(second, low, lanes);
    Barrier();
    Merge(low, low, second, kByTopBits, lanes);
  }

 private:
  static constexpr uint32_t kBlockLanes = kBlockBytes / sizeof(uint16_t);
  static constexpr uint32_t kRepeatLanes = kRepeatBlocks * kBlockLanes;
  // The first of two masks that complement each other.
  static constexpr uint32_t kByHalves = 0, kByTopBits = 2;

  // The bits of `a` where a mask has ones, and elsewhere those of `b`. Overwrites both.
  __aicore__ static inline void Merge(const Lanes& target, const Lanes& a, const Lanes& b, uint32_t masks,
                                      uint32_t lanes) {
    Keep(a, masks, lanes);
    Keep(b, masks + 1, lanes);
    Barrier();
    Or(target, a, b, lanes);
    Barrier();
  }

  __aicore__ static inline void Keep(const Lanes& x, uint32_t mask, uint32_t lanes) {
    const BinaryRepeatParams strides(1, 1, 0, kRepeatBlocks, kRepeatBlocks, 0);
    const Lanes bits = Ub::Masks::Get<uint16_t>(mask), tail = x[lanes / kRepeatLanes * kRepeatLanes];
    if (lanes >= kRepeatLanes) And(x, x, bits, kRepeatLanes, lanes / kRepeatLanes, strides);
    if (lanes % kRepeatLanes != 0) And(tail, tail, bits, lanes % kRepeatLanes, 1, strides);
  }
};

}  // namespace expert_ffn
}  // namespace k3
