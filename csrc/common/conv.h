// KDA's short causal convolution, which has four taps for each channel.
#pragma once

#include "common/transfer.h"
#if K3_VECTOR_REGISTERS
#include "common/kda_registers.h"
#endif
#include "common/rows.h"

namespace k3 {

// y[t] = sum over w of taps[w] * x[t + w] for `width` channels, a multiple of 64. x starts with the conv
// state. The rows of y are `yPitch` floats apart, and the others `pitch`. Starts with a barrier.
__aicore__ inline void Convolve(const Floats& y, uint32_t yPitch, const Floats& x, const Floats& taps,
                                uint32_t rows, uint32_t width, uint32_t pitch) {
  const BinaryRepeatParams strides(1, 1, 1, yPitch / kBlockFloats, pitch / kBlockFloats, 0);
  for (uint32_t at = 0; at < kTaps * pitch; at += pitch) {
    Barrier();
    for (uint32_t c = 0; c < width; c += kRepeatFloats) {
      if (at == 0) {
        Mul(y[c], x[c], taps[c], kRepeatFloats, rows, strides);
      } else {
        MulAddDst(y[c], x[at + c], taps[at + c], kRepeatFloats, rows, strides);
      }
    }
  }
}

// out = SiLU(that sum), from bfloat16 to bfloat16, in dense rows. A3 overwrites the taps, and works in
// `wideX` and `wideY`.
__aicore__ inline void ConvolveSilu(const Raw& out, const Raw& x, const Floats& taps, uint32_t rows,
                                    uint32_t width, const Floats& wideX, const Floats& wideY) {
  const LocalTensor<bfloat16_t> y = out.ReinterpretCast<bfloat16_t>(),
                                inputs = x.ReinterpretCast<bfloat16_t>();
#if K3_VECTOR_REGISTERS
  const uint16_t tokens = rows, strips = width / kKeyDim;
  asc_vf_call<reg::ConvolveStrips<reg::Row, bfloat16_t>>(Address(y), width, Address(inputs), Address(taps),
                                                         width, tokens, strips);
  if (const uint32_t c = strips * kKeyDim; c < width) {
    asc_vf_call<reg::ConvolveStrips<Vector, bfloat16_t>>(Address(y[c]), width, Address(inputs[c]),
                                                         Address(taps[c]), width, tokens, uint16_t{1});
  }
#else
  // With the taps negated, the sum is n = -y, and SiLU(y) = n / (-1 - exp(n)) takes one pass less.
  const uint32_t count = rows * width;
  const Floats minusOnes = taps;
  Muls(taps, taps, -1.0f, kTaps * width);
  Cast(wideX, inputs, RoundMode::CAST_NONE, kConvStateRows * width + count);
  Convolve(wideY, width, wideX, taps, rows, width, width);
  Barrier();
  Exp(wideX, wideY, count);
  Duplicate(minusOnes, -1.0f, kBlockFloats);
  Barrier();
  Sub(wideX, minusOnes, wideX, kRepeatFloats, count / kRepeatFloats,
      BinaryRepeatParams(1, 0, 1, kRepeatBlocks, 0, kRepeatBlocks));
  Barrier();
  Div(wideY, wideY, wideX, count);
  Barrier();
  Cast(y, wideY, RoundMode::CAST_RINT, count);
#endif
}

}  // namespace k3
