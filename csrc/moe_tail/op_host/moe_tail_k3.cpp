// MoeTail's definition, shape inference and tiling.
#include "common/host/matmul_search.h"
#include "moe_tail/op_kernel/moe_tail_tiling.h"

namespace k3 {
namespace tail {
namespace {

enum Input : size_t { kX, kNormWeight, kWeight, kWeightScale };
enum Attribute : size_t { kHidden, kLayout, kEpsilon };

// Enough tiles for every core, and sums that still fit L2.
constexpr int64_t kMaxWindow = 512;
// With fewer weights than this, a core costs the others more in waiting than it saves them.
constexpr int64_t kLeastWeightsPerCore = 128 * 1024;
constexpr int64_t kWidthUnit = 32;
constexpr uint32_t kBatchSchedule = 1;

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  *context->GetOutputShape(0) =
      gert::Shape({context->GetInputShape(kX)->GetDim(0), *context->GetAttrs()->GetInt(kHidden)});
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  return context->SetOutputDataType(0, ge::DT_BF16);
}

bool ReadShape(MatmulShape& shape, const gert::TilingContext& context) {
  const int64_t latent = ElementsOf(context, kNormWeight), hidden = *context.GetAttrs()->GetInt(kHidden);
  K3_REQUIRE(latent > 0 && latent <= kMaxRow && hidden > 0 && hidden <= kMaxMatmulSize &&
                 (latent | hidden) % kWidthUnit == 0,
             "expected multiples of 32: up to %u in norm_weight, and up to %ld as hidden", kMaxRow,
             kMaxMatmulSize);
  const int64_t tokens = ElementsOf(context, kX) / latent;
  K3_REQUIRE(AreSizes(&tokens, 1) && ElementsOf(context, kX) == tokens * latent,
             "x: expected 1 to %ld rows of %ld elements", kMaxSize, latent);
  K3_REQUIRE(ElementsOf(context, kWeight) == latent * hidden, "weight: expected %ld x %ld elements", latent,
             hidden);
  const bool isInt8 = context.GetInputDesc(kWeight)->GetDataType() == ge::DT_INT8;
  K3_REQUIRE(ElementsOf(context, kWeightScale) == (isInt8 ? hidden : -1),
             "weight_scale: expected %ld elements for an int8 weight, and else no tensor", hidden);
  const int64_t layout = *context.GetAttrs()->GetInt(kLayout);
  const int64_t last = static_cast<int64_t>(isInt8 ? WeightLayout::kNd : WeightLayout::kTransposedNz);
  K3_REQUIRE(layout >= 0 && layout <= last, "weight_layout: got %ld, expected 0 to %ld", layout, last);
  K3_REQUIRE(context.GetOutputShape(0)->GetStorageShape().GetShapeSize() == tokens * hidden,
             "y: expected %ld elements for each token", hidden);
  shape = {tokens, latent, hidden, isInt8 ? 1 : 2, static_cast<WeightLayout>(layout)};
  return true;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  MatmulShape shape;
  if (!ReadShape(shape, *context)) return ge::GRAPH_FAILED;
  MoeTailTiling& tiling = *context->GetTilingData<MoeTailTiling>();
  Sizes& t = tiling.cube;
  t.tokens = shape.tokens;
  t.epsilon = *context->GetAttrs()->GetFloat(kEpsilon);
  t.window = shape.tokens = DivideUp(t.tokens, DivideUp(t.tokens, kMaxWindow));

  const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
  const int64_t weights = shape.depth * shape.width * DivideUp(t.window, MatmulTiling::kMaxTileRows);
  const int64_t cores = std::min(CubesToLaunch(platform, t.window), DivideUp(weights, kLeastWeightsPerCore));
  t.up = TileMatmul(shape, cores);
  tiling.vector = t;

  const int64_t latents = 2 * (shape.depth * shape.elementBytes + kScaleBytes);
  const int64_t sums = shape.elementBytes == 1 ? shape.width * sizeof(int32_t) : 0;
  context->GetWorkspaceSizes(1)[0] = platform.GetLibApiWorkSpaceSize() + t.window * (latents + sums);
  // The cores wait for each other, so all of them must run at once.
  context->SetScheduleMode(kBatchSchedule);
  return context->SetBlockDim(cores);
}

}  // namespace
}  // namespace tail
}  // namespace k3

namespace ops {

// The end of the latent MoE: RMSNorm, and the up projection. docs/source/moe-tail.md gives the maths.
class MoeTailK3 : public OpDef {
 public:
  explicit MoeTailK3(const char* name) : OpDef(name) {
    const k3::Types bf16(2, ge::DT_BF16), fp32(2, ge::DT_FLOAT);
    k3::Declare(Input("x"), bf16);                             // [T, L]
    k3::Declare(Input("norm_weight"), bf16);                   // [L]
    k3::Declare(Input("weight"), {ge::DT_BF16, ge::DT_INT8});  // [L, H], as `weight_layout` says
    k3::Declare(Input("weight_scale"), fp32, OPTIONAL);        // [H], for int8
    k3::Declare(Output("y"), bf16);                            // [T, H]
    Attr("hidden").AttrType(REQUIRED).Int();                   // H
    Attr("weight_layout").AttrType(REQUIRED).Int();            // a k3::WeightLayout
    Attr("epsilon").AttrType(REQUIRED).Float();
    SetInferShape(k3::tail::InferShape).SetInferDataType(k3::tail::InferDataType);
    AICore().SetTiling(k3::tail::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(MoeTailK3);

}  // namespace ops
