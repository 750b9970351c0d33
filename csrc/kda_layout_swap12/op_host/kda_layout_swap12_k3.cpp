// KdaLayoutSwap12's definition, shape inference and tiling.
#include "common/host/operands.h"
#include "kda_layout_swap12/op_kernel/kda_layout_swap12_tiling.h"

namespace k3 {
namespace {

constexpr int64_t kBlockBytes = 32;
// Bursts of this length already run at full speed, and more columns would shorten those that leave.
constexpr int64_t kLongBurst = 2048;

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  const gert::Shape& x = *context->GetInputShape(0);
  *context->GetOutputShape(0) = gert::Shape({x.GetDim(0), x.GetDim(2), x.GetDim(1), x.GetDim(3)});
  return Status(x.GetDimNum() == 4);
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  return context->SetOutputDataType(0, context->GetInputDataType(0));
}

bool ReadArguments(KdaLayoutSwap12Tiling& t, const gert::TilingContext& context) {
  const gert::Shape& x = context.GetInputShape(0)->GetStorageShape();
  K3_REQUIRE(x.GetDimNum() == 4 && x.GetShapeSize() > 0, "x: expected four axes, none of them empty");
  K3_REQUIRE(context.GetOutputShape(0)->GetStorageShape().GetShapeSize() == x.GetShapeSize(),
             "out: expected the size of x");
  t.batch = x.GetDim(0);
  t.rows = x.GetDim(1);
  t.columns = x.GetDim(2);
  t.cellBytes = x.GetDim(3) * ge::GetSizeByDataType(context.GetInputDesc(0)->GetDataType());
  return true;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  KdaLayoutSwap12Tiling& t = *context->GetTilingData<KdaLayoutSwap12Tiling>();
  if (!ReadArguments(t, *context)) return ge::GRAPH_FAILED;
  const int64_t cores = platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv();

  t.tileCellBytes = std::min<int64_t>(t.cellBytes, kSwapTileBytes);
  const int64_t cells = kSwapTileBytes / (DivideUp(t.tileCellBytes, kBlockBytes) * kBlockBytes);
  // With few rows, it takes more columns to fill a tile.
  const int64_t wanted = std::max(DivideUp(kLongBurst, t.cellBytes), cells / t.rows);
  t.tileColumns = t.cellBytes % kBlockBytes == 0 ? std::min({t.columns, cells, wanted}) : 1;
  const int64_t across =
      t.batch * DivideUp(t.columns, t.tileColumns) * DivideUp(t.cellBytes, t.tileCellBytes);
  // One transfer steps over rows with a gap of 32 bits.
  const int64_t mostRows = t.columns * t.cellBytes <= UINT32_MAX ? cells / t.tileColumns : 1;
  t.tileRows = std::min(mostRows, DivideUp(t.rows, DivideUp(cores, across)));
  context->GetWorkspaceSizes(1)[0] = 0;
  return context->SetBlockDim(std::min(cores, across * DivideUp(t.rows, t.tileRows)));
}

}  // namespace
}  // namespace k3

namespace ops {

// Swaps the two middle axes of a dense tensor.
class KdaLayoutSwap12K3 : public OpDef {
 public:
  explicit KdaLayoutSwap12K3(const char* name) : OpDef(name) {
    const k3::Types types = {ge::DT_FLOAT, ge::DT_FLOAT16, ge::DT_BF16};
    k3::Declare(Input("x"), types);     // [B, M, N, D]
    k3::Declare(Output("out"), types);  // [B, N, M, D]
    SetInferShape(k3::InferShape).SetInferDataType(k3::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(KdaLayoutSwap12K3);

}  // namespace ops
