// AttnResFwd's definition, shape inference and tiling.
#include "common/host/attn_residual.h"

namespace k3 {
namespace attn_res {
namespace {

enum Input : size_t { kRunningSum, kBank, kNormWeight, kProjWeight, kOutWeight, kAddend, kSecondAddend };
enum Output : size_t { kOut, kTotal, kBankOut };
enum Attribute : size_t { kSizes, kBlocks, kWriteIndex, kEpsilon, kOutEpsilon };
enum Size : size_t { kTokens, kEntries, kWidth, kSizeCount };

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  for (Output output : {kOut, kTotal})
    *context->GetOutputShape(output) = *context->GetInputShape(kRunningSum);
  *context->GetOutputShape(kBankOut) = *context->GetInputShape(kBank);
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  for (Output output : {kOut, kTotal, kBankOut}) context->SetOutputDataType(output, ge::DT_BF16);
  return ge::GRAPH_SUCCESS;
}

bool ReadArguments(ResidualArguments& a, const gert::TilingContext& context) {
  const gert::RuntimeAttrs* attributes = context.GetAttrs();
  const int64_t* sizes = ListOf(attributes, kSizes, kSizeCount);
  K3_REQUIRE(AreSizes(sizes, kSizeCount), "sizes: expected T, the bank's entries and D, each from 1");
  if (!ReadResidualSizes(a, sizes[kTokens], sizes[kWidth], sizes[kEntries], *attributes->GetInt(kBlocks)))
    return false;
  const int64_t writeIndex = *attributes->GetInt(kWriteIndex), rows = sizes[kTokens] * a.width;
  K3_REQUIRE(writeIndex == -1 || (writeIndex >= a.blocks && writeIndex < a.bankEntries),
             "write_index: got %ld, expected -1 or an entry that takes no part", writeIndex);
  a.writeIndex = writeIndex;
  a.epsilon = *attributes->GetFloat(kEpsilon);
  a.outEpsilon = *attributes->GetFloat(kOutEpsilon);
  a.normalizes = ElementsOf(context, kOutWeight) >= 0;
  a.addends = (ElementsOf(context, kAddend) >= 0) + (ElementsOf(context, kSecondAddend) >= 0);
  return HasElements("running_sum", context.GetInputShape(kRunningSum), rows) &&
         HasElements("bank", context.GetInputShape(kBank), rows * a.bankEntries) &&
         HasElements("norm_weight", context.GetInputShape(kNormWeight), a.width) &&
         HasElements("proj_weight", context.GetInputShape(kProjWeight), a.width) &&
         HasElements("out_weight", context.GetOptionalInputShape(kOutWeight), a.normalizes * a.width) &&
         HasElements("addend", context.GetOptionalInputShape(kAddend), (a.addends > 0) * rows) &&
         HasElements("second_addend", context.GetOptionalInputShape(kSecondAddend), (a.addends > 1) * rows) &&
         HasElements("out", context.GetOutputShape(kOut), rows) &&
         HasElements("total", context.GetOutputShape(kTotal), rows);
}

ge::graphStatus Tile(gert::TilingContext* context) {
  ResidualArguments& a = *context->GetTilingData<ResidualArguments>();
  if (!ReadArguments(a, *context)) return ge::GRAPH_FAILED;
  const int64_t cores = platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv();
  context->GetWorkspaceSizes(1)[0] = 0;
  // No more cores than so many rounds of tokens need.
  return context->SetBlockDim(DivideUp(a.tokens, DivideUp(a.tokens, cores)));
}

}  // namespace
}  // namespace attn_res
}  // namespace k3

namespace ops {

// K3's attention residual. docs/source/moe-front.md gives the maths and the limits. All tensors are dense.
class AttnResFwdK3 : public OpDef {
 public:
  explicit AttnResFwdK3(const char* name) : OpDef(name) {
    const k3::Types bf16 = {ge::DT_BF16};
    k3::Declare(Input("running_sum"), bf16);  // [T, D]
    k3::Declare(Input("bank"), bf16);         // [T, entries, D]
    k3::Declare(Input("norm_weight"), bf16);
    k3::Declare(Input("proj_weight"), bf16);
    k3::Declare(Input("out_weight"), bf16, OPTIONAL);
    k3::Declare(Input("addend"), bf16, OPTIONAL);         // [T, D]
    k3::Declare(Input("second_addend"), bf16, OPTIONAL);  // [T, D], only with the first
    k3::Declare(Output("out"), bf16);                     // [T, D]
    k3::Declare(Output("total"), bf16);                   // [T, D]
    k3::Declare(Output("bank"), bf16);
    Attr("sizes").AttrType(REQUIRED).ListInt();  // T, entries, D
    Attr("blocks").AttrType(REQUIRED).Int();
    Attr("write_index").AttrType(REQUIRED).Int();
    Attr("epsilon").AttrType(REQUIRED).Float();
    Attr("out_epsilon").AttrType(REQUIRED).Float();
    SetInferShape(k3::attn_res::InferShape).SetInferDataType(k3::attn_res::InferDataType);
    AICore().SetTiling(k3::attn_res::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(AttnResFwdK3);

}  // namespace ops
