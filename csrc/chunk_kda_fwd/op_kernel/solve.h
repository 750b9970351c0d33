// Vector stage 2: the blocks on the diagonal of W = -(I + diag(beta) Akk)^-1 diag(beta), for the strictly
// lower scores Akk. They replace those of Akk, and the cube joins them.
//
// This is substitution in float32, which stays exact where keys repeat and powers of Akk explode. With
// L = -diag(beta) Akk, it starts from W = -diag(beta), and for j from a block's first token up,
//   W[i] += L[i, j] W[j]  for all i > j
// takes one instruction for eight columns of all four blocks.
#pragma once

#include "diagonals.h"
#include "vector_memory.h"

namespace k3 {
namespace chunk {

class SolveStage {
 public:
  __aicore__ inline SolveStage(VectorPorts& ports) : ports_(ports) {}

  __aicore__ inline void Run(const Item& item, const Floats& minusBeta) {
    const Floats w = TileQ::Get();
    ports_.inQueue.Request(Scores(item.staging, kAqk));
    ports_.inQueue.Request(Scores(item.staging, kW));
    MakeDiagonalFractals(w, minusBeta, kBlocks, kNextSolved);

    // Aqk goes first, so that its slot can take the next item's gate meanwhile.
    const Floats aqk = ports_.inQueue.Receive<float>();
    ZeroAboveDiagonal(aqk);
    Store(item.staging, kAqk, aqk);

    const Floats akk = ports_.inQueue.Receive<float>();
    Weigh(akk, minusBeta);
    Substitute(w, akk);
    DataCopy(akk, w, DataCopyParams(kBlocks, kFractal, kNextSolved - kFractal, kNextDiagonal - kFractal));
    Store(item.staging, kW, akk);
  }

 private:
  // The squares are NZ. These count the UB's blocks: in a row of a fractal, in all of it, and
  // to the next one on the diagonal.
  static constexpr uint8_t kRow = kBlock / kBlockFloats;
  static constexpr uint8_t kFractal = kBlock * kRow, kNextDiagonal = (kBlocks + 1) * kFractal;
  // The gap keeps the four blocks of W in different banks.
  static constexpr uint8_t kNextSolved = kFractal + 2;
  static constexpr uint32_t kLanesOfBlocks = kBlocks * kBlockFloats;
  // A block of L, less its first row, which is not used.
  static constexpr uint32_t kWeights = (kBlock - 1) * kBlock;

  // Turns the blocks on the diagonal into those of L. With blocks a row apart, a repeat is a quarter of one.
  __aicore__ static inline void Weigh(const Floats& akk, const Floats& minusBeta) {
    const Floats column = TileK::Get();
    ToColumn(column, minusBeta, kChunk);
    Barrier();
    const BinaryRepeatParams strides(kRow, kRow, 1, kNextDiagonal, kNextDiagonal, kBlock);
    for (uint32_t row = 0; row < kBlock; row += kBlockFloats) {
      for (uint32_t at = row * kBlock; at <= row * kBlock + row; at += kBlockFloats)
        Mul(akk[at], akk[at], column[row * kBlockFloats], kRepeatFloats, kBlocks, strides);
    }
    Barrier();
  }

  // Ends with a barrier.
  __aicore__ static inline void Substitute(const Floats& w, const Floats& l) {
    constexpr uint8_t kNextColumn = kWeights + 4;
    const Floats columns = TileD::Get();
    for (uint32_t block = 0; block < kBlocks; ++block) {
      ToColumn(columns[block * kNextColumn * kBlockFloats], l[block * kNextDiagonal * kBlockFloats + kBlock],
               kWeights);
    }
    Barrier();
    const BinaryRepeatParams strides(kNextSolved, kNextSolved, kNextColumn, kRow, 0, kBlock);
    for (uint32_t j = 0; j + 1 < kBlock; ++j) {
      // W[j] is zero after column j.
      for (uint32_t c = 0; c <= j; c += kBlockFloats) {
        MulAddDst(w[(j + 1) * kBlock + c], w[j * kBlock + c], columns[j * (kBlock + 1) * kBlockFloats],
                  kLanesOfBlocks, kBlock - 1 - j, strides);
      }
      Barrier();
    }
  }

  // Zeros are written, not multiplied in: the entries there can be huge.
  __aicore__ static inline void ZeroAboveDiagonal(const Floats& square) {
    uint64_t above[2] = {0x0080C0E0F0F8FCFE, 0};
    for (uint32_t at = 0; at < kBlock; at += kBlockFloats)
      Duplicate(square[at * (kBlock + 1)], 0.0f, above, kBlocks, kRow, kNextDiagonal);
    Duplicate(square[kBlockFloats], 0.0f, kRepeatFloats, kBlocks, kRow, kNextDiagonal);
  }

  // The cube leaves each fractal of Aqk, and then that of Akk.
  __aicore__ static inline GmRows Scores(const Bytes& staging, uint32_t square) {
    constexpr uint32_t kBytes = kScorePairBytes / 2;
    return {staging[kStagingScores + (square == kAqk ? 0 : kBytes)], kBlocks * kBlocks, kBytes, 2 * kBytes};
  }

  __aicore__ inline void Store(const Bytes& staging, uint32_t square, const Floats& x) {
    constexpr uint32_t kPart = kSplitSquareBytes / 2;
    Barrier();
    ports_.StoreSplit(Dense(staging[kStagingSolved + square * kSplitSquareBytes], kPart), kPart, x,
                      TileK::Get());
    ports_.inQueue.Release();
  }

  VectorPorts& ports_;
};

}  // namespace chunk
}  // namespace k3
