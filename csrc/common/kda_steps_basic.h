// The steps of kda_steps.h on A3. The caller puts a barrier between two that share data or scratch, unless
// the second says that it starts with one.
#pragma once

#include "common/conv.h"

namespace k3 {

constexpr uint32_t kStepScratchBytes = KdaInputs::kScratchBytes;

__aicore__ inline void ConvolveQkv(const Floats& y, const Raw& x, const Floats& taps, uint32_t tokens,
                                   const Floats& scratch) {
  constexpr uint32_t kAtOnce = 8, kMost = kAtOnce * kQkvWidth;
  static_assert((kConvStateRows + kAtOnce) * kQkvWidth * sizeof(float) <= kStepScratchBytes);
  for (uint32_t t = 0; t < tokens; t += kAtOnce) {
    const uint32_t count = Lesser(kAtOnce, tokens - t);
    ToFloats(scratch, x[t * kQkvWidth * sizeof(bfloat16_t)], sizeof(bfloat16_t),
             (kConvStateRows + count) * kQkvWidth);
    if (tokens == 1) {
      // The inputs lie as the taps do, so three instructions do the work of 24.
      Barrier();
      Mul(scratch, scratch, taps, kTaps * kQkvWidth);
      Barrier();
      Add(scratch, scratch, scratch[2 * kQkvWidth], 2 * kQkvWidth);
      Barrier();
      Add(y, scratch, scratch[kQkvWidth], kQkvWidth);
    } else {
      constexpr uint32_t kV = 2 * kKeyDim;
      Convolve(y[t * kV], kV, scratch, taps, count, kV, kQkvWidth);
      Convolve(y[tokens * kV + t * kKeyDim], kKeyDim, scratch[kV], taps[kV], count, kKeyDim, kQkvWidth);
    }
    Barrier();
  }
  for (uint32_t i = 0; i < tokens * kQkvWidth; i += kMost) {
    if (i > 0) Barrier();
    MulBySigmoid(y[i], y[i], Lesser(kMost, tokens * kQkvWidth - i), scratch);
  }
}

// Starts with a barrier.
__aicore__ inline void ActivateGates(const Floats& decays, const Floats& betas, const KdaInputs& inputs,
                                     const Raw& gate, const Raw& rawBetas, const Raw& constants,
                                     uint32_t tokens, const Floats& scratch) {
  const Floats packed = scratch[Gate::kScratchBytes / sizeof(float)];
  ToFloats(decays, gate, sizeof(bfloat16_t), tokens * kKeyDim);
  inputs.gate.ToDecay(decays, tokens, constants, scratch);
  inputs.ActivateBeta(packed, DivideUp(tokens, kBlockFloats) * kBlockFloats, rawBetas, tokens, scratch);
  ToColumn(betas, packed, tokens);
}

__aicore__ inline void L2Norm(const Floats& x, uint32_t rows, const Floats& scratch) {
  Normalise(x, rows, 1.0f, kL2Epsilon, scratch);
}

__aicore__ inline void StartDeltaStep(const Floats& state, const Floats&, const Token& token, uint32_t rows,
                                      const Floats& scratch) {
  const Floats u = scratch[rows * kDotScratch], column = scratch;
  MulByRow(state, state, token.decay, rows);
  Barrier();
  Dots(u, state, token.key, 0, rows, scratch);
  Barrier();
  Sub(u, token.value, u, rows);
  Barrier();
  Mul(u, u, token.beta, rows, 1, BinaryRepeatParams(1, 1, 0, 0, 0, 0));
  Barrier();
  ToColumn(column, u, rows);
  Barrier();
  AddOuterProduct(state, column, token.key, rows);
  Barrier();
}

__aicore__ inline void FinishDeltaStep(const Floats& state, const Floats& o, const Token& token,
                                       uint32_t rows, const Floats& scratch) {
  Dots(o, state, token.query, 0, rows, scratch);
}

// Starts with a barrier.
__aicore__ inline void GatedNorm(const Raw& out, const Floats& o, uint32_t pitch, const Raw& gate,
                                 const Floats& weight, uint32_t rows, float scale, float epsilon,
                                 const Floats& scratch) {
  const uint32_t count = rows * kKeyDim;
  const Floats x = scratch, rest = scratch[count];
  Barrier();
  DataCopy(x, o, DataCopyParams(rows, kRowBlocks, pitch / kBlockFloats - kRowBlocks, 0));
  Barrier();
  Normalise(x, rows, scale, epsilon, rest);
  Barrier();
  ToFloats(rest, gate, sizeof(bfloat16_t), count);
  MulByRow(x, x, weight, rows);
  Barrier();
  MulBySigmoid(rest, x, count, rest);
  Barrier();
  Cast(out.ReinterpretCast<bfloat16_t>(), rest, RoundMode::CAST_RINT, count);
}

}  // namespace k3
