// KdaDecode's definition, shape inference and tiling.
#include "kda_decode/op_host/decode_layer.h"

namespace k3 {
namespace {

enum Input : size_t { kQkv, kGate, kBeta, kOutputGate };
enum Attribute : size_t { kSizes, kStrides };
// Where the inputs and attributes of decode_layer.h start.
constexpr size_t kLayerInputs = kOutputGate + 1, kLayerAttributes = kStrides + 1;

constexpr int64_t kMaxLayers = 1024;

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  const int64_t* sizes = ListOf(context->GetAttrs(), kSizes, 3);
  if (sizes == nullptr) return ge::GRAPH_FAILED;
  *context->GetOutputShape(0) = gert::Shape({sizes[0], sizes[1], kKeyDim});
  *context->GetOutputShape(1) = *context->GetInputShape(kLayerInputs + decode::kConvState);
  *context->GetOutputShape(2) = *context->GetInputShape(kLayerInputs + decode::kState);
  *context->GetOutputShape(3) = *context->GetInputShape(kLayerInputs + decode::kRecords);
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, ge::DT_BF16);
  context->SetOutputDataType(1, ge::DT_BF16);
  context->SetOutputDataType(2, context->GetInputDataType(kLayerInputs + decode::kState));
  return context->SetOutputDataType(3, ge::DT_FLOAT);
}

bool ReadTokens(KdaDecodeTiling& tiling, const gert::TilingContext& context, int64_t tokens) {
  KdaArguments& a = tiling.kda;
  const int64_t* strides = ListOf(context.GetAttrs(), kStrides, 4);
  K3_REQUIRE(strides != nullptr, "strides: expected one for each of qkv, gate, beta and output_gate");
  const auto read = [&](TokenLayout& layout, const char* name, Input input, int64_t heads, int64_t width) {
    const int64_t shape[] = {1, tokens, heads}, steps[] = {0, strides[input], width};
    return ReadInputLayout(layout, name, context, input, shape, steps, width);
  };
  const int64_t shape[] = {1, tokens, a.heads}, dense[] = {0, int64_t{a.heads} * kKeyDim, kKeyDim};
  const int64_t outElements = context.GetOutputShape(0)->GetStorageShape().GetShapeSize();
  return read(a.q, "qkv", kQkv, 3 * a.heads, kKeyDim) &&
         read(a.gate.layout, "gate", kGate, a.heads, kKeyDim) && read(a.beta, "beta", kBeta, a.heads, 1) &&
         read(tiling.outputGate, "output_gate", kOutputGate, a.heads, kKeyDim) &&
         ReadLayout(a.out, "out", outElements, ge::DT_BF16, shape, dense, kKeyDim);
}

bool ReadLayers(DecodeBatch& batch, const gert::TilingContext& context) {
  const int64_t offsets = ElementsOf(context, kLayerInputs + decode::kAccepted + 1);
  if (offsets < 0) return true;
  K3_REQUIRE(batch.recordSlots > 0 && offsets > 0 && offsets % 3 == 0 && offsets / 3 <= kMaxLayers,
             "layers: expected the replay form, and three offsets for each of up to %ld layers", kMaxLayers);
  batch.layers = offsets / 3;
  return true;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  KdaDecodeTiling& tiling = *context->GetTilingData<KdaDecodeTiling>();
  const int64_t* sizes = ListOf(context->GetAttrs(), kSizes, 3);
  if (!decode::ReadLayer(tiling, *context, sizes, kLayerInputs, kLayerAttributes) ||
      !ReadTokens(tiling, *context, sizes[0]) || !ReadLayers(tiling.batch, *context)) {
    return ge::GRAPH_FAILED;
  }
  const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
  const bool replay = tiling.batch.recordSlots > 0;
  const bool onCube = replay && platform.GetSocVersion() != platform_ascendc::SocVersion::ASCEND950;
  const int64_t tasks =
      std::max<int64_t>(tiling.batch.layers, 1) * tiling.batch.sequences * tiling.batch.heads;
  // No more vector cores start than the rounds need, since each adds to the launch.
  const int64_t blocks = onCube ? std::min<int64_t>(platform.GetCoreNumAic(), tasks)
                                : DivideUp(tasks, DivideUp(tasks, platform.GetCoreNumAiv()));
  context->GetWorkspaceSizes(1)[0] =
      onCube ? platform.GetLibApiWorkSpaceSize() + decode::WorkspaceBytes(tiling, 2 * blocks) : 0;
  context->SetTilingKey(replay);
  return context->SetBlockDim(blocks);
}

}  // namespace
}  // namespace k3

