// What the host tells the KDA kernels. Tensors arrive as flat storage, with their strides in elements here.
#pragma once

#include <cstdint>

namespace k3 {

// K, the width of q, k and the gate.
constexpr uint32_t kKeyDim = 128;
// The causal convolution before it, and the earlier tokens that this needs.
constexpr uint32_t kTaps = 4;
constexpr uint32_t kConvStateRows = kTaps - 1;

// How a gate input x becomes a log decay.
constexpr int32_t kGateGiven = 0;     // x
constexpr int32_t kGateBounded = 1;   // lowerBound * sigmoid(exp(A_log) * (x + dt_bias))
constexpr int32_t kGateSoftplus = 2;  // -exp(A_log) * softplus(x + dt_bias)

// A tensor [batch, token, head, *] whose last axis is dense.
struct TokenLayout {
  int64_t batch;
  int64_t token;
  int64_t head;
  int64_t elementBytes;
};

// With offsets, the sequences are packed into one batch row. Without, each row is a sequence.
struct Packing {
  int64_t sequences;
  int64_t tokens;
  int64_t hasOffsets;
};

struct GateArguments {
  TokenLayout layout;
  int32_t form;
  int32_t hasBias;
  float lowerBound;
};

// A pool [slot, head, row, *] whose last axis is dense: states, records, or conv states, which have no heads.
struct PoolArguments {
  int64_t slots;
  int64_t slotStride;
  int64_t headStride;
  int64_t rowStride;
  int64_t elementBytes;
  int64_t nullSlot;
};

// Which of a prefill's optional inputs, each with a value per sequence, are there.
struct SlotInputs {
  int32_t slots;
  int32_t resumes;
  int32_t checkpoints;
};

struct KdaArguments {
  Packing packing;
  TokenLayout q, k, v, beta, out;
  GateArguments gate;
  PoolArguments pool;
  int32_t heads;      // of v, the gate and the state
  int32_t headGroup;  // how many of them share a head of q and k
  int32_t valueDim;
  int32_t l2Norm;
  int32_t betaSigmoid;
  float betaScale;
  float scale;
};

}  // namespace k3
