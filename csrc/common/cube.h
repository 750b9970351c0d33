// Products of bfloat16 matrices on the cube, summed in float32. Every size is a multiple of 16.
// Products of int8 are summed in int32. Their matrices are viewed as bfloat16, two columns as one, and their
// inner size is a multiple of 32.
#pragma once

#include "common/buffers.h"
#include "common/l1_matrix.h"

namespace k3 {

template <typename Slots, int32_t FirstEvent = 0>
using L1Queue = Channel<Slots, HardEvent::MTE2_MTE1, HardEvent::MTE1_MTE2, FirstEvent>;

// Works on one sum at a time: Multiply, any number of MultiplyAdd, Store or Keep, then Finish.
// A product of two bfloat16 batches is a batch of sums, which only Keep takes. Small products so share their
// latency. Operands are double-buffered, so loads and products overlap. With two slots for sums, stores
// overlap too.
template <uint32_t SumSlots>
class BasicCube {
 public:
  static constexpr uint32_t kMaxOperandBytes = kL0ABytes / 2;
  static constexpr uint32_t kMaxSumBytes = kL0CBytes / SumSlots;

  // The last `padding` rows of each `a` are left out, and may hold anything. At least two rows must remain,
  // since the cube reads a single row in another layout. So are the last `columnPadding` columns of `b`.
  template <typename T = bfloat16_t>
  __aicore__ inline void Multiply(const L1Matrix& a, const L1Matrix& b, uint32_t padding = 0,
                                  uint32_t columnPadding = 0) {
    sum_ = sums_.template Acquire<float>();
    m_ = a.rows;
    usedRows_ = a.rows - padding;
    n_ = b.columns * sizeof(bfloat16_t) / sizeof(T) - columnPadding;
    Product<T>(a, b, true);
  }

  template <typename T = bfloat16_t>
  __aicore__ inline void MultiplyAdd(const L1Matrix& a, const L1Matrix& b) {
    // The hardware orders the terms of a sum by itself only if it has ten fractals or more.
    if ((usedRows_ / kFractalSide) * (n_ / kFractalSide) < 10) PipeBarrier<PIPE_M>();
    Product<T>(a, b, false);
  }

  // Writes the first `target.count` rows of the sum.
  template <typename T, typename Sum = float>
  __aicore__ inline void Store(const GmRows& target) {
    FixpipeParamsV220 parameters(n_, target.count, m_, target.stride / sizeof(T), false);
    if constexpr (sizeof(T) != sizeof(float)) parameters.quantPre = QuantMode_t::F322BF16;
    sums_.HandOver();
    Fixpipe<T, Sum, CFG_ROW_MAJOR>(As<T>(target.data), sum_.ReinterpretCast<Sum>(), parameters);
  }

  // Rounds the sum into L1, as an operand of later products. The target is not transposed.
  __aicore__ inline void Keep(const L1Matrix& target) {
    const uint16_t rows = target.rowStep == 1 ? m_ : kFractalSide;
    const uint32_t stride = target.columnStep * (kNzStrideInElements ? kFractalSize : kFractalSide);
    FixpipeParamsV220 parameters(n_, rows, m_, stride, false);
    parameters.quantPre = QuantMode_t::F322BF16;
    sums_.HandOver();
    for (uint32_t i = 0; i < target.batch; ++i) {
      for (uint32_t row = 0; row < m_; row += rows) {
        Fixpipe<bfloat16_t, float, CFG_NZ>(target[i].Rows(row, rows).data,
                                           sum_[i * m_ * n_ + row * kFractalSide], parameters);
      }
    }
  }

  // Only where kCubeWritesUb.
  __aicore__ inline void Share(const LocalTensor<float>& ub) {
    sums_.HandOver();
    ShareSum(ub, sum_, m_, n_);
  }

  __aicore__ inline void Finish() { sums_.Recycle(); }

