// Vector stage 1: folds a chunk's decays into its queries and keys, so that the rest is matrix products.
//
// With D[i] the decay from the start of token i's block through token i, a query or key i meets key j through
//   x[i] D[i] . k[j] (decay from j to the start of i's block)
// and inside i's own block that last factor is 1 / D[j]. Only a bounded gate keeps it finite. For any other,
// the vector unit scores the blocks on the diagonal itself.
#pragma once

#include "conv_stage.h"
#include "diagonals.h"

namespace k3 {
namespace chunk {

class OperandStage {
 public:
  __aicore__ inline OperandStage(VectorPorts& ports, const KdaInputs& inputs, const ConvInputs& conv,
                                 const KdaArguments& kda)
      : ports_(ports), inputs_(inputs), conv_(conv), kda_(kda), bounded_(kda.gate.form == kGateBounded) {}

  __aicore__ inline void Run(const Item& item, const Floats& minusBeta) {
    const Floats q = TileQ::Get(), k = TileK::Get(), decay = TileD::Get();
    const TokenRange& range = item.tokens;
    const Bytes &staging = item.staging, &pack = item.pack;
    if (conv_.isGiven) Convolve(item);
    // A short chunk is completed with tokens that change nothing.
    FillTail(decay, range, 1.0f);
    inputs_.gate.CopyConstants(ports_.constants.Acquire<uint8_t>(), range.head);
    ports_.constants.Publish();
    ports_.inQueue.Load(decay, inputs_.gate.input.Rows(range, kKeyDim), inputs_.gate.input.ElementBytes());
    if (!conv_.isGiven) {
      ports_.inQueue.Request(inputs_.KeyRows(inputs_.q, range));
      ports_.inQueue.Request(inputs_.KeyRows(inputs_.k, range));
    }
    // The query tile is the better scratch, since it is in other banks than the decays.
    inputs_.gate.ToDecay(decay, range.count, ports_.constants.Receive<uint8_t>(),
                         conv_.isGiven ? Scratch::Get() : q);
    ports_.constants.Release();
    TakeScaled(q, range, conv_.isGiven ? -kda_.scale : kda_.scale);
    TakeScaled(k, range, 1.0f);
    ports_.inQueue.Request(inputs_.beta.Rows(range, 1));
    if (!bounded_) ScoreDiagonal(staging);
    Accumulate();
    inputs_.ActivateBeta(minusBeta, kChunk, ports_.inQueue.Receive<uint8_t>(), range.count, Scratch::Get());
    ports_.inQueue.Release();
    Muls(minusBeta, minusBeta, -1.0f, kChunk);

    StoreLeft(q, staging, Half(QueriesAndKeysOf(pack), 0));
    if (bounded_) {
      StoreLeft(k, staging[kBlock * kWideRow], Half(QueriesAndKeysOf(pack), 1));
      Div(k, k, decay, kTileFloats);
      Barrier();
    } else {
      ports_.inQueue.Request(inputs_.KeyRows(inputs_.k, range));
      TakeScaled(q, range, 1.0f);
      StoreLeft(q, staging[kBlock * kWideRow], Half(QueriesAndKeysOf(pack), 1));
    }
    StoreRight(staging);
    ports_.StoreSplit(Half(EndKeysOf(pack), 0), kWideRow, k, decay);
    constexpr uint32_t kDecayPart = kBlock * kWideRow;
    MakeDiagonalFractals(q, Before(kBlocks), kKeyDim / kBlock, kBlock * kBlock / kBlockFloats);
    ports_.StoreSplit(Dense(pack[kPackDecay], kDecayPart), kDecayPart, q, decay);
  }

 private:
  static constexpr uint32_t kBlockSpan = kBlock * kKeyDim;

  __aicore__ inline float Lift() const { return bounded_ ? kLift : 1.0f; }
  // The decay over a block, and that from the start of the chunk to a block, divided by the lift.
  __aicore__ static inline Floats Across(uint32_t block) { return Factors::Get()[block * kKeyDim]; }
  __aicore__ static inline Floats Before(uint32_t block) {
    return Factors::Get()[(kBlocks + block - 1) * kKeyDim];
  }

  __aicore__ static inline void FillTail(const Floats& tile, const TokenRange& range, float value) {
    if (range.count < kChunk) Duplicate(tile[range.count * kKeyDim], value, (kChunk - range.count) * kKeyDim);
  }

  // Leaves -q and -k in their tiles. With -v, such keys give the same state.
  __aicore__ inline void Convolve(const Item& item) {
    for (uint32_t i = 0; i < ConvInputs::kParts; ++i) {
      // The values go first, since they need a tile too.
      const auto part = ConvInputs::Part((ConvInputs::kV + i) % ConvInputs::kParts);
      ConvolveNegated(ports_, conv_, part, item, part == ConvInputs::kQ ? TileQ::Get() : TileK::Get());
      if (part == ConvInputs::kV) ports_.outQueue.Store(conv_.Values(item), TileK::Get(), sizeof(bfloat16_t));
    }
  }

