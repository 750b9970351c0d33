// ChunkKdaFwd's definition and tiling.
#include "chunk_kda_fwd/op_kernel/chunk_kda_fwd_tiling.h"
#include "common/host/kda_operator.h"

namespace k3 {
namespace {

constexpr int64_t kMaxItems = 1 << 29;
constexpr uint32_t kBatchSchedule = 1;

enum Input : size_t { kOutputGate = kda::kSlots + 4, kNormWeight, kConvWeight, kConvState };
enum Attribute : size_t { kOutputGateStrides = kda::kBetaScale + 1, kEpsilon, kConvPool };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  *context->GetOutputShape(2) = *context->GetRequiredInputShape(kConvState);
  return kda::InferShape(context);
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(2, ge::DT_BF16);
  return kda::InferDataType(context);
}

bool ReadNorm(ChunkKdaFwdTiling& t, const gert::TilingContext& context) {
  const int64_t elements = ElementsOf(context, kOutputGate);
  t.hasNorm = elements >= 0;
  t.normEpsilon = *context.GetAttrs()->GetFloat(kEpsilon);
  t.outputGate = {};
  K3_REQUIRE(ElementsOf(context, kNormWeight) == (t.hasNorm ? int64_t{kKeyDim} : -1),
             "expected an output_gate and a norm_weight of [128], or neither");
  if (!t.hasNorm) return true;
  const int64_t* strides = ListOf(context.GetAttrs(), kOutputGateStrides, 3);
  K3_REQUIRE(t.kda.valueDim == kKeyDim && strides != nullptr,
             "output_gate: expected V = 128, and three strides");
  const int64_t sizes[] = {t.kda.packing.hasOffsets ? 1 : t.kda.packing.sequences, t.kda.packing.tokens,
                           t.kda.heads};
  return ReadLayout(t.outputGate, "output_gate", elements, ge::DT_BF16, sizes, strides, kKeyDim);
}

bool ReadConv(ChunkKdaFwdTiling& t, const gert::TilingContext& context) {
  t.convPool = {};
  const int64_t elements = ElementsOf(context, kConvWeight), channels = 3 * int64_t{t.kda.heads} * kKeyDim;
  if (elements < 0) return true;
  K3_REQUIRE(elements == kTaps * channels, "conv_weight: expected [4, %ld]", channels);
  K3_REQUIRE(t.kda.headGroup == 1 && t.kda.valueDim == kKeyDim && t.kda.gate.form == kGateBounded &&
                 t.kda.gate.layout.elementBytes == 2,
             "conv_weight: expected H = HV, V = 128 and a bounded gate in bfloat16");
  if (!ReadPool(t.convPool, "conv_state", context, kConvState, kConvPool, 1, kConvStateRows, channels))
    return false;
  K3_REQUIRE(t.convPool.slots == t.kda.pool.slots && t.convPool.nullSlot == t.kda.pool.nullSlot,
             "conv_pool: expected the slots and the null slot of pool");
  return true;
}

// The kernel counts its items in 32 bits.
bool CountsItems(int64_t chunks, int64_t heads) {
  K3_REQUIRE(chunks <= kMaxItems / heads, "got up to %ld chunks of %ld heads, expected at most 2^29 in all",
             chunks, heads);
  return true;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  ChunkKdaFwdTiling& tiling = *context->GetTilingData<ChunkKdaFwdTiling>();
  if (!kda::ReadArguments(tiling.kda, *context) ||
      !ReadSlotInputs(tiling.given, *context, kda::kSlots, tiling.kda.packing) ||
      !ReadNorm(tiling, *context) || !ReadConv(tiling, *context))
    return ge::GRAPH_FAILED;

  const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
  const int64_t heads = tiling.kda.heads, valueDim = tiling.kda.valueDim;
  const int64_t chunks = MostChunks(tiling.kda.packing, chunk::kChunk);
  const int64_t cores =
      std::min<int64_t>(platform.GetCoreNumAic(), chunks * heads * valueDim / chunk::kMinWidth);

  if (!CountsItems(chunks, heads)) return ge::GRAPH_FAILED;
  // A state stays in its cube core from a sequence's first chunk to its last.
  tiling.groupHeads = cores * chunk::kMaxWidth / valueDim;
  const int64_t packs = std::min(chunks * heads, chunk::kRingSteps * 2 * cores);
  context->GetWorkspaceSizes(1)[0] =
      platform.GetLibApiWorkSpaceSize() + cores * chunk::kCoreBytes + packs * chunk::kPackBytes;
  // The cores wait for each other, so all of them must run at once.
  context->SetScheduleMode(kBatchSchedule);
  return context->SetBlockDim(cores);
}

}  // namespace
}  // namespace k3

