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
  const int64_t heads = sizes[1], steps = sizes[2];
  K3_REQUIRE(elements(kConvWeight) == kTaps * 3 * heads * kKeyDim && elements(kNormWeight) == kKeyDim,
             "expected a conv_weight of [4, %ld] and a norm_weight of [128]", 3 * heads * kKeyDim);
  t = {};
  t.kda.heads = static_cast<int32_t>(heads);
  t.kda.betaSigmoid = 1;
  t.kda.betaScale = 1;
  const bool replay = values.GetListInt(attributes + kRecordPool)->GetSize() > 1;
  t.normEpsilon = *values.GetFloat(attributes + kEpsilon);
  if (!ReadPacking(t.kda.packing, elements(kOffsets), 1, sizes[0])) return false;

  const int64_t sequences = t.kda.packing.sequences, slots = elements(kSlots);
  K3_REQUIRE(sequences <= kMaxSize, "cu_seqlens: got %ld sequences, expected up to %ld", sequences, kMaxSize);
  const int64_t columns = !replay ? steps : slots == 2 * sequences ? 2 : 1;
  K3_REQUIRE(slots == sequences * columns, "slots: got %ld, expected %ld", slots, sequences * columns);
  const auto read = [&](PoolArguments& pool, const char* name, LayerInput input, LayerAttribute attribute,
                        int64_t poolHeads, int64_t rows, int64_t width) {
    return ReadPool(pool, name, context, inputs + input, attributes + attribute, poolHeads, rows, width);
  };
  if (!read(t.kda.pool, "state", kState, kStatePool, heads, kKeyDim, kKeyDim) ||
      !read(t.convState, "conv_state", kConvState, kConvPool, 1, kConvStateRows - 1 + steps,
            3 * heads * kKeyDim) ||
      (replay && !read(t.records, "records", kRecords, kRecordPool, heads, 3, steps * kKeyDim))) {
    return false;
  }
  K3_REQUIRE(t.convState.slots == t.kda.pool.slots,
             "conv_state and state must have the same number of slots");
  int32_t hasAccepted = 0;
  if (!ReadPerSequence(hasAccepted, "accepted", context, inputs + kAccepted, t.kda.packing)) return false;

  const PoolArguments& pool = t.kda.pool;
  DecodeBatch& batch = t.batch;
  batch.slotStride = pool.slotStride;
  batch.headStride = pool.headStride;
  batch.rowStride = pool.rowStride;
  batch.slots = pool.slots;
  batch.nullSlot = pool.nullSlot < pool.slots ? std::max<int64_t>(pool.nullSlot, -1) : -1;
  batch.recordSlots = t.records.slots;
  batch.sequences = sequences;
  batch.tokens = sizes[0];
  batch.heads = heads;
  batch.elementBytes = pool.elementBytes;
  batch.steps = steps;
  batch.slotColumns = columns;
  batch.hasAccepted = hasAccepted;
  // A load into L1 has 16 bits for the stride of its rows.
  batch.staged = pool.elementBytes != sizeof(float) || pool.rowStride > UINT16_MAX;
  return ReadGate(t.kda.gate, *values.GetInt(attributes + kGateForm),
                  *values.GetFloat(attributes + kLowerBound), heads, elements(kALog), elements(kDtBias));
}

// What `cores` vector cores need at Addresses::workspace. Only replay on the cube uses it.
inline int64_t WorkspaceBytes(const KdaDecodeTiling& tiling, int64_t cores) {
  return tiling.batch.recordSlots > 0
             ? cores * (tiling.batch.staged ? ReplayMessage::kStagedEnd : ReplayMessage::kState) *
                   sizeof(float)
             : 0;
}

}  // namespace decode
}  // namespace k3
