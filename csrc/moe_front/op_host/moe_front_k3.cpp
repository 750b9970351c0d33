// MoeFront's definition, shape inference and tiling.
#include "common/host/attn_residual.h"
#include "common/host/matmul_search.h"
#include "moe_front/op_kernel/moe_front_tiling.h"

namespace k3 {
namespace front {
namespace {

enum Input : size_t {
  kRunningSum,
  kBank,
  kNormWeight,
  kProjWeight,
  kOutWeight,
  kGateWeight,
  kBias,
  kDownWeight,
  kDelta,
  kDownScales,
  kInputCount
};
enum Output : size_t { kTotal, kHidden, kLatent, kLogits, kWeights, kExperts, kOutputCount };
enum Attribute : size_t { kSizes, kBlocks, kDownLayout, kEpsilon, kOutEpsilon, kRenormalize, kScale };

// For messages, since tiling cannot ask for the definition.
constexpr const char* kInputNames[kInputCount] = {"running_sum", "bank",        "norm_weight", "proj_weight",
                                                  "out_weight",  "gate_weight", "bias",        "down_weight",
                                                  "delta",       "down_scales"};
constexpr const char* kOutputNames[kOutputCount] = {"total",  "hidden",  "latent",
                                                    "logits", "weights", "experts"};

// With fewer weights than this, a core costs the others more in waiting than it saves them.
constexpr int64_t kLeastWeightsPerCore = 128 * 1024;
constexpr int64_t kMostRouterParts = 4;
constexpr uint32_t kMaxSums = Tiling::kMaxSums, kMaxTopK = Tiling::kMaxTopK;
constexpr int64_t kBlockBytes = 32, kBlockFloats = 8;
constexpr uint32_t kBatchSchedule = 1;

struct Sizes {
  static constexpr size_t kCount = 6;
  int64_t tokens, hidden, bankEntries, experts, latent, topK;

  int64_t WidthOf(size_t output) const {
    const int64_t widths[kOutputCount] = {hidden, hidden, latent, experts, topK, topK};
    return widths[output];
  }
};

bool ReadSizes(Sizes& sizes, const gert::RuntimeAttrs* attributes) {
  const int64_t* list = ListOf(attributes, kSizes, Sizes::kCount);
  K3_REQUIRE(AreSizes(list, Sizes::kCount),
             "sizes: expected T, D, the bank's entries, E, L and top k, each from 1");
  sizes = {list[0], list[1], list[2], list[3], list[4], list[5]};
  return true;
}

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  Sizes sizes;
  if (!ReadSizes(sizes, context->GetAttrs())) return ge::GRAPH_FAILED;
  for (size_t output = 0; output < kOutputCount; ++output)
    *context->GetOutputShape(output) = gert::Shape({sizes.tokens, sizes.WidthOf(output)});
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  for (Output output : {kTotal, kHidden, kLatent}) context->SetOutputDataType(output, ge::DT_BF16);
  for (Output output : {kLogits, kWeights}) context->SetOutputDataType(output, ge::DT_FLOAT);
  return context->SetOutputDataType(kExperts, ge::DT_INT32);
}

bool CheckLimits(const Sizes& s, int64_t layout, bool isInt8) {
  K3_REQUIRE(s.latent % kBlockBytes == 0 && s.latent <= kMaxSums,
             "sizes: got L = %ld, expected a multiple of %ld up to %u", s.latent, kBlockBytes, kMaxSums);
  K3_REQUIRE(s.topK <= std::min<int64_t>(s.experts, kMaxTopK) && s.experts <= kMaxSums,
             "sizes: expected up to %u experts, and a top k of at most %u of them", kMaxSums, kMaxTopK);
  const auto last = isInt8 ? WeightLayout::kNd : WeightLayout::kTransposedNz;
  K3_REQUIRE(layout >= 0 && layout <= static_cast<int64_t>(last), "down_layout: got %ld, expected 0 to %d",
             layout, static_cast<int>(last));
  return true;
}

bool CheckOperands(const Sizes& s, const gert::TilingContext& context, bool isInt8) {
  const int64_t rows = s.tokens * s.hidden, delta = ElementsOf(context, kDelta) < 0 ? 0 : rows;
  const int64_t inputs[kInputCount] = {rows,     rows * s.bankEntries, s.hidden,  s.hidden,
                                       s.hidden, s.experts * s.hidden, s.experts, s.hidden * s.latent,
                                       delta,    isInt8 ? s.latent : 0};
  for (size_t i = 0; i < kInputCount; ++i) {
    const auto* shape = i < kDelta ? context.GetInputShape(i) : context.GetOptionalInputShape(i);
    if (!HasElements(kInputNames[i], shape, inputs[i])) return false;
  }
  for (size_t i = 0; i < kOutputCount; ++i) {
    if (!HasElements(kOutputNames[i], context.GetOutputShape(i), s.tokens * s.WidthOf(i))) return false;
  }
  return true;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  const gert::RuntimeAttrs* attributes = context->GetAttrs();
  const int64_t blocks = *attributes->GetInt(kBlocks), layout = *attributes->GetInt(kDownLayout);
  const bool isInt8 = context->GetInputDesc(kDownWeight)->GetDataType() == ge::DT_INT8;
  MoeFrontTiling& tiling = *context->GetTilingData<MoeFrontTiling>();
  Tiling& t = tiling.cube;
  Sizes s;
  if (!ReadSizes(s, attributes) ||
      !ReadResidualSizes(t.residual, s.tokens, s.hidden, s.bankEntries, blocks) ||
      !CheckLimits(s, layout, isInt8) || !CheckOperands(s, *context, isInt8))
    return ge::GRAPH_FAILED;

  const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
  const int64_t weights = s.hidden * (s.experts + s.latent) * DivideUp(s.tokens, MatmulTiling::kMaxTileRows);
  const int64_t cubes = std::min<int64_t>(platform.GetCoreNumAic(), DivideUp(weights, kLeastWeightsPerCore));
  const int64_t parts = std::min(kMostRouterParts, kMaxSums / matmul::RoundUp(s.experts, kBlockFloats));
  // The tiles decide the order of a sum. With those of a chip's smallest part, all parts choose the same
  // experts.
  const bool isA3 = platform.GetCurNpuArch() == NpuArch::DAV_2201;
  const int64_t routerCubes = std::min<int64_t>(cubes, isA3 ? 20 : 28);
  t.router = TileSplitK({s.tokens, s.hidden, s.experts, 2, WeightLayout::kTransposedNd}, routerCubes, parts);
  t.down =
      TileMatmul({s.tokens, s.hidden, s.latent, isInt8 ? 1 : 2, static_cast<WeightLayout>(layout)}, cubes);
  t.residual.epsilon = *attributes->GetFloat(kEpsilon);
  t.residual.outEpsilon = *attributes->GetFloat(kOutEpsilon);
  t.residual.addends = ElementsOf(*context, kDelta) >= 0;
  t.residual.normalizes = true;
  t.scale = *attributes->GetFloat(kScale);
  t.topK = s.topK;
  t.renormalizes = *attributes->GetBool(kRenormalize);

  tiling.vector = t;

  const int64_t forInt8 = isInt8 ? s.hidden + s.latent * sizeof(int32_t) + kBlockBytes : 0;
  const int64_t forRouter = t.router.parts * s.experts * sizeof(float);
  context->GetWorkspaceSizes(1)[0] = platform.GetLibApiWorkSpaceSize() + s.tokens * (forInt8 + forRouter);
  // The cores wait for each other, so all of them must run at once.
  context->SetScheduleMode(kBatchSchedule);
  return context->SetBlockDim(cubes);
}

}  // namespace
}  // namespace front
}  // namespace k3

