// Views of matrices in L1, which lie there as NZ: fractals of 16 x 16, column of fractals after column.
#pragma once

#include "common/global.h"

namespace k3 {

constexpr uint32_t kFractalSide = 16;
constexpr uint32_t kFractalSize = kFractalSide * kFractalSide;

struct L1Matrix {
  LocalTensor<bfloat16_t> data;
  uint32_t rows;
  uint32_t columns;
  uint32_t rowStep;     // in fractals, to the next 16 rows
  uint32_t columnStep;  // and to the next 16 columns
  bool transposed;      // whether each fractal holds its part of the view column by column
  // A batch is this many matrices of one shape, `batchStep` elements apart.
  uint32_t batch;
  uint32_t batchStep;

  __aicore__ static inline L1Matrix Nz(const LocalTensor<bfloat16_t>& data, uint32_t rows, uint32_t columns,
                                       uint32_t batch = 1, uint32_t batchStep = 0) {
    return {data, rows, columns, 1, rows / kFractalSide, false, batch, batchStep};
  }

  __aicore__ inline L1Matrix T() const {
    return {data, columns, rows, columnStep, rowStep, !transposed, batch, batchStep};
  }
  __aicore__ inline L1Matrix Rows(uint32_t first, uint32_t count) const {
    return {data[first * kFractalSide * rowStep],
            count,
            columns,
            rowStep,
            columnStep,
            transposed,
            batch,
            batchStep};
  }
  __aicore__ inline L1Matrix Columns(uint32_t first, uint32_t count) const {
    return T().Rows(first, count).T();
  }
  // Two rows and two columns of fractals, `step` apart, starting with fractal (row, column).
  __aicore__ inline L1Matrix Four(uint32_t row, uint32_t column, uint32_t step) const {
    const uint32_t first = (row * rowStep + column * columnStep) * kFractalSize, side = 2 * kFractalSide;
    return {data[first], side, side, step * rowStep, step * columnStep, transposed, batch, batchStep};
  }
  __aicore__ inline L1Matrix operator[](uint32_t i) const {
    return {data[i * batchStep], rows, columns, rowStep, columnStep, transposed, 1, 0};
  }
  __aicore__ inline uint32_t Size() const { return rows * columns; }
};

// Cuts the rows into `matrices`, which follow each other in L1. A whole matrix reaches L0 in fewer loads than
// some rows of a taller one.
__aicore__ inline void LoadMatrices(const LocalTensor<bfloat16_t>& target, const GmRows& source,
                                    uint16_t matrices = 1) {
  const uint16_t rows = source.count / matrices;
  const uint16_t columns = source.bytes / sizeof(bfloat16_t);
  const uint16_t stride = source.stride / sizeof(bfloat16_t);
  const uint16_t from = matrices > 1 ? rows * stride : 0, to = matrices > 1 ? rows * columns : 0;
  DataCopy(target, As<bfloat16_t>(source.data),
           Nd2NzParams(matrices, rows, columns, from, stride, rows, 1, to));
}

// A matrix of `rows` rows, from a source with any stride. Zeros complete it.
__aicore__ inline void LoadPadded(const LocalTensor<bfloat16_t>& target, const GmRows& source,
                                  uint16_t rows) {
  const uint16_t columns = source.bytes / sizeof(bfloat16_t);
  if (source.count < rows) {
    const uint16_t filled = source.count;
    Fill(target[filled * kFractalSide].ReinterpretCast<int16_t>(),
         InitConstValueParams<int16_t>(columns / kFractalSide, rows - filled, filled, 0));
  }
  // The copy's stride has 16 bits.
  const int64_t stride = source.stride / sizeof(bfloat16_t);
  const uint16_t step = stride <= UINT16_MAX ? source.count : 1;
  for (uint32_t row = 0; row < source.count; row += step) {
    DataCopy(
        target[row * kFractalSide], As<bfloat16_t>(source.Slice(row, step).data),
        Nd2NzParams(1, step, columns, 0, step > 1 ? static_cast<uint16_t>(stride) : columns, rows, 1, 0));
  }
}

}  // namespace k3
