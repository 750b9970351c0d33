// The attention residual's passes over a row, in basic calls, for A3. attn_residual.h says what they compute.
// All overwrite Values, and the first two also Work.
#pragma once

#include "common/attn_residual_plan.h"

namespace k3 {
namespace residual {

__aicore__ inline void SumBlocks(const Floats& sums, const Floats& x, uint32_t count) {
  BlockReduceSum(sums, x, count / kRepeatFloats, kRepeatFloats, 1, 1, kRepeatBlocks);
  Barrier();
}

// Sums of blocks take a seventh of the cycles of sums of repeats, so those come last.
__aicore__ inline void FinishSums(const Floats& sums, uint32_t rows) {
  SumBlocks(Level2::Get(), Level1::Get(), rows * kLevel1);
  SumBlocks(Level3::Get(), Level2::Get(), rows * kLevel2);
  WholeReduceSum(sums, Level3::Get(), kLevel3, rows, 1, 1, kLevel3 / kBlockFloats);
}

// Zeros pad the first level, so that the later ones are the same for every width.
__aicore__ inline void PrepareSums() { Duplicate(Level1::Get(), 0.0f, 2 * kLevel1); }

__aicore__ inline void AddInto(const Narrow& total, const Narrow& x, uint32_t width) {
  const Floats values = Values::Get(), sum = Work::Get();
  Cast(sum, total, RoundMode::CAST_NONE, width);
  Cast(values, x, RoundMode::CAST_NONE, width);
  Barrier();
  Add(sum, sum, values, width);
  Barrier();
  Cast(total, sum, RoundMode::CAST_RINT, width);
  Barrier();
}

__aicore__ inline void Moments(const Floats& sums, const Narrow& z, const Floats& w, uint32_t width) {
  const Floats values = Values::Get(), products = Work::Get();
  Cast(values, z, RoundMode::CAST_NONE, width);
  Barrier();
  Mul(products, values, values, width);
  Barrier();
  SumBlocks(Level1::Get(), products, width);
  Mul(products, values, w, width);
  Barrier();
  SumBlocks(Level1::Get()[kLevel1], products, width);
  FinishSums(sums, 2);
}

template <bool IsFirst>
__aicore__ inline void AddScaled(const Floats& mix, const Narrow& z, float p, uint32_t width) {
  Cast(Values::Get(), z, RoundMode::CAST_NONE, width);
  Barrier();
  IsFirst ? Muls(mix, Values::Get(), p, width) : Axpy(mix, Values::Get(), p, width);
  Barrier();
}

__aicore__ inline void Normalize(const Narrow& out, const Floats& mix, const Narrow& gamma, uint32_t width,
                                 float epsilon) {
  const Floats values = Values::Get();
  Mul(values, mix, mix, width);
  Barrier();
  SumBlocks(Level1::Get(), values, width);
  FinishSums(Scalars::Get(), 1);
  ScalarAwaitsVector();
  Cast(values, gamma, RoundMode::CAST_NONE, width);
  Muls(mix, mix, InverseRms(Scalars::Get().GetValue(0), width, epsilon), width);
  Barrier();
  Mul(mix, mix, values, width);
  Barrier();
  Cast(out, mix, RoundMode::CAST_RINT, width);
}

}  // namespace residual
}  // namespace k3
