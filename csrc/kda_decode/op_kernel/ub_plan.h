// The UB's plan.
#pragma once

#include "common/kda_inputs.h"
#include "kda_decode_tiling.h"

namespace k3 {
namespace decode {

constexpr uint32_t kTokens = kDecodeTaskTokens;
// The state passes in halves, so that a token's part of a half is one repeat, and moves in tiles.
constexpr uint32_t kHalfRows = kRepeatFloats;
constexpr uint32_t kTileRows = kHalfRows / 2;
constexpr uint32_t kParts = 3;  // q, k and v
constexpr uint32_t kNarrowRow = kKeyDim * sizeof(bfloat16_t);

// All that a task needs of its tokens arrives in one slot. Byte offsets:
constexpr uint32_t kRawTaps = 0;
constexpr uint32_t kRawInputs = kRawTaps + kParts * kTaps * kRowBytes;
constexpr uint32_t kRawPartBytes = (kConvStateRows + kTokens) * kNarrowRow;
constexpr uint32_t kRawGate = kRawInputs + kParts * kRawPartBytes;
constexpr uint32_t kRawOutputGate = kRawGate + kTokens * kNarrowRow;
constexpr uint32_t kRawNormWeight = kRawOutputGate + kTokens * kNarrowRow;
constexpr uint32_t kRawBetas = kRawNormWeight + kRowBytes;
constexpr uint32_t kRawConstants = kRawBetas + kTokens * kBlockBytes;

using StatesIn = InUb<0, kTileRows * kRowBytes, 2>;
using Out = InUb<StatesIn::kEnd, kTileRows * kRowBytes, 2>;
using State = InUb<Out::kEnd, kHalfRows * kRowBytes>;
using OldRecords = InUb<State::kEnd + kBankSkew, 3 * kTokens * kRowBytes>;
using Records = InUb<OldRecords::kEnd, 3 * kTokens * kRowBytes>;
// Row 2t is token t's key and row 2t + 1 its query.
using Kq = InUb<Records::kEnd, 2 * kTokens * kRowBytes>;
// [k; q] S^T. The odd rows become the outputs.
using KqS = InUb<Kq::kEnd, 2 * kTokens * kRowBytes>;
using OutputGates = InUb<KqS::kEnd, kTokens * kRowBytes>;
// Akk and Aqk: for each token j, a column with the scores of its key against the rows of Kq from 2j on.
using Scores = InUb<OutputGates::kEnd, kTokens * 2 * kTokens * sizeof(float)>;
using Scratch = InUb<Scores::kEnd, KdaInputs::kScratchBytes>;
using Betas = InUb<Scratch::kEnd, kTokens * kBlockBytes>;
using TokensIn = InUb<Betas::kEnd, kRawConstants + Gate::kConstantBytes>;

// The keys, updates and decays of `count` tokens, one part after another.
struct RecordView {
  Floats data;
  uint32_t count;

  __aicore__ inline Floats Key(uint32_t t = 0) const { return data[t * kKeyDim]; }
  __aicore__ inline Floats Update(uint32_t t = 0) const { return data[(count + t) * kKeyDim]; }
  __aicore__ inline Floats Decay(uint32_t t = 0) const { return data[(2 * count + t) * kKeyDim]; }
};

// Copies every second row of `pairs`.
__aicore__ inline void TakeAlternateRows(const Floats& rows, const Floats& pairs, uint32_t count) {
  DataCopy(rows, pairs, DataCopyParams(count, kRowBlocks, kRowBlocks, 0));
}

}  // namespace decode
}  // namespace k3
