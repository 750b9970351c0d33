// KDA's short causal convolution, which has four taps for each channel.
#pragma once

#include "common/rows.h"

namespace k3 {

// y[t] = sum over w of taps[w] * x[t + w], where x starts with the conv state. All rows have `width`
// channels, a multiple of 64, and those of y are `yStride` floats apart. Starts with a barrier.
__aicore__ inline void Convolve(const Floats& y, uint32_t yStride, const Floats& x, const Floats& taps,
                                uint32_t rows, uint32_t width) {
  const BinaryRepeatParams strides(1, 1, 1, yStride / kBlockFloats, width / kBlockFloats, 0);
  for (uint32_t at = 0; at < kTaps * width; at += width) {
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

}  // namespace k3