namespace ops {

// KDA chunk by chunk. Without `slots`, [N], sequence n has slot n. Where `resumes`, [N], is false, a sequence
// starts from zeros. Its state after `checkpoints[n]` tokens, if a chunk of 64 ends there, also goes to slot
// `checkpoint_slots[n]`. With `output_gate`, which is flat storage, `out` is RMSNorm(o) * norm_weight *
// sigmoid(output_gate). With `conv_weight`, q, k and v first pass through CausalConv1dK3's convolution, as
// one row of channels. Without it, `conv_state` is any placeholder, since CANN has no documented way to leave
// out an operand that is updated in place. kda_operator.h describes the other operands.
class ChunkKdaFwdK3 : public OpDef {
 public:
  explicit ChunkKdaFwdK3(const char* name) : OpDef(name) {
    const k3::Types bf16 = k3::kda::Always(ge::DT_BF16), fp32 = k3::kda::Always(ge::DT_FLOAT);
    const k3::Types int32 = k3::kda::Always(ge::DT_INT32), states = k3::kda::FloatOrBf16(2);
    k3::Declare(Input("q"), bf16);
    k3::Declare(Input("k"), bf16);
    k3::Declare(Input("v"), bf16);
    k3::Declare(Input("gate"), k3::kda::FloatOrBf16(0));
    k3::Declare(Input("beta"), k3::kda::FloatOrBf16(1));
    k3::Declare(Input("state"), states);
    k3::Declare(Input("a_log"), fp32, OPTIONAL);
    k3::Declare(Input("dt_bias"), fp32, OPTIONAL);
    k3::Declare(Input("cu_seqlens"), int32, OPTIONAL);
    k3::Declare(Input("slots"), int32, OPTIONAL);
    k3::Declare(Input("resumes"), k3::kda::Always(ge::DT_BOOL), OPTIONAL);
    k3::Declare(Input("checkpoints"), int32, OPTIONAL);
    k3::Declare(Input("checkpoint_slots"), int32, OPTIONAL);
    k3::Declare(Input("output_gate"), bf16, OPTIONAL);  // [B, T, HV, 128]
    k3::Declare(Input("norm_weight"), fp32, OPTIONAL);  // [128]
    k3::Declare(Input("conv_weight"), fp32, OPTIONAL);  // [4, 3 H 128]
    k3::Declare(Input("conv_state"), bf16);             // [slots, 3, 3 H 128]
    k3::Declare(Output("out"), bf16);                   // [B, T, HV, V]
    k3::Declare(Output("state"), states);
    k3::Declare(Output("conv_state"), bf16);
    Attr("sizes").AttrType(REQUIRED).ListInt();
    Attr("strides").AttrType(REQUIRED).ListInt();
    Attr("pool").AttrType(REQUIRED).ListInt();
    Attr("gate_form").AttrType(REQUIRED).Int();
    Attr("lower_bound").AttrType(REQUIRED).Float();
    Attr("scale").AttrType(REQUIRED).Float();
    Attr("l2_norm").AttrType(REQUIRED).Bool();
    Attr("beta_sigmoid").AttrType(REQUIRED).Bool();
    Attr("beta_scale").AttrType(REQUIRED).Float();
    Attr("output_gate_strides").AttrType(OPTIONAL).ListInt({0});  // by batch, token and head
    Attr("epsilon").AttrType(REQUIRED).Float();
    Attr("conv_pool").AttrType(OPTIONAL).ListInt({0});  // as CausalConv1dK3's pool
    SetInferShape(k3::InferShape).SetInferDataType(k3::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(ChunkKdaFwdK3);

}  // namespace ops
