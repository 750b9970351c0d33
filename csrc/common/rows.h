// Vector arithmetic on float32 tiles of [rows, K]. A row is two repeats, so most steps are two instructions.
// A "column" holds one value per row, repeated over a block, as Brcb leaves it.
// These functions order their own steps. The caller puts a barrier between them where they depend.
#pragma once

#include "common/chip.h"
#include "common/kda_arguments.h"

namespace k3 {

using Floats = LocalTensor<float>;
using Raw = LocalTensor<uint8_t>;

constexpr uint8_t kRowBlocks = kKeyDim / kBlockFloats;
constexpr uint8_t kRepeatBlocks = kRepeatFloats / kBlockFloats;
constexpr uint32_t kRowBytes = kKeyDim * sizeof(float);
static_assert(kKeyDim == 2 * kRepeatFloats);

__aicore__ inline void Barrier() { PipeBarrier<PIPE_V>(); }

__aicore__ inline void ToColumn(const Floats& column, const Floats& values, uint32_t count) {
  Brcb(column, values, DivideUp(count, kBlockFloats), BrcbRepeatParams(1, kRepeatBlocks));
}

__aicore__ inline void AddRow(const Floats& tile, const Floats& row, uint32_t rows) {
  const BinaryRepeatParams strides(1, 1, 1, kRowBlocks, kRowBlocks, 0);
  for (uint32_t c = 0; c < kKeyDim; c += kRepeatFloats)
    Add(tile[c], tile[c], row[c], kRepeatFloats, rows, strides);
}

__aicore__ inline void MulByRow(const Floats& out, const Floats& tile, const Floats& row, uint32_t rows) {
  const BinaryRepeatParams strides(1, 1, 1, kRowBlocks, kRowBlocks, 0);
  for (uint32_t c = 0; c < kKeyDim; c += kRepeatFloats)
    Mul(out[c], tile[c], row[c], kRepeatFloats, rows, strides);
}

__aicore__ inline void MulByColumn(const Floats& tile, const Floats& column, uint32_t rows) {
  const BinaryRepeatParams strides(1, 1, 0, kRowBlocks, kRowBlocks, 1);
  for (uint32_t c = 0; c < kKeyDim; c += kRepeatFloats)
    Mul(tile[c], tile[c], column, kRepeatFloats, rows, strides);
}

// tile += column * row
__aicore__ inline void AddOuterProduct(const Floats& tile, const Floats& column, const Floats& row,
                                       uint32_t rows) {
  const BinaryRepeatParams strides(1, 1, 0, kRowBlocks, 0, 1);
  for (uint32_t c = 0; c < kKeyDim; c += kRepeatFloats) {
    MulAddDst(tile[c], row[c], column, kRepeatFloats, rows, strides);
  }
}

// The scratch floats that Dots needs for each row.
constexpr uint32_t kDotScratch = kRepeatFloats + kBlockFloats;

// sums[r] = the sum of repeat r of `scratch`.
__aicore__ inline void SumRepeats(const Floats& sums, const Floats& scratch, uint32_t rows) {
  if (rows % kBlockFloats != 0) {
    WholeReduceSum(sums, scratch, kRepeatFloats, rows, 1, 1, kRepeatBlocks);
    return;
  }
  // Two block sums take a sixth of the cycles of one sum over the repeat.
  const Floats partial = scratch[rows * kRepeatFloats];
  BlockReduceSum(partial, scratch, rows, kRepeatFloats, 1, 1, kRepeatBlocks);
  Barrier();
  BlockReduceSum(sums, partial, rows / kBlockFloats, kRepeatFloats, 1, 1, kRepeatBlocks);
}

// dots[r] = <a[r], b[r]>, where the rows of b are `bStride` blocks apart: 0 for one row that all share.
__aicore__ inline void Dots(const Floats& dots, const Floats& a, const Floats& b, uint8_t bStride,
                            uint32_t rows, const Floats& scratch) {
  const BinaryRepeatParams strides(1, 1, 1, kRepeatBlocks, kRowBlocks, bStride);
  Mul(scratch, a, b, kRepeatFloats, rows, strides);
  Barrier();
  MulAddDst(scratch, a[kRepeatFloats], b[kRepeatFloats], kRepeatFloats, rows, strides);
  Barrier();
  SumRepeats(dots, scratch, rows);
}

// The most rows that Normalise takes, and the scratch that it needs for them.
constexpr uint32_t kNormRows = 64;
constexpr uint32_t kNormScratchBytes = kNormRows * (kDotScratch + 1) * sizeof(float);

// x *= scale / sqrt(<x, x> + epsilon), row by row. A row whose squares overflow becomes NaN.
__aicore__ inline void Normalise(const Floats& x, uint32_t rows, float scale, float epsilon,
                                 const Floats& scratch) {
  const Floats norms = scratch, rest = scratch[kNormRows], squares = rest[kNormRows];
  Dots(norms, x, x, kRowBlocks, rows, rest);
  Barrier();
  Adds(squares, norms, epsilon, rows);
  // The numerator is 0 <x, x> + scale. Over an infinite norm, the scale alone would give a row of zeros.
  Muls(rest, norms, 0.0f, rows);
  Barrier();
  Adds(rest, rest, scale, rows);
  // Rsqrt is only good to about three digits.
  Sqrt(norms, squares, rows);
  Barrier();
  Div(rest, rest, norms, rows);
  Barrier();
  ToColumn(rest[kNormRows], rest, rows);
  Barrier();
  MulByColumn(x, rest[kNormRows], rows);
}

// x = numerators * sigmoid(x), which with x as the numerators is SiLU.
__aicore__ inline void MulBySigmoid(const Floats& x, const Floats& numerators, uint32_t count,
                                    const Floats& scratch) {
  Muls(scratch, x, -1.0f, count);
  Barrier();
  Exp(scratch, scratch, count);
  Barrier();
  Adds(scratch, scratch, 1.0f, count);
  Barrier();
  Div(x, numerators, scratch, count);
}

}  // namespace k3
