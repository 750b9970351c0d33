// SituAndMul's definition, shape inference and tiling.
#include "common/host/situ_operator.h"

namespace k3 {
namespace {

// With fewer results than this, one more core takes longer to start than it saves.
constexpr int64_t kResultsOfCore = 2048;

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  const gert::Shape& x = *context->GetInputShape(0);
  if (!IsGateAndUp(x)) return ge::GRAPH_FAILED;
  *context->GetOutputShape(0) = gert::Shape({x.GetDim(0), x.GetDim(1) / 2});
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  return context->SetOutputDataType(0, ge::DT_BF16);
}

ge::graphStatus Tile(gert::TilingContext* context) {
  SituArguments& situ = *context->GetTilingData<SituArguments>();
  if (!ReadSitu(situ, *context) || !HasShape(*context, 0, {situ.rows, situ.width})) return ge::GRAPH_FAILED;
  return ShareRows(*context, std::min(situ.rows, DivideUp(situ.rows * situ.width, kResultsOfCore)));
}

}  // namespace
}  // namespace k3

namespace ops {

// SiTU without quantisation. Both tensors are dense.
class SituAndMulK3 : public OpDef {
 public:
  explicit SituAndMulK3(const char* name) : OpDef(name) {
    k3::Declare(Input("x"), {ge::DT_BF16});   // [rows, 2 * width]
    k3::Declare(Output("y"), {ge::DT_BF16});  // [rows, width]
    Attr("beta").AttrType(REQUIRED).Float();
    Attr("linear_beta").AttrType(REQUIRED).Float();
    Attr("activate_left").AttrType(REQUIRED).Bool();
    SetInferShape(k3::InferShape).SetInferDataType(k3::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(SituAndMulK3);

}  // namespace ops
