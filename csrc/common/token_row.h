// RMSNorm and dynamic int8 quantisation of one token's float32 row in the UB. A row is whole blocks, and has
// at most 255 repeats. A "factor" is one value for the whole row, repeated over a block. The caller needs no
// barrier after any function but QuantizeRow.
#pragma once

#include "common/rows.h"
#if K3_VECTOR_REGISTERS
#include "common/token_row_registers.h"
#endif

namespace k3 {

// The floats of scratch that these functions need beyond the row's own count.
constexpr uint32_t kRowScratch = 6 * kRepeatFloats;
// Rows of whole pairs of repeats take shorter ways.
constexpr uint32_t kRepeatPair = 2 * kRepeatFloats;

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

// The same, but it overwrites x. Halving a row and reducing its blocks take a seventh of the cycles.
template <bool Largest>
__aicore__ inline void FoldRow(const Floats& factor, const Floats& x, uint32_t count,
                               const Floats& partials) {
  constexpr uint32_t kMostBlocks = 4 * kRepeatFloats;
  while (count > kMostBlocks * kBlockFloats && count % kRepeatPair == 0) {
    count /= 2;
    Largest ? Max(x, x, x[count], count) : Add(x, x, x[count], count);
    Barrier();
  }
  if (count > kMostBlocks * kBlockFloats || count % kRepeatFloats != 0)
    return ReduceRow<Largest>(factor, x, count, partials);
  if constexpr (Largest) {
    BlockReduceMax(partials, x, count / kRepeatFloats, kRepeatFloats, 1, 1, kRepeatBlocks);
  } else {
    BlockReduceSum(partials, x, count / kRepeatFloats, kRepeatFloats, 1, 1, kRepeatBlocks);
  }
  Barrier();
  ReduceRow<Largest>(factor, partials, count / kBlockFloats, partials[kMostBlocks]);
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
  const float inverseCount = 1.0f / static_cast<int32_t>(count);
#if K3_VECTOR_REGISTERS
  if (count % kRepeatPair == 0) {
    const uint16_t pairs = count / kRepeatPair;
    return asc_vf_call<RmsNormRegisters>(Address(x), Address(gamma), pairs, inverseCount, epsilon);
  }
#endif
  const Floats factor = scratch, partials = factor[kRepeatFloats], squares = scratch[kRowScratch];
  Mul(squares, x, x, count);
  Barrier();
  Mul(x, x, gamma, count);
  FoldRow<false>(factor, squares, count, partials);
  Muls(factor, factor, inverseCount, kBlockFloats);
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

// scale = max |x| / 127, as a factor and at least 2^-126, and y = round(x / scale). It may overwrite x.
__aicore__ inline void QuantizeRow(const LocalTensor<int8_t>& y, const Floats& scale, const Floats& x,
                                   uint32_t count, const Floats& scratch) {
  constexpr float kLeastNormal = 0x1p-126f;
  // The last place of this number is 1, so adding it rounds. The casts that follow are then exact.
  constexpr float kRounder = 0x1.8p23f;
#if K3_VECTOR_REGISTERS
  if (count % kRepeatPair == 0) {
    const uint16_t pairs = count / kRepeatPair;
    return asc_vf_call<QuantizeRegisters>(Address(y.ReinterpretCast<uint8_t>()), Address(scale), Address(x),
                                          pairs, kLeastNormal, kRounder);
  }
#endif
  const Floats magnitudes = scratch[kRowScratch];
  const LocalTensor<half> halves = magnitudes.ReinterpretCast<half>();
  Abs(magnitudes, x, count);
  Barrier();
  FoldRow<true>(scale, magnitudes, count, scratch);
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
}

// y = sums columnScales scale, where the scale is a factor. y may be the sums' own buffer.
__aicore__ inline void DequantizeRow(const Floats& y, const LocalTensor<int32_t>& sums,
                                     const Floats& columnScales, const Floats& scale, uint32_t count) {
#if K3_VECTOR_REGISTERS
  if (count % kRepeatFloats == 0) {
    const uint16_t vectors = count / kRepeatFloats;
    return asc_vf_call<DequantizeRegisters>(Address(y), Address(sums), Address(columnScales), Address(scale),
                                            vectors);
  }
#endif
  Cast(y, sums, RoundMode::CAST_RINT, count);
  Barrier();
  Mul(y, y, columnScales, count);
  Barrier();
  ApplyFactor<false>(y, scale, count);
}

}  // namespace k3