 private:
  using Lefts = Region<TPosition::A2, kL0ABytes, 0, kMaxOperandBytes, 2>;
  using Rights = Region<TPosition::B2, kL0BBytes, 0, kMaxOperandBytes, 2>;
  using Sums = Region<TPosition::CO1, kL0CBytes, 0, kMaxSumBytes, SumSlots>;

  template <typename T>
  __aicore__ inline void Product(const L1Matrix& a, const L1Matrix& b, bool first) {
    // One pair of events covers a slot of L0A and the same slot of L0B.
    const LocalTensor<bfloat16_t> left = operands_.template Acquire<bfloat16_t>();
    const LocalTensor<bfloat16_t> right = Rights::template Get<bfloat16_t>(slot_);
    slot_ ^= 1;
    // L0A takes each fractal row by row, and L0B column by column.
    for (uint32_t i = 0; i < b.batch; ++i)
      LoadFractals(left[i * a.Size()], kL0AIsNz ? a[i].T() : a[i], a.transposed);
    const MmadParams parameters(usedRows_, n_, b.rows, 0, false, first);
    if constexpr (sizeof(T) == 1) {
      LoadSquares(right.ReinterpretCast<T>(), b);
      operands_.HandOver();
      Mmad(sum_.ReinterpretCast<int32_t>(), left.ReinterpretCast<T>(), right.ReinterpretCast<T>(),
           parameters);
    } else {
      for (uint32_t i = 0; i < b.batch; ++i) LoadFractals(right[i * b.Size()], b[i], !b.transposed);
      operands_.HandOver();
      for (uint32_t i = 0; i < b.batch; ++i)
        Mmad(sum_[i * m_ * n_], left[i * a.Size()], right[i * b.Size()], parameters);
    }
    operands_.Recycle();
  }

  // Lays out the fractals of `x` along its rows.
  __aicore__ static inline void LoadFractals(const LocalTensor<bfloat16_t>& target, const L1Matrix& x,
                                             bool transposeEach) {
    uint32_t runs = x.rows / kFractalSide;
    uint32_t length = x.columns / kFractalSide;
    if constexpr (kLoadsTiles) {
      // A tile's m runs along the fractals that touch in L1.
      if (transposeEach && x.rowStep == 1)
        return LoadTile(target, x.data, runs, length, x.columnStep, length, true);
      if (!transposeEach && x.columnStep == 1)
        return LoadTile(target, x.data, length, runs, x.rowStep, length, false);
    }
    if (x.rowStep == length * x.columnStep) {
      length *= runs;
      runs = 1;
    }
    for (uint32_t run = 0; run < runs; ++run) {
      const LocalTensor<bfloat16_t> to = target[run * length * kFractalSize];
      const LocalTensor<bfloat16_t> from = x.data[run * x.rowStep * kFractalSize];
      if constexpr (kLoadsTiles) {
        LoadTile(to, from, 1, length, x.columnStep, transposeEach ? length : 1, transposeEach);
      } else {
        LoadData(to, from, LoadData2DParams(0, length, x.columnStep, 0, 0, transposeEach, 0));
      }
    }
  }

  // The same for an int8 matrix that is not transposed, whose fractals can only be turned in pairs.
  __aicore__ static inline void LoadSquares(const LocalTensor<int8_t>& target, const L1Matrix& x) {
    const LoadData2dTransposeParams parameters(0, x.columns / kFractalSide, x.columnStep / 2, 1, 0);
    for (uint32_t row = 0; row < x.rows; row += 2 * kFractalSide) {
      LoadDataWithTranspose(target[row * 2 * x.columns], x.data[row * kFractalSide].ReinterpretCast<int8_t>(),
                            parameters);
    }
  }

  Channel<Lefts, HardEvent::MTE1_M, HardEvent::M_MTE1, 0> operands_;
  Channel<Sums, HardEvent::M_FIX, HardEvent::FIX_M, 0> sums_;
  LocalTensor<float> sum_;
  uint32_t slot_ = 0;
  uint16_t m_ = 0;
  uint16_t usedRows_ = 0;
  uint16_t n_ = 0;
};

using Cube = BasicCube<2>;

}  // namespace k3
