// KdaSublayer's definition, shape inference and tiling.
#include "common/host/matmul_search.h"
#include "kda_decode/op_host/decode_layer.h"
#include "kda_sublayer/op_kernel/kda_sublayer_tiling.h"

namespace k3 {
namespace sublayer {
namespace {

enum Input : size_t {
  kX,
  kQkvWeight,
  kGWeight,
  kFAWeight,
  kFBWeight,
  kBWeight,
  kOWeight,
  kLayerInputs

};
enum Attribute : size_t { kSizes, kQkvIsNz, kLayerAttributes };
enum Size : size_t { kTokens, kHeads, kSteps, kHidden, kSizeCount };

constexpr size_t Position(size_t layerInput) { return kLayerInputs + layerInput; }
constexpr size_t kQkvScales = Position(decode::kAccepted) + 1;

constexpr int64_t kBf16 = 2;
constexpr int64_t kShortTask = 4;  // in tokens
constexpr int64_t kAlignment = 512;
constexpr uint32_t kBatchSchedule = 1;

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  *context->GetOutputShape(0) = *context->GetInputShape(kX);
  *context->GetOutputShape(1) = *context->GetInputShape(Position(decode::kConvState));
  *context->GetOutputShape(2) = *context->GetInputShape(Position(decode::kState));
  *context->GetOutputShape(3) = *context->GetInputShape(Position(decode::kRecords));
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, ge::DT_BF16);
  context->SetOutputDataType(1, ge::DT_BF16);
  context->SetOutputDataType(2, context->GetInputDataType(Position(decode::kState)));
  return context->SetOutputDataType(3, ge::DT_FLOAT);
}

bool CheckWeights(const gert::TilingContext& context, const int64_t* sizes, bool isInt8) {
  K3_REQUIRE(AreSizes(sizes, kSizeCount) && sizes[kTokens] <= kMaxTokens && sizes[kHeads] <= kMaxLocalHeads &&
                 sizes[kHidden] <= kMaxHidden && sizes[kHidden] % 32 == 0,
             "sizes: expected up to %u tokens, up to %u heads, the steps, and a multiple of 32 up to %u",
             kMaxTokens, kMaxLocalHeads, kMaxHidden);
  const int64_t hidden = sizes[kHidden], channels = sizes[kHeads] * kKeyDim;
  const int64_t expected[] = {sizes[kTokens] * hidden, 3 * channels * hidden, channels * hidden,
                              kKeyDim * hidden,        channels * kKeyDim,    sizes[kHeads] * hidden,
                              hidden * channels};
  for (size_t input = kX; input < kLayerInputs; ++input) {
    K3_REQUIRE(ElementsOf(context, input) == expected[input], "input %zu: got %ld elements, expected %ld",
               input, ElementsOf(context, input), expected[input]);
  }
  K3_REQUIRE(ElementsOf(context, kQkvScales) == (isInt8 ? 3 * channels : -1),
             "qkv_scales: expected %ld with an int8 weight, and else none", 3 * channels);
  return true;
}

bool ReadDecode(KdaDecodeTiling& decode, const gert::TilingContext& context, const int64_t* sizes) {
  if (!decode::ReadLayer(decode, context, sizes, kLayerInputs, kLayerAttributes)) return false;
  K3_REQUIRE(decode.batch.recordSlots == 0,
             "record_pool: expected none, since only KdaDecode has the replay form");
  return true;
}

// As many as add no round of tasks for the vector cores. A round of short tasks hides behind the next group's
// weights, so those need only keep half of the cores busy.
int64_t Groups(const KdaDecodeTiling& decode, int64_t vectors) {
  const int64_t heads = decode.kda.heads, tasks = decode.batch.sequences * heads;
  for (int64_t groups = kMaxGroups; groups > 1; --groups) {
    const bool addsNoRound = groups * DivideUp(tasks / groups, vectors) == DivideUp(tasks, vectors);
    const bool hides = decode.batch.steps <= kShortTask && 2 * tasks / groups >= vectors;
    if (heads % groups == 0 && (addsNoRound || hides)) return groups;
  }
  return 1;
}

void TileProducts(Products& t, const int64_t* sizes, int64_t qkvBytes, WeightLayout qkvLayout,
                  int64_t cubes) {
  constexpr WeightLayout kLinear = WeightLayout::kTransposedNd;
  const int64_t tokens = sizes[kTokens], hidden = sizes[kHidden], channels = sizes[kHeads] * kKeyDim;
  // The four weights get cubes in proportion to their bytes.
  const int64_t all = 3 * qkvBytes + kBf16, each = (cubes * qkvBytes + all / 2) / all;
  t.lowRank = TileSplitK({tokens, hidden, kKeyDim + sizes[kHeads], kBf16, kLinear}, cubes, kMaxSplits);
  t.qkv = TileSplitK({tokens, hidden, channels / t.groups, qkvBytes, qkvLayout}, each, kMaxSplits);
  t.outputGate =
      TileSplitK({tokens, hidden, channels / t.groups, kBf16, kLinear}, cubes - 3 * each, kMaxSplits);
  t.gate = TileMatmul({tokens, kKeyDim, channels, kBf16, kLinear}, cubes);
  t.out = TileMatmul({tokens, channels, hidden, kBf16, kLinear}, cubes);
}

// Returns where the decode's own part begins.
int64_t PlanWorkspace(Products& t) {
  const int64_t channels = t.out.depth;
  int64_t end = 0;
  const auto after = [&](int64_t bytesOfToken) {
    return end += DivideUp(t.tokens * bytesOfToken, kAlignment) * kAlignment;
  };
  t.lowRankStride = DivideUp(t.lowRank.width, 8) * 8;
  t.workspace.tokenScales = after(t.out.width);
  t.workspace.lowRankSums = after(8 * sizeof(float));
  t.workspace.lowRank = after(t.lowRank.parts * t.lowRank.width * sizeof(float));
  t.workspace.sums = after(t.lowRankStride * kBf16);
  t.workspace.projected = after((3 * t.qkv.parts + t.outputGate.parts) * channels * sizeof(float));
  t.workspace.attended = after(kProjections * channels * kBf16);
  return t.workspace.decode = after(channels * kBf16);
}

// The decode finds its tokens in the workspace.
void PlaceTokens(KdaDecodeTiling& decode, const Products& t) {
  const int64_t channels = t.out.depth;
  decode.kda.q = decode.kda.gate.layout = decode.outputGate = {0, kProjections * channels, kKeyDim, kBf16};
  decode.kda.beta = {0, t.lowRankStride, 1, kBf16};
  decode.kda.out = {0, channels, kKeyDim, kBf16};
}

ge::graphStatus Tile(gert::TilingContext* context) {
  KdaSublayerTiling& both = *context->GetTilingData<KdaSublayerTiling>() = {};
  VectorTiling& tiling = both.vector;
  const int64_t* sizes = ListOf(context->GetAttrs(), kSizes, kSizeCount);
  const bool isInt8 = context->GetInputDesc(kQkvWeight)->GetDataType() == ge::DT_INT8;
  if (!CheckWeights(*context, sizes, isInt8) || !ReadDecode(tiling.decode, *context, sizes))
    return ge::GRAPH_FAILED;
  const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
  const int64_t cubes = platform.GetCoreNumAic();
  const WeightLayout int8Layout =
      *context->GetAttrs()->GetBool(kQkvIsNz) ? WeightLayout::kNz : WeightLayout::kNd;

  Products& t = tiling.products;
  t.tokens = sizes[kTokens];
  t.groups = Groups(tiling.decode, 2 * cubes);
  TileProducts(t, sizes, isInt8 ? 1 : kBf16, isInt8 ? int8Layout : WeightLayout::kTransposedNd, cubes);
  context->GetWorkspaceSizes(1)[0] = platform.GetLibApiWorkSpaceSize() + PlanWorkspace(t);
  PlaceTokens(tiling.decode, t);
  both.cube = t;
  // The cores wait for each other, so all of them must run at once.
  context->SetScheduleMode(kBatchSchedule);
  return context->SetBlockDim(cubes);
}

}  // namespace
}  // namespace sublayer
}  // namespace k3

