// Diagonal matrices, which the cube has no way to make itself.
#pragma once

#include "common/rows.h"
#include "workspace.h"

namespace k3 {
namespace chunk {

// Writes `count` squares of 8 x 8, `nextSquare` blocks apart in a matrix with rows of `row` blocks. Their
// diagonals are blocks of `values`, `nextValues` apart. With blocks a row apart, a repeat is one square.
__aicore__ inline void SetDiagonals(const Floats& first, const Floats& values, uint8_t count, uint8_t row,
                                    uint8_t nextSquare, uint8_t nextValues) {
  uint64_t diagonal[2] = {0x8040201008040201, 0};
  Muls(first, values, 1.0f, diagonal, count, UnaryRepeatParams(row, 0, nextSquare, nextValues));
}

// A matrix of 64 x 64. Ends with a barrier.
__aicore__ inline void MakeDiagonal(const Floats& square, const Floats& values) {
  Duplicate(square, 0.0f, kSquareFloats);
  Barrier();
  SetDiagonals(square, values, kChunk / kBlockFloats, kRepeatBlocks, kBlockFloats * kRepeatBlocks + 1, 1);
  Barrier();
}

// `count` fractals, `next` blocks apart. Ends with a barrier.
__aicore__ inline void MakeDiagonalFractals(const Floats& fractals, const Floats& values, uint8_t count,
                                            uint8_t next) {
  constexpr uint8_t kRow = kBlock / kBlockFloats;
  Duplicate(fractals, 0.0f, count * next * kBlockFloats);
  Barrier();
  for (uint32_t i = 0; i < kBlock; i += kBlockFloats)
    SetDiagonals(fractals[i * (kBlock + 1)], values[i], count, kRow, next, kRow);
  Barrier();
}

template <typename OutQueue>
__aicore__ inline void StoreIdentities(const Workspace& workspace, uint32_t side, OutQueue& outQueue,
                                       const Floats& scratch) {
  const Floats values = scratch[kSquareFloats];
  Duplicate(values, -1.0f, kChunk / 2);
  Duplicate(values[kChunk / 2], 1.0f, kChunk / 2);
  MakeDiagonal(scratch, values);
  if (side == 0) {
    outQueue.Store(workspace.Identities(), scratch, sizeof(bfloat16_t));
  } else {
    outQueue.Store(workspace.LastRowsAsFloats(), scratch[(kChunk - kBlock) * kChunk], sizeof(float));
  }
  SignalCube(kIdentitiesReady);
}

}  // namespace chunk
}  // namespace k3
