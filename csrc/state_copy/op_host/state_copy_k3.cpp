// StateCopy's definition, shape inference and tiling.
#include "common/host/operands.h"
#include "state_copy/op_kernel/state_copy_tiling.h"

namespace k3 {
namespace {

enum Input : size_t { kConv, kState, kTables, kOffsets, kRequests, kSources, kTargets, kDrafts, kCounts };
enum Attribute : size_t { kConvLayout, kStateLayout, kTableLayout, kInPlace, kNullSlot, kBlockSize };

// A strip of a conv state is whole lines of L2.
constexpr int64_t kLineBytes = 512;
constexpr int64_t kMaxConvRows = kStateCopyTileBytes / kLineBytes;

ge::graphStatus InferShape(gert::InferShapeContext* context) {
  *context->GetOutputShape(0) = *context->GetInputShape(kConv);
  *context->GetOutputShape(1) = *context->GetInputShape(kState);
  *context->GetOutputShape(2) = *context->GetInputShape(kCounts);
  return ge::GRAPH_SUCCESS;
}

ge::graphStatus InferDataType(gert::InferDataTypeContext* context) {
  context->SetOutputDataType(0, ge::DT_INT8);
  context->SetOutputDataType(1, ge::DT_INT8);
  return context->SetOutputDataType(2, ge::DT_INT32);
}

// `values` are two sizes, the bytes of an entry, and two strides.
bool ReadLayerLayout(LayerLayout& layout, const char* name, const int64_t* values, int64_t bytes) {
  K3_REQUIRE(AreSizes(values, 3), "%s: expected three sizes from 1 to %ld, and two strides", name, kMaxSize);
  const int64_t sizes[] = {values[0], values[1], 1}, strides[] = {values[3], values[4], 0};
  K3_REQUIRE(Covers(bytes, sizes, strides, values[2]), "%s: its sizes and strides leave its %ld bytes", name,
             bytes);
  layout = {strides[0], strides[1],
            bytes - (sizes[0] - 1) * strides[0] - (sizes[1] - 1) * strides[1] - values[2]};
  return true;
}

bool ReadLayouts(StateCopyTiling& t, const gert::TilingContext& context) {
  const int64_t* conv = ListOf(context.GetAttrs(), kConvLayout, 5);
  const int64_t* state = ListOf(context.GetAttrs(), kStateLayout, 5);
  const int64_t* table = ListOf(context.GetAttrs(), kTableLayout, 5);
  if (!ReadLayerLayout(t.conv, "conv_layout", conv, ElementsOf(context, kConv)) ||
      !ReadLayerLayout(t.state, "state_layout", state, ElementsOf(context, kState)) ||
      !ReadLayerLayout(t.table, "table_layout", table, ElementsOf(context, kTables) * sizeof(int32_t))) {
    return false;
  }
  K3_REQUIRE(conv[1] <= kMaxConvRows && IsRowStride(conv[1], conv[4], conv[2], 1),
             "conv_layout: expected up to %ld rows, from their own length to 4 GiB apart", kMaxConvRows);
  K3_REQUIRE(state[0] == conv[0] && (state[1] == 1 || state[4] == state[2]),
             "state_layout: expected %ld dense slots", conv[0]);
  K3_REQUIRE(table[2] == sizeof(int32_t), "table_layout: expected entries of 4 bytes");
  t.slots = conv[0];
  t.convRows = conv[1];
  t.convRowBytes = conv[2];
  t.stateBytes = state[1] * state[2];
  t.tableRows = table[0];
  t.columns = table[1];
  return true;
}

bool ReadArguments(StateCopyTiling& t, const gert::TilingContext& context) {
  if (!ReadLayouts(t, context)) return false;
  t.layers = ElementsOf(context, kOffsets) / 3;
  K3_REQUIRE(AreSizes(&t.layers, 1) && ElementsOf(context, kOffsets) == 3 * t.layers,
             "offsets: expected three for each layer");
  for (const Input input : {kSources, kTargets, kDrafts, kCounts}) {
    K3_REQUIRE(ElementsOf(context, input) == t.tableRows, "expected %ld sources, targets, drafts and counts",
               t.tableRows);
  }
  t.requests = ElementsOf(context, kRequests);
  t.requestsAreInt64 = context.GetInputDesc(kRequests)->GetDataType() == ge::DT_INT64;
  t.inPlace = *context.GetAttrs()->GetBool(kInPlace);
  t.nullSlot = *context.GetAttrs()->GetInt(kNullSlot);
  t.blockSize = *context.GetAttrs()->GetInt(kBlockSize);
  K3_REQUIRE(t.blockSize >= 0, "block_size: got %ld, expected 0 or more", t.blockSize);
  return true;
}

ge::graphStatus Tile(gert::TilingContext* context) {
  StateCopyTiling& t = *context->GetTilingData<StateCopyTiling>();
  if (!ReadArguments(t, *context)) return ge::GRAPH_FAILED;
  t.stripBytes = kMaxConvRows / t.convRows * kLineBytes;
  const int64_t tiles =
      t.layers * (DivideUp(t.stateBytes, kStateCopyTileBytes) + DivideUp(t.convRowBytes, t.stripBytes));
  const int64_t cores = platform_ascendc::PlatformAscendC(context->GetPlatformInfo()).GetCoreNumAiv();
  context->GetWorkspaceSizes(1)[0] = 0;
  return context->SetBlockDim(std::min(cores, tiles));
}

}  // namespace
}  // namespace k3

