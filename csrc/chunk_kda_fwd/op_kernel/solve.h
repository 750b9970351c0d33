// Vector stage 2: the blocks on the diagonal of W = -(I + diag(beta) Akk)^-1 diag(beta), for the strictly
// lower scores Akk. The cube joins them.
//
// This is substitution in float32, which stays exact where keys repeat and powers of Akk explode. With
// Y = W^T and L = -Akk diag(beta), it starts from Y = -diag(beta), and for j from a block's last token down,
//   Y[i] += L[j, i] Y[j]  for all i < j
// takes one instruction for eight columns of all four blocks.
#pragma once

#include "diagonals.h"
#include "vector_memory.h"

namespace k3 {
namespace chunk {

class SolveStage {
 public:
  __aicore__ inline SolveStage(VectorPorts& ports, const KdaInputs& inputs)
      : ports_(ports), inputs_(inputs) {}

  __aicore__ inline void Run(const Item& item) {
    const TokenRange& range = item.tokens;
    const Bytes& staging = item.staging;
    const Floats y = TileQ::Get(), aqk = y[kSquareFloats], minusBeta = Factors::Get();
    ports_.inQueue.Request(inputs_.beta.Rows(range, 1));
    inputs_.ActivateBeta(minusBeta, kChunk, ports_.inQueue.Receive<uint8_t>(), range.count, Scratch::Get());
    ports_.inQueue.Release();
    Muls(minusBeta, minusBeta, -1.0f, kChunk);
    MakeDiagonal(y, minusBeta);

    ports_.inQueue.Request(Scores(staging, kBlock));
    ports_.inQueue.Request(Scores(staging, 0));
    const Floats akk = ports_.inQueue.Receive<float>();
    Weigh(akk, minusBeta);
    Substitute(y);
    ports_.StoreSplit(Solved(staging, 2, 1), akk, TileK::Get());
    ports_.inQueue.Release();

    ports_.inQueue.Unpack(aqk, sizeof(float), kSquareFloats);
    Barrier();
    ZeroAboveDiagonal(aqk);
    ports_.StoreSplit(Solved(staging, 0, 2), y, TileD::Get());
  }

 private:
  static_assert(kChunk == kRepeatFloats, "a row of scores is one repeat");
  static constexpr uint8_t kRow = kRepeatBlocks;
  // With blocks a row apart, a repeat is a square of 8 x 8, and this stride leads to the next on the
  // diagonal.
  static constexpr uint8_t kNextSquare = kBlockFloats * kRow + 1;
  // With this block stride, half a repeat is the same eight places in each of the four blocks.
  static constexpr uint8_t kNextBlock = 2 * kNextSquare;
  static constexpr uint32_t kLanesOfBlocks = kBlocks * kBlockFloats;
  // A block of L, less its first row, which is not used.
  static constexpr uint32_t kWeights = (kBlock - 1) * kBlock;

  // Leaves the blocks of L in the key tile.
  __aicore__ static inline void Weigh(const Floats& akk, const Floats& minusBeta) {
    constexpr uint8_t kNarrow = kBlock / kBlockFloats;
    const BinaryRepeatParams strides(kWeights / kBlockFloats, kNextBlock, kNarrow, kNarrow, kRow, 0);
    for (uint32_t c = 0; c < kBlock; c += kBlockFloats)
      Mul(TileK::Get()[c], akk[kChunk + c], minusBeta[c], kLanesOfBlocks, kBlock - 1, strides);
  }

  __aicore__ static inline void Substitute(const Floats& y) {
    // The gap keeps the four columns in different banks.
    constexpr uint8_t kNextColumn = kWeights + 2;
    const Floats columns = TileD::Get();
    Barrier();
    for (uint32_t block = 0; block < kBlocks; ++block)
      ToColumn(columns[block * kNextColumn * kBlockFloats], TileK::Get()[block * kWeights], kWeights);
    const BinaryRepeatParams strides(kNextBlock, kNextBlock, kNextColumn, kRow, 0, 1);
    for (uint32_t j = kBlock - 1; j > 0; --j) {
      Barrier();
      // Y[j] is zero before column j.
      for (uint32_t c = j / kBlockFloats * kBlockFloats; c < kBlock; c += kBlockFloats)
        MulAddDst(y[c], y[j * kChunk + c], columns[(j - 1) * kBlock * kBlockFloats], kLanesOfBlocks, j,
                  strides);
    }
  }

  // The queries' scores start at row 0 of each block, and the keys' at row 16.
  __aicore__ static inline GmRows Scores(const Bytes& staging, uint32_t row) {
    constexpr uint32_t kBytes = kBlock * kChunk * sizeof(float);
    return {staging[kStagingScores + row * kChunk * sizeof(float)], kBlocks, kBytes, 2 * kBytes};
  }

  __aicore__ static inline GmRows Solved(const Bytes& staging, uint32_t first, uint32_t squares) {
    return Matrix(staging[kStagingSolved + first * kSplitSquareBytes], squares * kChunk, 2 * kNarrowRow);
  }

  // Inside the blocks on the diagonal. Zeros are written, not multiplied in: the entries there can be huge.
  __aicore__ static inline void ZeroAboveDiagonal(const Floats& square) {
    uint64_t above[2] = {0x0080C0E0F0F8FCFE, 0};
    Duplicate(square, 0.0f, above, kChunk / kBlockFloats, kRow, kNextSquare);
    Duplicate(square[kBlockFloats], 0.0f, kRepeatFloats, kBlocks, kRow, kNextBlock);
  }

  VectorPorts& ports_;
  const KdaInputs& inputs_;
};

}  // namespace chunk
}  // namespace k3
