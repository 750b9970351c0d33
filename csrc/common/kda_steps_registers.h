// The steps of kda_steps.h on A5. Each is one vector function, which needs no barrier after it.
#pragma once

#include "common/kda_registers.h"

namespace k3 {

constexpr uint32_t kStepScratchBytes = 2 * kRepeatFloats * sizeof(float);

__aicore__ inline __ubuf__ bfloat16_t* NarrowAddress(const Raw& x) {
  return Address(x.ReinterpretCast<bfloat16_t>());
}

namespace reg {

__simd_vf__ inline void ConvolveQkv(__ubuf__ float* y, __ubuf__ bfloat16_t* x, __ubuf__ float* taps,
                                    uint16_t tokens) {
  MaskReg all = Reg::CreateMask<float>();
  for (uint16_t part = 0; part < 2; ++part) {
    const uint32_t column = part * kKeyDim;
    ConvolveSilu<Row>(y + column, 2 * kKeyDim, x + column, taps + column, kQkvWidth, tokens, all);
  }
  ConvolveSilu<Row>(y + 2 * tokens * kKeyDim, kKeyDim, x + 2 * kKeyDim, taps + 2 * kKeyDim, kQkvWidth, tokens,
                    all);
}

}  // namespace reg

__aicore__ inline void ConvolveQkv(const Floats& y, const Raw& x, const Floats& taps, uint32_t tokens,
                                   const Floats&) {
  asc_vf_call<reg::ConvolveQkv>(Address(y), NarrowAddress(x), Address(taps), static_cast<uint16_t>(tokens));
}

template <int32_t Form>
__aicore__ inline void ActivateGates(const Floats& decays, const Floats& betas,
                                     const GateArguments& arguments, const Raw& gate, const Raw& rawBetas,
                                     const Raw& constants, uint16_t tokens) {
  asc_vf_call<reg::ActivateGates<Form>>(Address(decays), Address(betas), NarrowAddress(gate),
                                        NarrowAddress(rawBetas), Address(constants.ReinterpretCast<float>()),
                                        static_cast<uint16_t>(arguments.hasBias), arguments.lowerBound,
                                        tokens);
}

__aicore__ inline void ActivateGates(const Floats& decays, const Floats& betas, const KdaInputs& inputs,
                                     const Raw& gate, const Raw& rawBetas, const Raw& constants,
                                     uint32_t tokens, const Floats&) {
  const GateArguments& arguments = inputs.gate.Arguments();
  if (arguments.form == kGateBounded) {
    ActivateGates<kGateBounded>(decays, betas, arguments, gate, rawBetas, constants, tokens);
  } else if (arguments.form == kGateSoftplus) {
    ActivateGates<kGateSoftplus>(decays, betas, arguments, gate, rawBetas, constants, tokens);
  } else {
    ActivateGates<kGateGiven>(decays, betas, arguments, gate, rawBetas, constants, tokens);
  }
}

__aicore__ inline void L2Norm(const Floats& x, uint32_t rows, const Floats&) {
  asc_vf_call<reg::NormaliseRows>(Address(x), static_cast<uint16_t>(rows), 1.0f, kL2Epsilon);
}

__aicore__ inline void StartDeltaStep(const Floats& state, const Floats& o, const Token& token, uint32_t rows,
                                      const Floats& scratch) {
  asc_vf_call<reg::DeltaStep>(Address(state), Address(o), Address(token.key), Address(token.query),
                              Address(token.decay), Address(token.value), Address(token.beta),
                              Address(scratch), static_cast<uint16_t>(rows / 8));
}

// The start has written o too.
__aicore__ inline void FinishDeltaStep(const Floats&, const Floats&, const Token&, uint32_t, const Floats&) {}

__aicore__ inline void GatedNorm(const Raw& out, const Floats& o, uint32_t pitch, const Raw& gate,
                                 const Floats& weight, uint32_t rows, float scale, float epsilon,
                                 const Floats&) {
  asc_vf_call<reg::GatedNorm>(NarrowAddress(out), Address(o), pitch, NarrowAddress(gate), Address(weight),
                              static_cast<uint16_t>(rows), scale, epsilon);
}

}  // namespace k3
