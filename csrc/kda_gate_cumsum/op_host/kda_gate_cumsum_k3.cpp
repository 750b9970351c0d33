// KdaGateCumsum's definition, shape inference and tiling.
#include "common/host/operands.h"
#include "kda_gate_cumsum/op_kernel/kda_gate_cumsum_tiling.h"

namespace k3 {
namespace {

enum Input : size_t { kX, kALog, kDtBias, kOffsets };
enum Attribute : size_t { kSizes, kStrides, kGateForm, kLowerBound, kChunkSize };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  const int64_t* sizes = ListOf(context->GetAttrs(), kSizes, 3);
  if (sizes == nullptr) return ge::GRAPH_FAILED;
  *context->GetOutputShape(0) = gert::Shape({sizes[0] * sizes[1] * sizes[2] * kKeyDim});
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  return context->SetOutputDataType(0, ge::DT_FLOAT);
}

bool ReadArguments(KdaGateCumsumTiling& tiling, const gert::TilingContext& context) {
  const gert::RuntimeAttrs* attributes = context.GetAttrs();
  const int64_t* sizes = ListOf(attributes, kSizes, 3);
  const int64_t* strides = ListOf(attributes, kStrides, 6);
  const int64_t chunkSize = *attributes->GetInt(kChunkSize);
  K3_REQUIRE(AreSizes(sizes, 3), "sizes: expected B, T and HV, each from 1 to %ld", kMaxSize);
  K3_REQUIRE(strides != nullptr, "strides: expected three for each of x and out");
  K3_REQUIRE(chunkSize == 32 || chunkSize == 64 || chunkSize == 128,
             "chunk_size: got %ld, expected 32, 64 or 128", chunkSize);
  tiling.heads = static_cast<int32_t>(sizes[2]);
  tiling.chunkSize = static_cast<int32_t>(chunkSize);
  const int64_t outElements = context.GetOutputShape(0)->GetStorageShape().GetShapeSize();
  return ReadInputLayout(tiling.gate.layout, "x", context, kX, sizes, strides, kKeyDim) &&
         ReadLayout(tiling.out, "out", outElements, ge::DT_FLOAT, sizes, strides + 3, kKeyDim) &&
         ReadPacking(tiling.packing, ElementsOf(context, kOffsets), sizes[0], sizes[1]) &&
         ReadGate(tiling.gate, *attributes->GetInt(kGateForm), *attributes->GetFloat(kLowerBound),
                  tiling.heads, ElementsOf(context, kALog), ElementsOf(context, kDtBias));
}

ge::graphStatus Tile(gert::TilingContext* context) {
  KdaGateCumsumTiling& tiling = *context->GetTilingData<KdaGateCumsumTiling>();
  if (!ReadArguments(tiling, *context)) return ge::GRAPH_FAILED;
  const int64_t cores = platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv();
  context->GetWorkspaceSizes(1)[0] = 0;
  return context->SetBlockDim(std::min(cores, MostChunks(tiling.packing, tiling.chunkSize) * tiling.heads));
}

}  // namespace
}  // namespace k3

namespace ops {

// The running log decay of each chunk, in base 2. `x` and `out` are flat storage, and `out` has no gaps.
class KdaGateCumsumK3 : public OpDef {
 public:
  explicit KdaGateCumsumK3(const char* name) : OpDef(name) {
    const k3::Types fp32(2, ge::DT_FLOAT), int32(2, ge::DT_INT32);
    k3::Declare(Input("x"), {ge::DT_FLOAT, ge::DT_BF16});
    k3::Declare(Input("a_log"), fp32, OPTIONAL);
    k3::Declare(Input("dt_bias"), fp32, OPTIONAL);
    k3::Declare(Input("cu_seqlens"), int32, OPTIONAL);
    k3::Declare(Output("out"), fp32);
    Attr("sizes").AttrType(REQUIRED).ListInt();    // B, T, HV
    Attr("strides").AttrType(REQUIRED).ListInt();  // by batch, token and head, for x and then for out
    Attr("gate_form").AttrType(REQUIRED).Int();    // 0 given, 1 bounded, 2 softplus
    Attr("lower_bound").AttrType(REQUIRED).Float();
    Attr("chunk_size").AttrType(REQUIRED).Int();
    SetInferShape(k3::InferShape).SetInferDataType(k3::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(KdaGateCumsumK3);

}  // namespace ops
