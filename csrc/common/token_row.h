// RMSNorm and dynamic int8 quantisation of one token's float32 row in the UB. A row is whole blocks, and has
// at most 255 repeats. A "factor" is one value for the whole row, repeated over a block. Each function has
// finished when it returns, so the caller needs no barrier after it.
#pragma once

#include "common/rows.h"

namespace k3 {

// The floats of scratch that these functions need beyond the row's own count.
constexpr uint32_t kRowScratch = 6 * kRepeatFloats;

template <bool Largest>
__aicore__ inline void ReduceRepeats(const Floats& out, const Floats& x, int32_t lanes, int32_t repeats,
                                     int32_t stride) {
  if constexpr (Largest) {
    WholeReduceMax(out, x, lanes, repeats, 1, 1, stride, ReduceOrder::ORDER_ONLY_VALUE);
  } else {
    WholeReduceSum(out, x, lanes, repeats, 1, 1, stride);
  }
}

// factor = the sum or the largest of x. `partials` has room for five repeats.
template <bool Largest>
__aicore__ inline void ReduceRow(const Floats& factor, Floats x, uint32_t count, Floats partials) {
  while (count > kRepeatFloats) {
    const uint32_t whole = count / kRepeatFloats, rest = count % kRepeatFloats;
    ReduceRepeats<Largest>(partials, x, kRepeatFloats, whole, kRepeatBlocks);
    if (rest > 0) ReduceRepeats<Largest>(partials[whole], x[count - rest], rest, 1, kRepeatBlocks);
    Barrier();
    x = partials;
    count = DivideUp(count, kRepeatFloats);
    partials = partials[DivideUp(count, kRepeatFloats) * kRepeatFloats];
  }
  // The same repeat eight times fills the block.
  ReduceRepeats<Largest>(factor, x, count, kBlockFloats, 0);
  Barrier();
}

// x *= factor, or x /= factor.
template <bool Divides>
__aicore__ inline void ApplyFactor(const Floats& x, const Floats& factor, uint32_t count) {
  const BinaryRepeatParams strides(1, 1, 0, kRepeatBlocks, kRepeatBlocks, 0);
  for (uint32_t done = 0; done < count;) {
    const uint32_t lanes = Lesser(kRepeatFloats, count - done), repeats = (count - done) / lanes;
    if constexpr (Divides) {
      Div(x[done], x[done], factor, lanes, repeats, strides);
    } else {
      Mul(x[done], x[done], factor, lanes, repeats, strides);
    }
    done += lanes * repeats;
  }
  Barrier();
}

// x = x gamma / sqrt(mean(x^2) + epsilon). A row whose squares overflow becomes NaN.
__aicore__ inline void RmsNormRow(const Floats& x, const Floats& gamma, uint32_t count, float epsilon,
                                  const Floats& scratch) {
  const Floats factor = scratch, partials = factor[kRepeatFloats], squares = scratch[kRowScratch];
  Mul(squares, x, x, count);
  Barrier();
  Mul(x, x, gamma, count);
  ReduceRow<false>(factor, squares, count, partials);
  Muls(factor, factor, 1.0f / static_cast<int32_t>(count), kBlockFloats);
  Barrier();
  Adds(factor, factor, epsilon, kBlockFloats);
  Barrier();
  // The root as m / sqrt(m), so that squares that overflow give a row of NaN and not one of zeros.
  Sqrt(partials, factor, kBlockFloats);
  Barrier();
  Div(factor, factor, partials, kBlockFloats);
  Barrier();
  ApplyFactor<true>(x, factor, count);
}

// scale = max |x| / 127, as a factor and at least 2^-126, and y = round(x / scale). It overwrites x.
__aicore__ inline void QuantizeRow(const LocalTensor<int8_t>& y, const Floats& scale, const Floats& x,
                                   uint32_t count, const Floats& scratch) {
  constexpr float kLeastNormal = 0x1p-126f;
  // The last place of this number is 1, so adding it rounds. The casts that follow are then exact.
  constexpr float kRounder = 0x1.8p23f;
  const Floats magnitudes = scratch[kRowScratch];
  const LocalTensor<half> halves = magnitudes.ReinterpretCast<half>();
  Abs(magnitudes, x, count);
  Barrier();
  ReduceRow<true>(scale, magnitudes, count, scratch);
  Muls(scale, scale, 1.0f / 127, kBlockFloats);
  Barrier();
  Maxs(scale, scale, kLeastNormal, kBlockFloats);
  Barrier();
  ApplyFactor<true>(x, scale, count);
  Adds(x, x, kRounder, count);
  Barrier();
  Adds(x, x, -kRounder, count);
  Barrier();
  Cast(halves, x, RoundMode::CAST_RINT, count);
  Barrier();
  Cast(y, halves, RoundMode::CAST_RINT, count);
  Barrier();
}

}  // namespace k3