namespace ops {

// A decode step of a KDA layer: convolution, SiLU, gate, recurrence and gated RMSNorm, for heads of 128.
//
// The first four inputs and the three pools are flat storage. A pool's attribute holds its slots, its strides
// by slot, head and row, and the null slot. `record_pool` selects the replay form. There `slots` is [N], or
// [N, 2] if the records have slots of their own. In the other forms `records` is any placeholder, since CANN
// has no optional operand that is updated in place.
//
// `layers` makes the call a commit for several layers, which reads no tokens and writes no `out`. It holds
// each layer's offsets into `conv_state`, `state` and `records`, in bytes. The caller keeps them within those
// operands.
class KdaDecodeK3 : public OpDef {
 public:
  explicit KdaDecodeK3(const char* name) : OpDef(name) {
    const k3::Types bf16(2, ge::DT_BF16), fp32(2, ge::DT_FLOAT), int32(2, ge::DT_INT32);
    const k3::Types states = {ge::DT_FLOAT, ge::DT_BF16};
    k3::Declare(Input("qkv"), bf16);                                     // [T, 3 H 128]
    k3::Declare(Input("gate"), bf16);                                    // [T, H 128]
    k3::Declare(Input("beta"), bf16);                                    // [T, H]
    k3::Declare(Input("output_gate"), bf16);                             // [T, H 128]
    k3::Declare(Input("conv_weight"), fp32);                             // [4, 3 H 128]
    k3::Declare(Input("norm_weight"), fp32);                             // [128]
    k3::Declare(Input("a_log"), fp32);                                   // [H]
    k3::Declare(Input("dt_bias"), fp32);                                 // [H 128]
    k3::Declare(Input("conv_state"), bf16);                              // [slots, steps + 2, 3 H 128]
    k3::Declare(Input("state"), states);                                 // [slots, H, V, K]
    k3::Declare(Input("cu_seqlens"), int32);                             // [N + 1]
    k3::Declare(Input("slots"), int32);                                  // [N, steps]
    k3::Declare(Input("records"), fp32);                                 // [slots, H, 3, steps 128]
    k3::Declare(Input("accepted"), int32, OPTIONAL);                     // [N]
    k3::Declare(Input("layers"), k3::Types(2, ge::DT_INT64), OPTIONAL);  // [L, 3]
    k3::Declare(Output("out"), bf16);                                    // [T, H, 128]
    k3::Declare(Output("conv_state"), bf16);
    k3::Declare(Output("state"), states);
    k3::Declare(Output("records"), fp32);
    Attr("sizes").AttrType(REQUIRED).ListInt();    // T, H and steps
    Attr("strides").AttrType(REQUIRED).ListInt();  // by token, of qkv, gate, beta and output_gate
    Attr("conv_pool").AttrType(REQUIRED).ListInt();
    Attr("state_pool").AttrType(REQUIRED).ListInt();
    Attr("record_pool").AttrType(OPTIONAL).ListInt({0});  // by default no slots, and no strides
    Attr("gate_form").AttrType(REQUIRED).Int();           // 0 given, 1 bounded, 2 softplus
    Attr("lower_bound").AttrType(REQUIRED).Float();
    Attr("epsilon").AttrType(REQUIRED).Float();
    SetInferShape(k3::InferShape).SetInferDataType(k3::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(KdaDecodeK3);

}  // namespace ops
