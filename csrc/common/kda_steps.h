// The steps of KDA's recurrence on a vector core. A3 runs them with the basic API, and A5 in its registers.
#pragma once

#include "common/kda_inputs.h"

namespace k3 {

// A token's channels before the convolution, in the order k, q, v.
constexpr uint32_t kQkvWidth = 3 * kKeyDim;

// What the recurrence needs of one token. `beta` is a block that repeats it.
struct Token {
  Floats key, query, decay, value, beta;
};

// y[t] = SiLU(sum over w of taps[w] * x[t + w]) for up to 16 tokens. x is bfloat16 and starts with the conv
// state. Its rows, and those of the taps, have kQkvWidth channels. Row 2t of y is k, row 2t + 1 is q, and all
// v follow.
__aicore__ inline void ConvolveQkv(const Floats& y, const Raw& x, const Floats& taps, uint32_t tokens,
                                   const Floats& scratch);

// Each token's decay, and its sigmoid(beta) in a block, for up to 16 tokens of bfloat16.
__aicore__ inline void ActivateGates(const Floats& decays, const Floats& betas, const KdaInputs& inputs,
                                     const Raw& gate, const Raw& rawBetas, const Raw& constants,
                                     uint32_t tokens, const Floats& scratch);

// Scales each row to a length of 1.
__aicore__ inline void L2Norm(const Floats& x, uint32_t rows, const Floats& scratch);

// S *= decay;  u = beta (v - S k);  S += u k^T;  o = S q, on up to 64 rows of S, a multiple of 8. o may be v.
// It takes two calls, between which S may be stored.
__aicore__ inline void StartDeltaStep(const Floats& state, const Floats& o, const Token& token, uint32_t rows,
                                      const Floats& scratch);
__aicore__ inline void FinishDeltaStep(const Floats& state, const Floats& o, const Token& token,
                                       uint32_t rows, const Floats& scratch);

// out = scale o / sqrt(<o, o> + epsilon) * weight * sigmoid(gate), for up to 16 rows of o, `pitch` floats
// apart. `out` and `gate` are bfloat16.
__aicore__ inline void GatedNorm(const Raw& out, const Floats& o, uint32_t pitch, const Raw& gate,
                                 const Floats& weight, uint32_t rows, float scale, float epsilon,
                                 const Floats& scratch);

}  // namespace k3

// Each defines them, and kStepScratchBytes.
#if K3_VECTOR_REGISTERS
#include "common/kda_steps_registers.h"
#else
#include "common/kda_steps_basic.h"
#endif
