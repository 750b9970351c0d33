#include "common/host/kda_operator.h"

namespace k3 {
namespace kda {
namespace {

enum Size : size_t { kBatch, kTokens, kKeyHeads, kHeads, kValueDim, kSizeCount };
constexpr size_t kStrideCount = 3 * (kBeta + 1);

}  // namespace

Types FloatOrBf16(int bit) {
  Types types;
  for (int combination = 0; combination < kCombinations; ++combination)
    types.push_back(combination >> bit & 1 ? ge::DT_BF16 : ge::DT_FLOAT);
  return types;
}

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  const int64_t* sizes = ListOf(context->GetAttrs(), kSizes, kSizeCount);
  if (sizes == nullptr) return ge::GRAPH_FAILED;
  *context->GetOutputShape(0) = gert::Shape({sizes[kBatch], sizes[kTokens], sizes[kHeads], sizes[kValueDim]});
  *context->GetOutputShape(1) = *context->GetInputShape(kState);
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, context->GetInputDataType(kV));
  return context->SetOutputDataType(1, context->GetInputDataType(kState));
}

bool ReadArguments(KdaArguments& a, const gert::TilingContext& context) {
  const gert::RuntimeAttrs* attributes = context.GetAttrs();
  const int64_t* sizes = ListOf(attributes, kSizes, kSizeCount);
  const int64_t* strides = ListOf(attributes, kStrides, kStrideCount);
  K3_REQUIRE(AreSizes(sizes, kSizeCount), "sizes: expected B, T, H, HV and V, each from 1 to %ld", kMaxSize);
  K3_REQUIRE(strides != nullptr, "strides: expected three for each of q, k, v, gate and beta");
  const int64_t batch = sizes[kBatch], tokens = sizes[kTokens], heads = sizes[kHeads],
                valueDim = sizes[kValueDim];
  K3_REQUIRE(heads % sizes[kKeyHeads] == 0 && heads <= kMaxHeads,
             "HV: got %ld, expected a multiple of H up to %ld", heads, kMaxHeads);
  K3_REQUIRE(valueDim == 128 || valueDim == 256, "V: got %ld, expected 128 or 256", valueDim);

  a.heads = static_cast<int32_t>(heads);
  a.headGroup = static_cast<int32_t>(heads / sizes[kKeyHeads]);
  a.valueDim = static_cast<int32_t>(valueDim);
  a.l2Norm = *attributes->GetBool(kL2Norm);
  a.betaSigmoid = *attributes->GetBool(kBetaSigmoid);
  a.betaScale = *attributes->GetFloat(kBetaScale);
  a.scale = *attributes->GetFloat(kScale);

  const int64_t rows[] = {batch, tokens, heads};
  const int64_t dense[] = {tokens * heads * valueDim, heads * valueDim, valueDim};
  const auto read = [&](TokenLayout& layout, const char* name, Input input, const int64_t* shape,
                        int64_t width) {
    return ReadInputLayout(layout, name, context, input, shape, strides + 3 * input, width);
  };
  return read(a.q, "q", kQ, sizes, kKeyDim) && read(a.k, "k", kK, sizes, kKeyDim) &&
         read(a.v, "v", kV, rows, valueDim) && read(a.gate.layout, "gate", kGate, rows, kKeyDim) &&
         read(a.beta, "beta", kBeta, rows, 1) &&
         ReadLayout(a.out, "out", context.GetOutputShape(0)->GetStorageShape().GetShapeSize(), ge::DT_BF16,
                    rows, dense, valueDim) &&
         ReadPacking(a.packing, ElementsOf(context, kOffsets), batch, tokens) &&
         ReadGate(a.gate, *attributes->GetInt(kGateForm), *attributes->GetFloat(kLowerBound), heads,
                  ElementsOf(context, kALog), ElementsOf(context, kDtBias)) &&
         ReadPool(a.pool, "state", context, kState, kPool, heads, valueDim, kKeyDim);
}

}  // namespace kda
}  // namespace k3
