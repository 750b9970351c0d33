// ExpertFfn's definition, shape inference and tiling.
#include "common/host/situ_operator.h"
#include "expert_ffn/op_kernel/expert_ffn_tiling.h"

namespace k3 {
namespace expert_ffn {
namespace {

// Each weight is followed by its scale and its scale bias.
enum Input : size_t { kX, kXScale, kCounts, kW13, kW2 = kW13 + 3, kY = kW2 + 3 };

constexpr int64_t kWorkspaceAlignment = 512;

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  *context->GetOutputShape(0) = *context->GetInputShape(kY);
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  return context->SetOutputDataType(0, ge::DT_BF16);
}

const gert::Shape& ShapeOf(const gert::TilingContext& context, size_t input) {
  return context.GetInputShape(input)->GetStorageShape();
}

bool IsWidth(int64_t width, int64_t most) { return width > 0 && width <= most && width % kBlockInt4s == 0; }

bool ReadProduct(ProductTiling& product, const char* name, const gert::TilingContext& context, size_t input,
                 int64_t experts, int64_t depth, int64_t width) {
  K3_REQUIRE(ShapeOf(context, input) == gert::Shape({experts, depth / kBlockInt4s, width, kBlockInt4s / 2}),
             "%s: expected [%ld, %ld, %ld, 32]", name, experts, depth / kBlockInt4s, width);
  for (size_t factor : {input + 1, input + 2}) {
    K3_REQUIRE(ShapeOf(context, factor) == gert::Shape({experts, width}),
               "%s: expected a scale and a scale bias of [%ld, %ld]", name, experts, width);
  }
  product.depth = static_cast<uint32_t>(depth);
  product.width = static_cast<uint32_t>(width);
  return true;
}

bool ReadArguments(ExpertFfnTiling& tiling, const gert::TilingContext& context) {
  const gert::Shape &x = ShapeOf(context, kX), &w2 = ShapeOf(context, kW2);
  K3_REQUIRE(x.GetDimNum() == 2 && w2.GetDimNum() == 4, "expected 2 axes in x, and 4 in each weight");
  const int64_t tokens = x.GetDim(0), hidden = x.GetDim(1), intermediate = w2.GetDim(1) * kBlockInt4s;
  const int64_t experts = tiling.experts = ShapeOf(context, kCounts).GetShapeSize();
  K3_REQUIRE(AreSizes(&tokens, 1) && AreSizes(&experts, 1), "expected 1 to %ld tokens and experts", kMaxSize);
  K3_REQUIRE(IsWidth(hidden, kMaxHidden) && IsWidth(intermediate, kMaxIntermediate),
             "got the widths %ld and %ld, expected multiples of %u up to %u and %u", hidden, intermediate,
             kBlockInt4s, kMaxHidden, kMaxIntermediate);
  K3_REQUIRE(ShapeOf(context, kXScale).GetShapeSize() == tokens, "x_scale: expected [%ld]", tokens);
  K3_REQUIRE(ShapeOf(context, kY) == x, "y: expected the shape of x");
  return ReadProduct(tiling.gateUp, "w13", context, kW13, experts, hidden, 2 * intermediate) &&
         ReadProduct(tiling.down, "w2", context, kW2, experts, intermediate, hidden) &&
         ReadClips(tiling.situ, *context.GetAttrs(), tokens, intermediate, true);
}

bool ShareCubes(ExpertFfnTiling& tiling, uint32_t cubes) {
  constexpr uint32_t kFewest = kTileTokens / kMaxTokensOfCore / 2;
  K3_REQUIRE(cubes >= kFewest, "got a chip with %u cube cores, expected %u or more", cubes, kFewest);
  tiling.down.cubes = (cubes + 1) / 3;
  tiling.gateUp.firstCube = 0;
  tiling.gateUp.cubes = tiling.down.firstCube = cubes - tiling.down.cubes;
  return true;
}

void PlanWorkspace(ExpertFfnTiling& tiling) {
  const int64_t rows = 2 * std::min<int64_t>(tiling.situ.rows, kTileTokens);
  tiling.slotBytes = 0;
  const auto place = [&](int64_t& offset, int64_t rowBytes) {
    offset = tiling.slotBytes;
    tiling.slotBytes += DivideUp(rows * rowBytes, kWorkspaceAlignment) * kWorkspaceAlignment;
  };
  for (ProductTiling* product : {&tiling.gateUp, &tiling.down}) {
    place(product->rows, product->depth / 2);
    place(product->sums, product->width * sizeof(int32_t));
  }
}

ge::graphStatus Tile(gert::TilingContext* context) {
  ExpertFfnTiling& tiling = *context->GetTilingData<ExpertFfnTiling>();
  const platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
  if (!ReadArguments(tiling, *context) || !ShareCubes(tiling, platform.GetCoreNumAic()))
    return ge::GRAPH_FAILED;
  PlanWorkspace(tiling);
  context->GetWorkspaceSizes(1)[0] = platform.GetLibApiWorkSpaceSize() + kLag * tiling.slotBytes;
  context->SetScheduleMode(1);
  return context->SetBlockDim(platform.GetCoreNumAic());
}

}  // namespace
}  // namespace expert_ffn
}  // namespace k3

namespace ops {

// The routed experts in W4A8. All tensors are dense. `group_list` counts each expert's tokens. `y` is updated
// in place, because its rows past the last expert's are left as they are. A5's cube has no int4.
class ExpertFfnK3 : public OpDef {
 public:
  explicit ExpertFfnK3(const char* name) : OpDef(name) {
    k3::Declare(Input("x"), {ge::DT_INT8});                // [T, H]
    k3::Declare(Input("x_scale"), {ge::DT_FLOAT});         // [T]
    k3::Declare(Input("group_list"), {ge::DT_INT64});      // [E]
    k3::Declare(Input("w13"), {ge::DT_INT8});              // [E, H / 64, 2 * I, 32]
    k3::Declare(Input("w13_scale"), {ge::DT_FLOAT});       // [E, 2 * I]
    k3::Declare(Input("w13_scale_bias"), {ge::DT_FLOAT});  // [E, 2 * I]
    k3::Declare(Input("w2"), {ge::DT_INT8});               // [E, I / 64, H, 32]
    k3::Declare(Input("w2_scale"), {ge::DT_FLOAT});        // [E, H]
    k3::Declare(Input("w2_scale_bias"), {ge::DT_FLOAT});   // [E, H]
    k3::Declare(Input("y"), {ge::DT_BF16});                // [T, H]
    k3::Declare(Output("y"), {ge::DT_BF16});
    Attr("beta").AttrType(REQUIRED).Float();
    Attr("linear_beta").AttrType(REQUIRED).Float();
    SetInferShape(k3::expert_ffn::InferShape).SetInferDataType(k3::expert_ffn::InferDataType);
    AICore().SetTiling(k3::expert_ffn::Tile).AddConfig("ascend910_93");
  }
};

OP_ADD(ExpertFfnK3);

}  // namespace ops
