// Products of bfloat16 matrices on the cube, summed in float32. Every size is a multiple of 16.
// Products of int8 are summed in int32. Their matrices are viewed as bfloat16, two columns as one, and their
// inner size is a multiple of 32.
#pragma once

#include "common/buffers.h"
#include "common/l1_matrix.h"

namespace k3 {

template <typename Slots, int32_t FirstEvent = 0>
using L1Queue = Channel<Slots, HardEvent::MTE2_MTE1, HardEvent::MTE1_MTE2, FirstEvent>;

// Goes between two terms of a sum. The hardware orders them by itself only if it has ten fractals or more.
__aicore__ inline void OrderTerms(uint32_t m, uint32_t n) {
  if ((m / kFractalSide) * (n / kFractalSide) < 10) PipeBarrier<PIPE_M>();
}

// Lays out the fractals of `x` along its rows.
__aicore__ inline void LoadFractals(const LocalTensor<bfloat16_t>& target, const L1Matrix& x,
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
  if (!kLoadsTiles && length < runs) {
    // Fewer loads go down the columns.
    for (uint32_t i = 0; i < length; ++i) {
      LoadData(target[i * kFractalSize], x.data[i * x.columnStep * kFractalSize],
               LoadData2DParams(0, runs, x.rowStep, 0, length - 1, transposeEach, 0));
    }
    return;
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

// L0A takes each fractal row by row, and L0B column by column. The matrices of a batch follow each other.
__aicore__ inline void LoadLeft(const LocalTensor<bfloat16_t>& target, const L1Matrix& a) {
  for (uint32_t i = 0; i < a.batch; ++i)
    LoadFractals(target[i * a.Size()], kL0AIsNz ? a[i].T() : a[i], a.transposed);
}
__aicore__ inline void LoadRight(const LocalTensor<bfloat16_t>& target, const L1Matrix& b) {
  for (uint32_t i = 0; i < b.batch; ++i) LoadFractals(target[i * b.Size()], b[i], !b.transposed);
}

// Writes the first `target.count` rows of a sum of m x n.
template <typename T, typename Sum>
__aicore__ inline void StoreSum(const GmRows& target, const LocalTensor<Sum>& sum, uint16_t m, uint16_t n) {
  FixpipeParamsV220 parameters(n, target.count, m, target.stride / sizeof(T), false);
  if constexpr (sizeof(T) != sizeof(float)) parameters.quantPre = QuantMode_t::F322BF16;
  Fixpipe<T, Sum, CFG_ROW_MAJOR>(As<T>(target.data), sum, parameters);
}

// Writes a sum of m x n as rows of an NZ matrix that has `allRows`.
template <typename T>
__aicore__ inline void StoreSumNz(const Bytes& target, uint32_t allRows, const LocalTensor<float>& sum,
                                  uint16_t m, uint16_t n) {
  const uint32_t elements = allRows * kFractalSide;
  FixpipeParamsV220 parameters(n, m, m, kNzStrideInElements ? elements : elements * sizeof(T) / kBlockBytes,
                               false);
  if constexpr (sizeof(T) != sizeof(float)) parameters.quantPre = QuantMode_t::F322BF16;
  Fixpipe<T, float, CFG_NZ>(As<T>(target), sum, parameters);
}

// Rounds a sum into L1, as an operand of later products. The target is one matrix and is not transposed. The
// fractals in each of its columns touch.
__aicore__ inline void KeepSum(const L1Matrix& target, const LocalTensor<float>& sum, uint16_t m,
                               uint16_t n) {
  const uint32_t stride = target.columnStep * (kNzStrideInElements ? kFractalSize : kFractalSide);
  FixpipeParamsV220 parameters(n, m, m, stride, false);
  parameters.quantPre = QuantMode_t::F322BF16;
  Fixpipe<bfloat16_t, float, CFG_NZ>(target.data, sum, parameters);
}

// The factors in L0A and L0B: Load, any number of Mmad, then Release. Each has two slots, so that loads and
// products overlap.
class CubeOperands {
 public:
  static constexpr uint32_t kMaxBytes = kL0ABytes / 2;
  static constexpr int32_t kNextEvent = 2;

  template <typename T = bfloat16_t>
  __aicore__ inline void Load(const L1Matrix& a, const L1Matrix& b) {
    // One pair of events covers a slot of L0A and the same slot of L0B.
    left = slots_.Acquire<bfloat16_t>();
    right = Rights::Get<bfloat16_t>(slot_);
    slot_ ^= 1;
    LoadLeft(left, a);
    if (preloaded_ > 0) {
      --preloaded_;
    } else {
      LoadAs<T>(right, b);
    }
    slots_.HandOver();
  }

  __aicore__ inline bool CanPreload() const { return preloaded_ < Rights::kSlots; }
  // Loads `b` for the next Load that has none yet. The caller first waits for all earlier products.
  template <typename T = bfloat16_t>
  __aicore__ inline void Preload(const L1Matrix& b) {
    LoadAs<T>(Rights::Get<bfloat16_t>(slot_ ^ preloaded_++), b);
  }

  __aicore__ inline void Release() { slots_.Recycle(); }

  LocalTensor<bfloat16_t> left, right;

 private:
  using Lefts = Region<TPosition::A2, kL0ABytes, 0, kMaxBytes, 2>;
  using Rights = Region<TPosition::B2, kL0BBytes, 0, kMaxBytes, 2>;

  template <typename T>
  __aicore__ static inline void LoadAs(const LocalTensor<bfloat16_t>& target, const L1Matrix& b) {
    if constexpr (sizeof(T) == 1) {
      LoadSquares(target.ReinterpretCast<T>(), b);
    } else {
      LoadRight(target, b);
    }
  }

  // LoadRight for an int8 matrix that is not transposed, whose fractals can only be turned in pairs.
  __aicore__ static inline void LoadSquares(const LocalTensor<int8_t>& target, const L1Matrix& x) {
    constexpr uint32_t kSquareBytes = 4 * kFractalSize;
    const LocalTensor<int8_t> source = x.data.ReinterpretCast<int8_t>();
    const uint32_t down = x.rows / (2 * kFractalSide), across = x.columns / kFractalSide,
                   step = x.columnStep / 2;
    // Each load runs along the longer side.
    for (uint32_t i = 0; i < Lesser(down, across); ++i) {
      if (down <= across) {
        LoadDataWithTranspose(target[i * across * kSquareBytes], source[i * kSquareBytes],
                              LoadData2dTransposeParams(0, across, step, 1, 0));
      } else {
        LoadDataWithTranspose(target[i * kSquareBytes], source[i * step * kSquareBytes],
                              LoadData2dTransposeParams(0, down, 1, 2 * across - 1, 0));
      }
    }
  }

  Channel<Lefts, HardEvent::MTE1_M, HardEvent::M_MTE1, 0> slots_;
  uint32_t slot_ = 0, preloaded_ = 0;
};

template <uint32_t Start, uint32_t Bytes, uint32_t Slots = 1>
using InL0C = Region<TPosition::CO1, kL0CBytes, Start, Bytes, Slots>;

// Works on one sum at a time: Multiply, any number of MultiplyAdd, then Store. With two slots or more, stores
// overlap products.
template <uint32_t SumSlots>
class BasicCube {
 public:
  // The last `padding` rows of each `a` are left out, and may hold anything. At least two rows must remain,
  // since the cube reads a single row in another layout. So are the last `columnPadding` columns of `b`.
  template <typename T = bfloat16_t>
  __aicore__ inline void Multiply(const L1Matrix& a, const L1Matrix& b, uint32_t padding = 0,
                                  uint32_t columnPadding = 0) {
    sum_ = sums_.template Acquire<float>();
    m_ = a.rows;
    n_ = b.columns * sizeof(bfloat16_t) / sizeof(T) - columnPadding;
    usedRows_ = m_ - padding;
    Product<T>(a, b, true);
  }

  template <typename T = bfloat16_t>
  __aicore__ inline void MultiplyAdd(const L1Matrix& a, const L1Matrix& b) {
    OrderTerms(usedRows_, n_);
    Product<T>(a, b, false);
  }

  template <typename T, typename Sum = float>
  __aicore__ inline void Store(const GmRows& target) {
    sums_.HandOver();
    StoreSum<T>(target, sum_.ReinterpretCast<Sum>(), m_, n_);
    sums_.Recycle();
  }

  CubeOperands operands;

 private:
  template <typename T>
  __aicore__ inline void Product(const L1Matrix& a, const L1Matrix& b, bool first) {
    operands.Load<T>(a, b);
    const MmadParams parameters(usedRows_, n_, b.rows, 0, false, first);
    if constexpr (sizeof(T) == 1) {
      Mmad(sum_.ReinterpretCast<int32_t>(), operands.left.ReinterpretCast<T>(),
           operands.right.ReinterpretCast<T>(), parameters);
    } else {
      Mmad(sum_, operands.left, operands.right, parameters);
    }
    operands.Release();
  }

  Channel<InL0C<0, kL0CBytes / SumSlots, SumSlots>, HardEvent::M_FIX, HardEvent::FIX_M, 0> sums_;
  LocalTensor<float> sum_;
  uint16_t m_ = 0, n_ = 0, usedRows_ = 0;
};

}  // namespace k3