  __aicore__ inline void TakeScaled(const Floats& x, const TokenRange& range, float scale) {
    FillTail(x, range, 0.0f);
    if (!conv_.isGiven) ports_.inQueue.Unpack(x, sizeof(bfloat16_t), range.count * kKeyDim);
    inputs_.Scale(x, range.count, scale, Scratch::Get());
  }

  // Turns each token's decay into D.
  __aicore__ inline void Accumulate() {
    const Floats d = TileD::Get();
    for (uint32_t at = 0; at < kTileFloats; at += kBlockSpan) Muls(d[at], d[at], Lift(), kKeyDim);
    // Repeats reach eight rows but not sixteen, so each half block runs alone, and then the halves are
    // joined.
    constexpr uint32_t kHalf = kBlock / 2;
    constexpr uint8_t kStride = kHalf * kRowBlocks;
    for (uint32_t at = kKeyDim; at < kHalf * kKeyDim; at += kRepeatFloats) {
      if (at % kKeyDim == 0) Barrier();
      Mul(d[at], d[at], d[at - kKeyDim], kRepeatFloats, kChunk / kHalf,
          BinaryRepeatParams(1, 1, 1, kStride, kStride, kStride));
    }
    Barrier();
    for (uint32_t at = kHalf * kKeyDim; at < kTileFloats; at += kBlockSpan)
      MulByRow(d[at], d[at], d[at - kKeyDim], kHalf);
    Barrier();
    // The last block's keeps the lift, which cancels the one in the keys as they reach the end of the chunk.
    for (uint32_t block = 0; block < kBlocks; ++block) {
      const float factor = block + 1 < kBlocks ? 1.0f / Lift() : 1.0f;
      Muls(Across(block), d[(block + 1) * kBlockSpan - kKeyDim], factor, kKeyDim);
    }
    Barrier();
    Muls(Before(1), Across(0), 1.0f / Lift(), kKeyDim);
    for (uint32_t block = 1; block < kBlocks; ++block) {
      Barrier();
      Mul(Before(block + 1), Before(block), Across(block), kKeyDim);
    }
  }

  // x D goes to the staging buffer, and x decayed from the start of the chunk to the pack. Overwrites the
  // query tile.
  __aicore__ inline void StoreLeft(const Floats& x, const Bytes& left, const GmRows& packed) {
    const Floats y = TileQ::Get();
    Mul(y, x, TileD::Get(), kTileFloats);
    Barrier();
    ports_.outQueue.Store({left, kBlocks, kBlock * kWideRow, 2 * kBlock * kWideRow}, y, sizeof(bfloat16_t));
    Barrier();
    Muls(y, y, 1.0f / Lift(), kBlockSpan);
    for (uint32_t block = 1; block < kBlocks; ++block) {
      MulByRow(y[block * kBlockSpan], y[block * kBlockSpan], Before(block), kBlock);
    }
    Barrier();
    ports_.outQueue.Store(packed, y, sizeof(bfloat16_t));
    Barrier();
  }

  // Carries the keys from block to block, and leaves them decayed to the end of the chunk.
  __aicore__ inline void StoreRight(const Bytes& staging) {
    const Floats k = TileK::Get();
    for (uint32_t block = 0; block < kBlocks; ++block) {
      const uint32_t rows = CubeReach(block, kda_.gate);
      if (rows == 0) continue;
      ports_.outQueue.Store(Matrix(staging[RightStart(block, kda_.gate) * kWideRow], rows, kWideRow), k,
                            sizeof(bfloat16_t));
      Barrier();
      MulByRow(k, k, Across(block), rows);
      Barrier();
    }
  }

  // Decays each block's keys one token at a time, which never divides. They end at the end of their block.
  __aicore__ inline void ScoreDiagonal(const Bytes& staging) {
    for (uint32_t block = 0; block < kBlocks; ++block) {
      const Floats keys = TileK::Get()[block * kBlockSpan];
      const Floats scores = ports_.outQueue.Acquire<float>();
      Duplicate(scores, 0.0f, 2 * kBlock * kBlock);
      for (uint32_t i = 0; i < kBlock; ++i) {
        const uint32_t at = block * kBlockSpan + i * kKeyDim;
        if (i > 0) {
          MulByRow(keys, keys, TileD::Get()[at], i);
          Barrier();
          Dots(scores[(kBlock + i) * kBlock], keys, TileK::Get()[at], 0, i,
               Scratch::Get()[kBlock * kDotScratch]);
        }
        Dots(scores[i * kBlock], keys, TileQ::Get()[at], 0, i + 1, Scratch::Get());
      }
      ports_.outQueue.Send(
          Dense(staging[kStagingScores + block * (kBlocks + 1) * kScorePairBytes], kScorePairBytes));
    }
  }

  VectorPorts& ports_;
  const KdaInputs& inputs_;
  const ConvInputs& conv_;
  const KdaArguments& kda_;
  const bool bounded_;
};

}  // namespace chunk
}  // namespace k3
