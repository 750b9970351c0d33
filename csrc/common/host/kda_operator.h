// The shape inference and arguments that RecurrentKda and ChunkKdaFwd have in common.
//
// q, k, v, gate, beta and the pool `state` are flat storage from their first element, since a kernel sees no
// tensor's strides. These attributes describe them:
//   sizes      B, T, H, HV, V
//   strides    by batch, token and head, for each of q, k, v, gate and beta
//   pool       slots; strides by slot, head and value channel; the null slot
//   gate_form  0 given, 1 bounded, 2 softplus
#pragma once

#include "common/host/operands.h"

namespace k3 {
namespace kda {

enum Input : size_t { kQ, kK, kV, kGate, kBeta, kState, kALog, kDtBias, kOffsets, kSlots, kPerSequence };
enum Attribute : size_t {
  kSizes,
  kStrides,
  kPool,
  kGateForm,
  kLowerBound,
  kScale,
  kL2Norm,
  kBetaSigmoid,
  kBetaScale
};

// The gate, beta and the state are each float32 or bfloat16.
constexpr int kCombinations = 8;

inline Types Always(ge::DataType type) { return Types(kCombinations, type); }
// For the operand whose dtype is this bit of the combination's number.
Types FloatOrBf16(int bit);

ge::graphStatus InferShape(gert::InferShapeContext* context);
ge::graphStatus InferDataType(gert::InferDataTypeContext* context);
bool ReadArguments(KdaArguments& arguments, const gert::TilingContext& context);

}  // namespace kda
}  // namespace k3