namespace ops {

// Moves requests' conv and recurrent states between the columns of their block tables, in all layers.
//
// `conv`, `state` and `tables` each reach from the first byte of any layer's tensor to the last. `offsets`
// says at which byte of each a layer's tensor starts, and a layer that would leave one of them is skipped. A
// layout holds two sizes, the bytes of an entry, and the two strides in bytes.
//
// With a `block_size` above 0, `targets` holds the computed tokens and `drafts` the accepted ones, and the
// move saves the state at the last block end. Where that is in the source column, `counts` is set to 1. It
// must then be another tensor than `drafts`. Otherwise it is only a placeholder.
class StateCopyK3 : public OpDef {
 public:
  explicit StateCopyK3(const char* name) : OpDef(name) {
    const k3::Types bytes(2, ge::DT_INT8), int32(2, ge::DT_INT32), int64(2, ge::DT_INT64);
    k3::Declare(Input("conv"), bytes);
    k3::Declare(Input("state"), bytes);
    k3::Declare(Input("tables"), int32);
    k3::Declare(Input("offsets"), int64);                          // [layers, 3]
    k3::Declare(Input("requests"), {ge::DT_INT32, ge::DT_INT64});  // [N]
    k3::Declare(Input("sources"), int32);                          // [R]
    k3::Declare(Input("targets"), int32);                          // [R]
    k3::Declare(Input("drafts"), int32);                           // [R]
    k3::Declare(Input("counts"), int32);                           // [R]
    k3::Declare(Output("conv"), bytes);
    k3::Declare(Output("state"), bytes);
    k3::Declare(Output("counts"), int32);
    Attr("conv_layout").AttrType(REQUIRED).ListInt();   // slots and rows
    Attr("state_layout").AttrType(REQUIRED).ListInt();  // slots and heads
    Attr("table_layout").AttrType(REQUIRED).ListInt();  // R and columns
    Attr("in_place").AttrType(REQUIRED).Bool();
    Attr("null_slot").AttrType(REQUIRED).Int();
    Attr("block_size").AttrType(REQUIRED).Int();
    SetInferShape(k3::InferShape).SetInferDataType(k3::InferDataType);
    AICore().SetTiling(k3::Tile).AddConfig("ascend910_93").AddConfig("ascend950");
  }
};

OP_ADD(StateCopyK3);

}  // namespace ops
