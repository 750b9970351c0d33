// DequantSituQuant's definition, shape inference and tiling.
#include "common/host/situ_operator.h"
#include "dequant_situ_quant/op_kernel/dequant_situ_quant_tiling.h"

namespace k3 {
namespace {

enum Input : size_t { kX, kWeightScale, kActivationScale, kBias, kCounts };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  const gert::Shape& x = *context->GetInputShape(kX);
  if (!IsGateAndUp(x)) return ge::GRAPH_FAILED;
  *context->GetOutputShape(0) = gert::Shape({x.GetDim(0), x.GetDim(1) / 2});
  *context->GetOutputShape(1) = gert::Shape({x.GetDim(0)});
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, ge::DT_INT8);
  return context->SetOutputDataType(1, ge::DT_FLOAT);
}

bool ReadArguments(DequantSituQuantTiling& tiling, const gert::TilingContext& context) {
  if (!ReadSitu(tiling.situ, context)) return false;
  const int64_t rows = tiling.situ.rows, width = tiling.situ.width;
  const int64_t weights = ElementsOf(context, kWeightScale),
                activations = ElementsOf(context, kActivationScale);
  const int64_t biases = ElementsOf(context, kBias), counts = ElementsOf(context, kCounts);
  tiling.groups = counts < 0 ? 1 : counts;
  tiling.hasCounts = counts >= 0;
  tiling.hasScales = context.GetInputDesc(kX)->GetDataType() == ge::DT_INT32;
  tiling.hasBias = biases >= 0;
  K3_REQUIRE(AreSizes(&tiling.groups, 1), "group_index: expected 1 to %ld counts", kMaxSize);
  if (tiling.hasScales) {
    K3_REQUIRE(weights == tiling.groups * 2 * width, "weight_scale: expected [%ld, %ld]", tiling.groups,
               2 * width);
    K3_REQUIRE(activations == rows, "activation_scale: expected [%ld]", rows);
    K3_REQUIRE(biases < 0 || biases == weights, "bias: expected the shape of weight_scale");
  } else {
    K3_REQUIRE(weights < 0 && activations < 0 && biases < 0, "a bfloat16 x takes no scales and no bias");
  }
  return HasShape(context, 0, {rows, width}) && HasShape(context, 1, {rows});
}

ge::graphStatus Tile(gert::TilingContext* context) {
  DequantSituQuantTiling& tiling = *context->GetTilingData<DequantSituQuantTiling>();
  return ReadArguments(tiling, *context) ? ShareRows(*context, tiling.situ.rows) : ge::GRAPH_FAILED;
}

}  // namespace
}  // namespace k3

namespace ops {

// SiTU, quantised to int8 with a float32 scale for each row. All tensors are dense. An int32 `x` has both
// scales, and a bfloat16 one has neither, nor a bias. `group_index` counts each group's rows. Without it
// there is one group.
class DequantSituQuantK3 : public OpDef {
 public:
  explicit DequantSituQuantK3(const char* name) : OpDef(name) {
    const k3::Types fp32(2, ge::DT_FLOAT), int64(2, ge::DT_INT64), int8(2, ge::DT_INT8);
    k3::Declare(Input("x"), {ge::DT_INT32, ge::DT_BF16});    // [rows, 2 * width]
    k3::Declare(Input("weight_scale"), fp32, OPTIONAL);      // [groups, 2 * width]
    k3::Declare(Input("activation_scale"), fp32, OPTIONAL);  // [rows]
    k3::Declare(Input("bias"), fp32, OPTIONAL);              // [groups, 2 * width]
    k3::Declare(Input("group_index"), int64, OPTIONAL);      // [groups]
    k3::Declare(Output("y"), int8);                          // [rows, width]
    k3::Declare(Output("scale"), fp32);                      // [rows]
    Attr("beta").AttrType(REQUIRED).Float();
    Attr("linear_beta").AttrType(REQUIRED).Float();
    Attr("activate_left").AttrType(REQUIRED).Bool();
    SetInferShape(k3::InferShape).SetInferDataType(k3::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(DequantSituQuantK3);

}  // namespace ops