namespace ops {

// From a layer's attention to its experts. docs/source/moe-front.md gives the maths and the limits.
//
// All tensors are dense. `down_layout` is a k3::WeightLayout.
class MoeFrontK3 : public OpDef {
 public:
  explicit MoeFrontK3(const char* name) : OpDef(name) {
    const k3::Types bf16(2, ge::DT_BF16), fp32(2, ge::DT_FLOAT), int32(2, ge::DT_INT32);
    const k3::Types down = {ge::DT_BF16, ge::DT_INT8};
    k3::Declare(Input("running_sum"), bf16);  // [T, D]
    k3::Declare(Input("bank"), bf16);         // [T, entries, D]
    k3::Declare(Input("norm_weight"), bf16);
    k3::Declare(Input("proj_weight"), bf16);
    k3::Declare(Input("out_weight"), bf16);
    k3::Declare(Input("gate_weight"), bf16);            // [E, D]
    k3::Declare(Input("bias"), fp32);                   // [E]
    k3::Declare(Input("down_weight"), down);            // D x L
    k3::Declare(Input("delta"), bf16, OPTIONAL);        // [T, D]
    k3::Declare(Input("down_scales"), fp32, OPTIONAL);  // [L], with int8
    k3::Declare(Output("total"), bf16);                 // [T, D]
    k3::Declare(Output("hidden"), bf16);                // [T, D]
    k3::Declare(Output("latent"), bf16);                // [T, L]
    k3::Declare(Output("logits"), fp32);                // [T, E]
    k3::Declare(Output("weights"), fp32);               // [T, top k]
    k3::Declare(Output("experts"), int32);              // [T, top k]
    Attr("sizes").AttrType(REQUIRED).ListInt();         // T, D, entries, E, L, top k
    Attr("blocks").AttrType(REQUIRED).Int();
    Attr("down_layout").AttrType(REQUIRED).Int();
    Attr("epsilon").AttrType(REQUIRED).Float();
    Attr("out_epsilon").AttrType(REQUIRED).Float();
    Attr("renormalize").AttrType(REQUIRED).Bool();
    Attr("scale").AttrType(REQUIRED).Float();
    SetInferShape(k3::front::InferShape).SetInferDataType(k3::front::InferDataType);
    AICore().SetTiling(k3::front::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(MoeFrontK3);

}  // namespace ops
