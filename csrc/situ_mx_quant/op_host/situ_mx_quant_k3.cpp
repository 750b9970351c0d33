// SituMxQuant's definition, shape inference and tiling.
#include "common/host/situ_operator.h"
#include "situ_mx_quant/op_kernel/situ_mx_quant_tiling.h"

namespace k3 {
namespace {

constexpr size_t kDstType = kSituAttributes;

gert::Shape ShapeOfScales(int64_t rows, int64_t width) { return {rows, DivideUp(width, 2 * kMxBlock), 2}; }

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  const gert::Shape& x = *context->GetInputShape(0);
  if (!IsGateAndUp(x)) return ge::GRAPH_FAILED;
  *context->GetOutputShape(0) = gert::Shape({x.GetDim(0), x.GetDim(1) / 2});
  *context->GetOutputShape(1) = ShapeOfScales(x.GetDim(0), x.GetDim(1) / 2);
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  const bool isE5M2 = *context->GetAttrs()->GetInt(kDstType) == ge::DT_FLOAT8_E5M2;
  context->SetOutputDataType(0, isE5M2 ? ge::DT_FLOAT8_E5M2 : ge::DT_FLOAT8_E4M3FN);
  return context->SetOutputDataType(1, ge::DT_FLOAT8_E8M0);
}

bool ReadArguments(SituMxQuantTiling& tiling, const gert::TilingContext& context) {
  if (!ReadSitu(tiling.situ, context)) return false;
  const int64_t rows = tiling.situ.rows, width = tiling.situ.width,
                type = *context.GetAttrs()->GetInt(kDstType);
  K3_REQUIRE(type == context.GetOutputDesc(0)->GetDataType(), "dst_type: got %ld, expected the dtype of y",
             type);
  tiling.isE5M2 = type == ge::DT_FLOAT8_E5M2;
  return HasShape(context, 0, {rows, width}) && HasShape(context, 1, ShapeOfScales(rows, width));
}

ge::graphStatus Tile(gert::TilingContext* context) {
  SituMxQuantTiling& tiling = *context->GetTilingData<SituMxQuantTiling>();
  return ReadArguments(tiling, *context) ? ShareRows(*context, tiling.situ.rows) : ge::GRAPH_FAILED;
}

}  // namespace
}  // namespace k3

namespace ops {

// SiTU, quantised to MXFP8, on A5. All tensors are dense.
class SituMxQuantK3 : public OpDef {
 public:
  explicit SituMxQuantK3(const char* name) : OpDef(name) {
    const k3::Types bf16(2, ge::DT_BF16), e8m0(2, ge::DT_FLOAT8_E8M0);
    const k3::Types fp8 = {ge::DT_FLOAT8_E4M3FN, ge::DT_FLOAT8_E5M2};
    k3::Declare(Input("x"), bf16);         // [rows, 2 * width]
    k3::Declare(Output("y"), fp8);         // [rows, width]
    k3::Declare(Output("mxscale"), e8m0);  // [rows, ceil(width / 64), 2]
    Attr("beta").AttrType(REQUIRED).Float();
    Attr("linear_beta").AttrType(REQUIRED).Float();
    Attr("activate_left").AttrType(REQUIRED).Bool();
    Attr("dst_type").AttrType(REQUIRED).Int();  // the aclDataType of y: 35 for E5M2, or 36 for E4M3
    SetInferShape(k3::InferShape).SetInferDataType(k3::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend950");
  }
};

OP_ADD(SituMxQuantK3);

}  // namespace ops