namespace ops {

// A decode step of a KDA layer with its projections. docs/source/kda-sublayer.md gives the maths and the
// limits.
//
// The inputs from `conv_weight` to `accepted`, and the attributes from `conv_pool` on, are KdaDecode's. It
// has no replay form, so `records` is any placeholder.
class KdaSublayerK3 : public OpDef {
 public:
  explicit KdaSublayerK3(const char* name) : OpDef(name) {
    const k3::Types bf16(4, ge::DT_BF16), fp32(4, ge::DT_FLOAT), int32(4, ge::DT_INT32);
    const k3::Types qkv = {ge::DT_BF16, ge::DT_BF16, ge::DT_INT8, ge::DT_INT8};
    const k3::Types states = {ge::DT_FLOAT, ge::DT_BF16, ge::DT_FLOAT, ge::DT_BF16};
    k3::Declare(Input("x"), bf16);           // [T, C]
    k3::Declare(Input("qkv_weight"), qkv);   // [3 H 128, C], or in int8 [C, 3 H 128]
    k3::Declare(Input("g_weight"), bf16);    // [H 128, C]
    k3::Declare(Input("f_a_weight"), bf16);  // [128, C]
    k3::Declare(Input("f_b_weight"), bf16);  // [H 128, 128]
    k3::Declare(Input("b_weight"), bf16);    // [H, C]
    k3::Declare(Input("o_weight"), bf16);    // [C, H 128]
    k3::Declare(Input("conv_weight"), fp32);
    k3::Declare(Input("norm_weight"), fp32);
    k3::Declare(Input("a_log"), fp32);
    k3::Declare(Input("dt_bias"), fp32);
    k3::Declare(Input("conv_state"), bf16);
    k3::Declare(Input("state"), states);
    k3::Declare(Input("cu_seqlens"), int32);
    k3::Declare(Input("slots"), int32);
    k3::Declare(Input("records"), fp32);
    k3::Declare(Input("accepted"), int32, OPTIONAL);
    k3::Declare(Input("qkv_scales"), fp32, OPTIONAL);  // [3 H 128], with int8
    k3::Declare(Output("y"), bf16);                    // [T, C]
    k3::Declare(Output("conv_state"), bf16);
    k3::Declare(Output("state"), states);
    k3::Declare(Output("records"), fp32);
    Attr("sizes").AttrType(REQUIRED).ListInt();   // T, H, steps and C
    Attr("qkv_is_nz").AttrType(REQUIRED).Bool();  // whether an int8 weight lies in FRACTAL_NZ, or by rows
    Attr("conv_pool").AttrType(REQUIRED).ListInt();
    Attr("state_pool").AttrType(REQUIRED).ListInt();
    Attr("record_pool").AttrType(OPTIONAL).ListInt({0});
    Attr("gate_form").AttrType(REQUIRED).Int();
    Attr("lower_bound").AttrType(REQUIRED).Float();
    Attr("epsilon").AttrType(REQUIRED).Float();
    SetInferShape(k3::sublayer::InferShape).SetInferDataType(k3::sublayer::InferDataType);
    AICore().SetTiling(k3::sublayer::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(KdaSublayerK3);

}  // namespace ops
