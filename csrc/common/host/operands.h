// Host code that all operators share: declaring operands, and reading them back with checks.
#pragma once

#include <algorithm>
#include <vector>

#include "common/kda_arguments.h"
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"
#include "utils/log/asc_cpu_log.h"

// For functions that return whether all was well.
#define K3_REQUIRE(condition, ...)    \
  do {                                \
    if (!(condition)) {               \
      ASC_CPU_LOG_ERROR(__VA_ARGS__); \
      return false;                   \
    }                                 \
  } while (false)

namespace k3 {

using Types = std::vector<ge::DataType>;

// No size or stride is larger, so that a kernel's products of them stay within 64 bits.
constexpr int64_t kMaxSize = INT32_MAX;
constexpr int64_t kMaxHeads = 1024;
constexpr int64_t kMaxStride = int64_t{1} << 40;

// CANN compiles one kernel for each position in `types`, so all operands of an operator list as many.
// An output with an input's name is that input, updated in place.
inline void Declare(ops::OpParamDef& operand, const Types& types, ops::Option option = ops::REQUIRED) {
  operand.ParamType(option).DataType(types).FormatList({ge::FORMAT_ND});
}

inline ge::graphStatus Status(bool ok) { return ok ? ge::GRAPH_SUCCESS : ge::GRAPH_FAILED; }

inline int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A list attribute of exactly `count` values, or null.
inline const int64_t* ListOf(const gert::RuntimeAttrs* attributes, size_t index, size_t count) {
  const auto* list = attributes->GetListInt(index);
  return list != nullptr && list->GetSize() == count ? list->GetData() : nullptr;
}

inline bool AreSizes(const int64_t* sizes, size_t count) {
  return sizes != nullptr &&
         std::all_of(sizes, sizes + count, [](int64_t size) { return size >= 1 && size <= kMaxSize; });
}

// The elements of an optional input, or -1 if it is absent.
inline int64_t ElementsOf(const gert::TilingContext& context, size_t input) {
  const gert::StorageShape* shape = context.GetOptionalInputShape(input);
  return shape == nullptr ? -1 : shape->GetStorageShape().GetShapeSize();
}

// Whether `elements` of flat storage hold every entry of a view with three strided axes and a dense row.
inline bool Covers(int64_t elements, const int64_t* sizes, const int64_t* strides, int64_t width) {
  __int128 reach = width;
  for (size_t axis = 0; axis < 3; ++axis) {
    if (strides[axis] < 0 || strides[axis] > kMaxStride) return false;
    reach += static_cast<__int128>(sizes[axis] - 1) * strides[axis];
  }
  return reach <= elements;
}

// One transfer steps over rows with a gap of 32 bits.
inline bool IsRowStride(int64_t rows, int64_t stride, int64_t width, int64_t elementBytes) {
  return rows == 1 || (stride >= width && stride * elementBytes <= UINT32_MAX);
}

// `sizes` and `strides` are by batch, token and head.
inline bool ReadLayout(TokenLayout& layout, const char* name, int64_t elements, ge::DataType type,
                       const int64_t* sizes, const int64_t* strides, int64_t width) {
  layout = {strides[0], strides[1], strides[2], ge::GetSizeByDataType(type)};
  K3_REQUIRE(Covers(elements, sizes, strides, width), "%s: its sizes and strides leave its %ld elements",
             name, elements);
  K3_REQUIRE(IsRowStride(sizes[1], layout.token, width, layout.elementBytes),
             "%s: got a token stride of %ld, expected %ld elements to 4 GiB", name, layout.token, width);
  return true;
}

inline bool ReadInputLayout(TokenLayout& layout, const char* name, const gert::TilingContext& context,
                            size_t input, const int64_t* sizes, const int64_t* strides, int64_t width) {
  const int64_t elements = context.GetInputShape(input)->GetStorageShape().GetShapeSize();
  return ReadLayout(layout, name, elements, context.GetInputDesc(input)->GetDataType(), sizes, strides,
                    width);
}

// The attribute holds the slots, the strides by slot, head and row, and the null slot.
inline bool ReadPool(PoolArguments& pool, const char* name, const gert::TilingContext& context, size_t input,
                     size_t attribute, int64_t heads, int64_t rows, int64_t width) {
  const int64_t* values = ListOf(context.GetAttrs(), attribute, 5);
  K3_REQUIRE(AreSizes(values, 1), "%s: expected the slots, three strides and the null slot", name);
  const int64_t elementBytes = ge::GetSizeByDataType(context.GetOptionalInputDesc(input)->GetDataType());
  pool = {values[0], values[1], values[2], values[3], elementBytes, values[4]};
  const int64_t sizes[] = {pool.slots, heads, rows};
  const int64_t elements = ElementsOf(context, input);
  K3_REQUIRE(
      Covers(elements, sizes, values + 1, width) && IsRowStride(rows, pool.rowStride, width, elementBytes),
      "%s: its sizes and strides leave its %ld elements", name, elements);
  return true;
}

// An optional input with one value per sequence.
inline bool ReadPerSequence(int32_t& given, const char* name, const gert::TilingContext& context,
                            size_t input, const Packing& packing) {
  const int64_t elements = ElementsOf(context, input);
  K3_REQUIRE(elements < 0 || elements == packing.sequences, "%s: got %ld, expected %ld", name, elements,
             packing.sequences);
  given = elements >= 0;
  return true;
}

// From `first` on, the inputs are the slots, the resumes, the checkpoints and the checkpoints' slots.
inline bool ReadSlotInputs(SlotInputs& given, const gert::TilingContext& context, size_t first,
                           const Packing& packing) {
  K3_REQUIRE(ElementsOf(context, first + 2) == ElementsOf(context, first + 3),
             "expected a slot for each checkpoint");
  return ReadPerSequence(given.slots, "slots", context, first, packing) &&
         ReadPerSequence(given.resumes, "resumes", context, first + 1, packing) &&
         ReadPerSequence(given.checkpoints, "checkpoints", context, first + 2, packing);
}

inline bool ReadPacking(Packing& packing, int64_t offsets, int64_t batch, int64_t tokens) {
  K3_REQUIRE(offsets < 0 || (offsets >= 2 && batch == 1),
             "cu_seqlens: expected two or more, and a batch of 1");
  packing = {offsets < 0 ? batch : offsets - 1, tokens, offsets >= 0};
  return true;
}

// `aLog` and `bias` are counts of elements.
inline bool ReadGate(GateArguments& gate, int64_t form, float lowerBound, int64_t heads, int64_t aLog,
                     int64_t bias) {
  K3_REQUIRE(form >= kGateGiven && form <= kGateSoftplus, "gate_form: got %ld, expected 0, 1 or 2", form);
  K3_REQUIRE(form == kGateGiven || aLog == heads, "a_log: got %ld elements, expected %ld", aLog, heads);
  K3_REQUIRE(bias < 0 || bias == heads * kKeyDim, "dt_bias: got %ld elements, expected %ld", bias,
             heads * kKeyDim);
  K3_REQUIRE(form != kGateBounded || (lowerBound >= -5 && lowerBound < 0),
             "lower_bound: got %f, expected [-5, 0)", lowerBound);
  gate.form = static_cast<int32_t>(form);
  gate.hasBias = bias >= 0;
  gate.lowerBound = lowerBound;
  return true;
}

// A bound on the chunks of all sequences, whose offsets the host never reads.
inline int64_t MostChunks(const Packing& packing, int64_t chunk) {
  if (!packing.hasOffsets) return packing.sequences * DivideUp(packing.tokens, chunk);
  return std::min(packing.tokens, (packing.tokens + packing.sequences * (chunk - 1)) / chunk);
}

}  // namespace k3
