// The convolution and SiLU of one head's q, k or v, in the basic API.
#pragma once

#include "conv_inputs.h"
#include "vector_memory.h"

namespace k3 {
namespace chunk {

// Writes -SiLU, which takes one pass less: with the taps negated, the sum is n = -y, and -SiLU(y) is
// n / (1 + exp(n)). Overwrites the decays and their factors. Ends with a barrier.
__aicore__ inline void ConvolveNegated(VectorPorts& ports, const ConvInputs& conv, ConvInputs::Part part,
                                       const Item& item, const Floats& y) {
  using Inputs = InUb<TileD::kEnd - TileD::kBytes, (kConvStateRows + kChunk) * kRowBytes>;
  static_assert(Inputs::kEnd <= Factors::kEnd);
  const Floats x = Inputs::Get(), taps = Scratch::Get()[kBankSkew / sizeof(float)];
  const uint32_t rows = item.tokens.count, count = rows * kKeyDim;

  // The chunk fills a slot, so the tokens before it come with the taps.
  const Raw first = ports.inQueue.Acquire<uint8_t>(), earlier = first[ConvInputs::kTapBytes];
  conv.CopyTaps(first, part, item);
  conv.Copy(earlier, part, item, item.before, kConvStateRows);
  ports.inQueue.Publish();
  conv.Copy(ports.inQueue.Acquire<uint8_t>(), part, item, item.before + rows, rows);
  ports.inQueue.Publish();

  Muls(taps, ports.inQueue.Receive<float>(), -1.0f, kTaps * kKeyDim);
  conv.Clear(earlier, item, item.before, kConvStateRows);
  ToFloats(x, earlier, sizeof(bfloat16_t), kConvStateRows * kKeyDim);
  ports.inQueue.Release();
  ports.inQueue.Unpack(x[kConvStateRows * kKeyDim], sizeof(bfloat16_t), count);

  Convolve(y, kKeyDim, x, taps, rows, kKeyDim, kKeyDim);
  Barrier();
  Exp(x, y, count);
  Barrier();
  Adds(x, x, 1.0f, count);
  Barrier();
  Div(y, y, x, count);
  Barrier();
}

}  // namespace chunk
}  // namespace k3
