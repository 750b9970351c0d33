// The part of the UB's plan that all forms share, and who has which event.
#pragma once

#include "common/kda_steps.h"
#include "kda_decode_tiling.h"

namespace k3 {
namespace decode {

constexpr uint32_t kTokens = kDecodeMaxTokens;
constexpr uint32_t kBfloat16Row = kKeyDim * sizeof(bfloat16_t);
// The state passes in halves, so that a token's part of a half is one repeat.
constexpr uint32_t kHalfRows = kRepeatFloats;

// Each form has its own plan for this much, and the events that the queues below do not use.
constexpr uint32_t kFormBytes = (K3_VECTOR_REGISTERS ? 160 : 96) * kKiB;
constexpr int32_t kOutEvent = 3, kTokensEvent = 4, kLateEvent = 5;

using Out = InUb<kFormBytes, kTokens * kBfloat16Row>;
using OutputQueue = OutQueue<Out, kOutEvent>;
// Until the tokens are read, the caller may use the rest of the UB, and the events from kTokensEvent on.
constexpr uint32_t kFreeUb = Out::kEnd;

// What the convolution and the gates need arrives in one slot. Byte offsets:
constexpr uint32_t kRawTaps = 0;
constexpr uint32_t kRawInputs = kRawTaps + kTaps * kQkvWidth * sizeof(float);
constexpr uint32_t kRawGate = kRawInputs + (kConvStateRows + kTokens) * kQkvWidth * sizeof(bfloat16_t);
constexpr uint32_t kRawBetas = kRawGate + kTokens * kBfloat16Row;
constexpr uint32_t kRawConstants = kRawBetas + kTokens * kBlockBytes;

// Row 2t is token t's key, row 2t + 1 its query, and the values follow.
using Qkv = InUb<kFreeUb + kBankSkew, 3 * kTokens * kRowBytes>;
using Decays = InUb<Qkv::kEnd, kTokens * kRowBytes>;
using Scratch = InUb<Decays::kEnd + kBankSkew, kStepScratchBytes>;
using TokensIn = InUb<Scratch::kEnd, kRawConstants + Gate::kConstantBytes>;
using Betas = InUb<TokensIn::kEnd, kTokens * kBlockBytes>;
// The norm's weight, and the output gates.
using GatesIn = InUb<Betas::kEnd, kRowBytes + kTokens * kBfloat16Row>;

}  // namespace decode
}  // namespace k3
