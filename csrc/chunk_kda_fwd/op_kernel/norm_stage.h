// The last vector stage, if there is an output gate: out = RMSNorm(o) * weight * sigmoid(gate), in place.
// Several cubes scan the channels of one head, so a row of o is whole only once the window's scan is over.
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
  const Floats o = TileQ::Get(), gate = TileK::Get(), weight = Factors::Get();
  const uint32_t size = range.count * kKeyDim;
  ports.inQueue.Load(o, inputs.out.Rows(range, kKeyDim), sizeof(bfloat16_t));
  ports.inQueue.Request(Dense(inputs.weight, kRowBytes));
  ports.inQueue.Request(inputs.gate.Rows(range, kKeyDim));
  Barrier();
  Normalise(o, range.count, kRootOfKeyDim, inputs.epsilon * kKeyDimAsFloat, Scratch::Get());
  ports.inQueue.Unpack(weight, sizeof(float), kKeyDim);
  ports.inQueue.Unpack(gate, sizeof(bfloat16_t), size);
  Barrier();
  MulByRow(o, o, weight, range.count);
  MulBySigmoid(gate, o, size, TileD::Get());
  Barrier();
  ports.outQueue.Store(inputs.out.Rows(range, kKeyDim), gate, sizeof(bfloat16_t));
  Barrier();
}

}  // namespace chunk
}  // namespace k3
