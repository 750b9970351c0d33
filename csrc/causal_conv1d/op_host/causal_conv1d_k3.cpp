// CausalConv1d's definition, shape inference and tiling.
#include "causal_conv1d/op_kernel/causal_conv1d_tiling.h"
#include "common/host/operands.h"

namespace k3 {
namespace {

enum Input : size_t { kX, kWeight, kConvState, kOffsets, kSlots };
enum Attribute : size_t { kSizes, kPool };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  const int64_t* sizes = ListOf(context->GetAttrs(), kSizes, 3);
  if (sizes == nullptr) return ge::GRAPH_FAILED;
  *context->GetOutputShape(0) = gert::Shape({sizes[0], sizes[1]});
  *context->GetOutputShape(1) = *context->GetInputShape(kConvState);
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, ge::DT_BF16);
  return context->SetOutputDataType(1, ge::DT_BF16);
}

bool ReadArguments(CausalConv1dTiling& tiling, const gert::TilingContext& context) {
  const int64_t* sizes = ListOf(context.GetAttrs(), kSizes, 3);
  K3_REQUIRE(AreSizes(sizes, 2), "sizes: expected T and C, each from 1 to %ld, and a stride", kMaxSize);
  const int64_t tokens = sizes[0], channels = sizes[1];
  K3_REQUIRE(channels % 64 == 0 && channels <= 3 * kMaxHeads * kKeyDim,
             "C: got %ld, expected a multiple of 64", channels);
  K3_REQUIRE(ElementsOf(context, kWeight) == kTaps * channels, "weight: expected [4, %ld]", channels);
  tiling.channels = static_cast<int32_t>(channels);
  const int64_t shape[] = {1, tokens, 1}, strides[] = {0, sizes[2], 0}, dense[] = {0, channels, 0};
  const int64_t outElements = context.GetOutputShape(0)->GetStorageShape().GetShapeSize();
  return ReadInputLayout(tiling.x, "x", context, kX, shape, strides, channels) &&
         ReadLayout(tiling.out, "out", outElements, ge::DT_BF16, shape, dense, channels) &&
         ReadPool(tiling.pool, "conv_state", context, kConvState, kPool, 1, kConvStateRows, channels) &&
         ReadPacking(tiling.packing, ElementsOf(context, kOffsets), 1, tokens) &&
         ReadSlotInputs(tiling.given, context, kSlots, tiling.packing);
}

ge::graphStatus Tile(gert::TilingContext* context) {
  CausalConv1dTiling& tiling = *context->GetTilingData<CausalConv1dTiling>();
  if (!ReadArguments(tiling, *context)) return ge::GRAPH_FAILED;
  const int64_t cores = platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv();
  const int64_t tasks =
      MostChunks(tiling.packing, kConvTileTokens) * DivideUp(tiling.channels, kConvTileChannels);
  context->GetWorkspaceSizes(1)[0] = 0;
  return context->SetBlockDim(std::min(cores, tasks));
}

}  // namespace
}  // namespace k3

namespace ops {

// KDA's causal convolution and SiLU. `x` and the pool `conv_state` are flat storage. The optional inputs are
// those of ChunkKdaFwdK3, but a checkpoint may follow any token.
class CausalConv1dK3 : public OpDef {
 public:
  explicit CausalConv1dK3(const char* name) : OpDef(name) {
    k3::Declare(Input("x"), {ge::DT_BF16});            // [T, C]
    k3::Declare(Input("weight"), {ge::DT_FLOAT});      // [4, C]
    k3::Declare(Input("conv_state"), {ge::DT_BF16});   // [slots, 3, C]
    k3::Declare(Input("cu_seqlens"), {ge::DT_INT32});  // [N + 1]
    k3::Declare(Input("slots"), {ge::DT_INT32}, OPTIONAL);
    k3::Declare(Input("resumes"), {ge::DT_BOOL}, OPTIONAL);
    k3::Declare(Input("checkpoints"), {ge::DT_INT32}, OPTIONAL);
    k3::Declare(Input("checkpoint_slots"), {ge::DT_INT32}, OPTIONAL);
    k3::Declare(Output("out"), {ge::DT_BF16});  // [T, C]
    k3::Declare(Output("conv_state"), {ge::DT_BF16});
    Attr("sizes").AttrType(REQUIRED).ListInt();  // T, C and the token stride of x
    Attr("pool").AttrType(REQUIRED).ListInt();   // slots; strides by slot, nothing and token; null slot
    SetInferShape(k3::InferShape).SetInferDataType(k3::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(CausalConv1dK3);

}  // namespace ops
