// The part of a decode's tiling that describes the layer: its weights, its pools and the batch's slots.
#pragma once

#include "common/host/operands.h"
#include "kda_decode/op_kernel/kda_decode_tiling.h"

namespace k3 {
namespace decode {

// An operator that decodes has these inputs in a row, and these attributes. KdaDecode describes them.
enum LayerInput : size_t {
  kConvWeight,
  kNormWeight,
  kALog,
  kDtBias,
  kConvState,
  kState,
  kOffsets,
  kSlots,
  kRecords,
  kAccepted
};
enum LayerAttribute : size_t { kConvPool, kStatePool, kRecordPool, kGateForm, kLowerBound, kEpsilon };

// Fills all but the layouts of q, the gate, beta, the output gate and the output. `sizes` are T, H and the
// steps. `inputs` and `attributes` are the positions of the first of each.
inline bool ReadLayer(KdaDecodeTiling& t, const gert::TilingContext& context, const int64_t* sizes,
                      size_t inputs, size_t attributes) {
  K3_REQUIRE(AreSizes(sizes, 3) && sizes[1] <= kMaxHeads && sizes[2] <= kDecodeMaxTokens,
             "sizes: expected T, up to %ld heads and up to %u steps", kMaxHeads, kDecodeMaxTokens);
  const gert::RuntimeAttrs& values = *context.GetAttrs();
  const auto elements = [&](LayerInput input) { return ElementsOf(context, inputs + input); };
  const int64_t heads = sizes[1];
  K3_REQUIRE(elements(kConvWeight) == kTaps * 3 * heads * kKeyDim && elements(kNormWeight) == kKeyDim,
             "expected a conv_weight of [4, %ld] and a norm_weight of [128]", 3 * heads * kKeyDim);
  t = {};
  t.kda.heads = static_cast<int32_t>(heads);
  t.kda.betaSigmoid = 1;
  t.kda.betaScale = 1;
  t.steps = static_cast<int32_t>(sizes[2]);
  t.replay = values.GetListInt(attributes + kRecordPool)->GetSize() > 1;
  t.normEpsilon = *values.GetFloat(attributes + kEpsilon);
  if (!ReadPacking(t.kda.packing, elements(kOffsets), 1, sizes[0])) return false;

  const int64_t sequences = t.kda.packing.sequences, slots = elements(kSlots);
  t.slotColumns = !t.replay ? t.steps : slots == 2 * sequences ? 2 : 1;
  K3_REQUIRE(slots == sequences * t.slotColumns, "slots: got %ld, expected %ld", slots,
             sequences * t.slotColumns);
  const auto read = [&](PoolArguments& pool, const char* name, LayerInput input, LayerAttribute attribute,
                        int64_t poolHeads, int64_t rows, int64_t width) {
    return ReadPool(pool, name, context, inputs + input, attributes + attribute, poolHeads, rows, width);
  };
  if (!read(t.kda.pool, "state", kState, kStatePool, heads, kKeyDim, kKeyDim) ||
      !read(t.convState, "conv_state", kConvState, kConvPool, 1, kConvStateRows - 1 + t.steps,
            3 * heads * kKeyDim) ||
      (t.replay && !read(t.records, "records", kRecords, kRecordPool, heads, 3, t.steps * kKeyDim))) {
    return false;
  }
  K3_REQUIRE(t.convState.slots == t.kda.pool.slots,
             "conv_state and state must have the same number of slots");
  return ReadPerSequence(t.hasAccepted, "accepted", context, inputs + kAccepted, t.kda.packing) &&
         ReadGate(t.kda.gate, *values.GetInt(attributes + kGateForm),
                  *values.GetFloat(attributes + kLowerBound), heads, elements(kALog), elements(kDtBias));
}

// What `cores` vector cores need at Addresses::workspace.
inline int64_t WorkspaceBytes(const KdaDecodeTiling& tiling, int64_t cores) {
  return tiling.steps > int32_t{kDecodeTaskTokens} ? cores * kDecodeCarryBytes : 0;
}

}  // namespace decode
}  // namespace k3
