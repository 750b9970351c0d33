// The last vector stage, if there is an output gate: out = RMSNorm(o) * weight * sigmoid(gate), in place.
// Several cubes scan the channels of one head, so a row of o is whole only once all have scanned its step.
#pragma once

#include "vector_memory.h"

namespace k3 {
namespace chunk {

// RMSNorm is an L2 norm with this scale, and with this many times its epsilon.
constexpr float kRootOfKeyDim = 11.313708498984761f;
constexpr float kKeyDimAsFloat = 128.0f;

struct NormInputs {
  TokenTensor out, gate;
  Bytes weight;
  float epsilon;
};

__aicore__ inline void GatedNorm(VectorPorts& ports, const NormInputs& inputs, const TokenRange& range) {
  const Floats o = TileQ::Get(), gate = TileD::Get();
  const uint32_t size = range.count * kKeyDim;
  ports.inQueue.Request(inputs.out.Rows(range, kKeyDim));
  ports.inQueue.Request(inputs.gate.Rows(range, kKeyDim));
  ports.constants.Request(Dense(inputs.weight, kRowBytes));
  ports.inQueue.Unpack(o, sizeof(bfloat16_t), size);
  Barrier();
  Normalise(o, range.count, kRootOfKeyDim, inputs.epsilon * kKeyDimAsFloat, Scratch::Get());

  // weight * sigmoid(gate). Div is so slow that the bank conflicts of its row operand are free.
  ports.inQueue.Unpack(gate, sizeof(bfloat16_t), size);
  Barrier();
  Muls(gate, gate, -1.0f, size);
  Barrier();
  Exp(gate, gate, size);
  Barrier();
  Adds(gate, gate, 1.0f, size);
  Barrier();
  const Floats weight = ports.constants.Receive<float>();
  const BinaryRepeatParams strides(1, 1, 1, kRowBlocks, 0, kRowBlocks);
  for (uint32_t c = 0; c < kKeyDim; c += kRepeatFloats)
    Div(gate[c], weight[c], gate[c], kRepeatFloats, range.count, strides);
  ports.constants.Release();
  Barrier();
  Mul(o, o, gate, size);
  Barrier();
  ports.outQueue.Store(inputs.out.Rows(range, kKeyDim), o, sizeof(bfloat16_t));
  Barrier();
}

}  // namespace chunk
}  // namespace k3
