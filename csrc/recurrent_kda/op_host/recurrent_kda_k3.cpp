// RecurrentKda's definition and tiling.
#include "common/host/kda_operator.h"
#include "recurrent_kda/op_kernel/recurrent_kda_tiling.h"

namespace k3 {
namespace {

bool ReadSlots(RecurrentKdaTiling& tiling, const gert::TilingContext& context) {
  const Packing& packing = tiling.kda.packing;
  const gert::StorageShape* slots = context.GetOptionalInputShape(kda::kSlots);
  K3_REQUIRE(slots != nullptr && packing.hasOffsets, "slots and cu_seqlens are required");
  const gert::Shape& shape = slots->GetStorageShape();
  tiling.slotColumns = shape.GetDimNum() == 2 ? shape.GetDim(1) : 0;
  const int64_t needed = tiling.slotColumns ? packing.sequences * tiling.slotColumns : packing.tokens;
  K3_REQUIRE(shape.GetShapeSize() >= needed, "slots: got %ld, expected %ld", shape.GetShapeSize(), needed);
  return ReadPerSequence(tiling.hasAccepted, "accepted", context, kda::kPerSequence, packing);
}

ge::graphStatus Tile(gert::TilingContext* context) {
  RecurrentKdaTiling& tiling = *context->GetTilingData<RecurrentKdaTiling>();
  if (!kda::ReadArguments(tiling.kda, *context) || !ReadSlots(tiling, *context)) return ge::GRAPH_FAILED;

  // Small tasks spread evenly, but each activates its tokens again, which costs about half a tile.
  const int64_t cores = platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv();
  const int64_t rows = tiling.kda.packing.sequences * tiling.kda.heads * tiling.kda.valueDim;
  const auto busiest = [&](int64_t taskRows) {
    return DivideUp(rows / taskRows, cores) * (taskRows + kRecurrentTileRows / 2);
  };
  tiling.taskRows = kRecurrentMaxRows;
  for (uint32_t taskRows = kRecurrentMaxRows / 2; taskRows >= kRecurrentTileRows; taskRows /= 2) {
    if (busiest(taskRows) < busiest(tiling.taskRows)) tiling.taskRows = taskRows;
  }
  context->GetWorkspaceSizes(1)[0] = 0;
  return context->SetBlockDim(std::min(cores, rows / tiling.taskRows));
}

}  // namespace
}  // namespace k3

namespace ops {

// KDA token by token. `cu_seqlens` and `slots`, [T] or [N, steps], must be given. kda_operator.h describes
// the other operands.
class RecurrentKdaK3 : public OpDef {
 public:
  explicit RecurrentKdaK3(const char* name) : OpDef(name) {
    const k3::Types bf16 = k3::kda::Always(ge::DT_BF16), fp32 = k3::kda::Always(ge::DT_FLOAT);
    const k3::Types int32 = k3::kda::Always(ge::DT_INT32), states = k3::kda::FloatOrBf16(2);
    k3::Declare(Input("q"), bf16);
    k3::Declare(Input("k"), bf16);
    k3::Declare(Input("v"), bf16);
    k3::Declare(Input("gate"), k3::kda::FloatOrBf16(0));
    k3::Declare(Input("beta"), k3::kda::FloatOrBf16(1));
    k3::Declare(Input("state"), states);
    k3::Declare(Input("a_log"), fp32, OPTIONAL);
    k3::Declare(Input("dt_bias"), fp32, OPTIONAL);
    k3::Declare(Input("cu_seqlens"), int32, OPTIONAL);
    k3::Declare(Input("slots"), int32, OPTIONAL);
    k3::Declare(Input("accepted"), int32, OPTIONAL);
    k3::Declare(Output("out"), bf16);  // [B, T, HV, V]
    k3::Declare(Output("state"), states);
    Attr("sizes").AttrType(REQUIRED).ListInt();
    Attr("strides").AttrType(REQUIRED).ListInt();
    Attr("pool").AttrType(REQUIRED).ListInt();
    Attr("gate_form").AttrType(REQUIRED).Int();
    Attr("lower_bound").AttrType(REQUIRED).Float();
    Attr("scale").AttrType(REQUIRED).Float();
    Attr("l2_norm").AttrType(REQUIRED).Bool();
    Attr("beta_sigmoid").AttrType(REQUIRED).Bool();
    Attr("beta_scale").AttrType(REQUIRED).Float();
    SetInferShape(k3::kda::InferShape).SetInferDataType(k3::kda::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(RecurrentKdaK3);

}  // namespace ops
