// A5's register API. An enumerator that is missing here is a mode that the twin does not run.
#pragma once

#include "ascendc/reductions.h"
#include "ascendc/selection.h"
#include "twin/registers.h"

namespace twin {

template <typename T>
inline const void* PointerIn(const T& argument) {
  static_assert(std::is_pointer_v<T> || std::is_arithmetic_v<T> || std::is_same_v<T, Half> ||
                    std::is_same_v<T, BFloat16>,
                "a vector function takes only pointers and numbers");
  if constexpr (std::is_pointer_v<T>) return (const void*)argument;
  return nullptr;
}

}  // namespace twin

template <auto funcPtr, typename... Args>
inline void asc_vf_call(Args&&... args) {
  const twin::Call call("asc_vf_call");
  twin::BeginFunction(call, {twin::PointerIn(args)...});
  funcPtr(args...);
  twin::EndFunction(call);
}

namespace AscendC {

template <int8_t startBit, int8_t endBit>
inline void SetCtrlSpr(int64_t value) {
  static_assert(startBit == 60 && endBit == 60, "the twin has only the bit that overrides a cast's SatMode");
  const twin::Call call("SetCtrlSpr");
  twin::RequireRange(call, "value", value, 0, 1);
  twin::LetCastsSaturate(call, value == 0);
}

template <int8_t startBit, int8_t endBit>
inline void ResetCtrlSpr() {
  SetCtrlSpr<startBit, endBit>(1);
}

namespace Reg {

using ReduceType = AscendC::ReduceType;
enum class RegLayout { UNKNOWN = -1, ZERO, ONE };
enum class SatMode { UNKNOWN = -1, NO_SAT, SAT };
enum class MaskMergeMode { UNKNOWN, MERGING, ZEROING };
enum class MaskPattern { ALL, VL1, VL2, VL3, VL4, VL8, VL16, VL32, VL64, VL128 };
enum class LoadDist {
  DIST_NORM,
  DIST_BRC_B32,
  DIST_E2B_B32,
  DIST_UNPACK_B16,
  DIST_BRC_B16,
  DIST_BLK,
  DIST_DINTLV_B32
};
enum class DataCopyMode { DATA_BLOCK_COPY };
enum class StoreDist { DIST_NORM, DIST_FIRST_ELEMENT_B32, DIST_PACK4_B32, DIST_PACK_B32, DIST_INTLV_B32 };
enum class MaskDist { DIST_NORM };
enum class PostLiteral { POST_MODE_NORMAL, POST_MODE_UPDATE };
enum class HighLowPart { LOWEST };
enum class IndexOrder { INCREASE_ORDER, DECREASE_ORDER };
enum class PairReduce { SUM };
// In the order of twin::Accesses.
enum class MemType { VEC_LOAD, VEC_STORE, VEC_ALL };

struct DefaultType {};

struct CastTrait {
  RegLayout layoutMode = RegLayout::UNKNOWN;
  SatMode satMode = SatMode::UNKNOWN;
  MaskMergeMode mrgMode = MaskMergeMode::UNKNOWN;
  RoundMode roundMode = RoundMode::UNKNOWN;
};

template <typename T>
struct RegTensor : twin::Register {
  using ActualT = T;
  RegTensor() {}
};

using MaskReg = twin::Mask;

// The type of U's elements, which T may repeat.
template <typename T, typename U, MaskMergeMode mode = MaskMergeMode::ZEROING>
constexpr twin::DType TwinType() {
  static_assert(std::is_same_v<T, DefaultType> || std::is_same_v<T, typename U::ActualT>,
                "T is not the register's type");
  static_assert(mode == MaskMergeMode::ZEROING, "this call has only the mode ZEROING");
  return twin::TypeOf<typename U::ActualT>();
}

template <typename T, MaskPattern mode = MaskPattern::ALL>
inline MaskReg CreateMask() {
  constexpr uint32_t kLanes[] = {256, 1, 2, 3, 4, 8, 16, 32, 64, 128};
  return twin::FirstLanes("CreateMask", twin::TypeOf<T>(), kLanes[static_cast<int>(mode)]);
}

template <typename T>
inline MaskReg UpdateMask(uint32_t& scalarValue) {
  constexpr uint32_t kLanes = sizeof(twin::Register::bytes) / sizeof(T);
  const MaskReg mask = twin::FirstLanes("UpdateMask", twin::TypeOf<T>(), scalarValue);
  scalarValue -= scalarValue < kLanes ? scalarValue : kLanes;
  return mask;
}

template <MemType src, MemType dst>
inline void LocalMemBar() {
  static_assert((src == MemType::VEC_ALL) == (dst == MemType::VEC_ALL) &&
                    (src != MemType::VEC_LOAD || dst != MemType::VEC_LOAD),
                "there is no such barrier");
  twin::Barrier("LocalMemBar", static_cast<twin::Accesses>(src), static_cast<twin::Accesses>(dst));
}

template <typename T = DefaultType, LoadDist dist = LoadDist::DIST_NORM, typename U>
inline void LoadAlign(U& dstReg, __ubuf__ T* srcAddr) {
  static_assert(dist != LoadDist::DIST_DINTLV_B32, "this mode loads two registers");
  constexpr twin::Layout kLayouts[] = {twin::Layout::kDense,       twin::Layout::kOne,
                                       twin::Layout::kOnePerBlock, twin::Layout::kLowHalves,
                                       twin::Layout::kOneHalf,     twin::Layout::kOneBlock};
  twin::LoadRegister("LoadAlign", kLayouts[static_cast<int>(dist)], TwinType<T, U>(), (T*)srcAddr, dstReg,
                     nullptr);
}

template <typename T = DefaultType, LoadDist dist, typename U>
inline void LoadAlign(U& dstReg0, U& dstReg1, __ubuf__ T* srcAddr) {
  static_assert(dist == LoadDist::DIST_DINTLV_B32, "this mode loads one register");
  twin::LoadRegister("LoadAlign", twin::Layout::kAlternating, TwinType<T, U>(), (T*)srcAddr, dstReg0,
                     &dstReg1);
}

template <typename T = DefaultType, DataCopyMode dataMode, typename U>
inline void LoadAlign(U& dstReg, __ubuf__ T* srcAddr, uint32_t dataBlockStride, MaskReg& mask) {
  twin::LoadBlocks("LoadAlign", TwinType<T, U>(), (T*)srcAddr, dataBlockStride, dstReg, mask);
}

template <typename T = DefaultType, StoreDist dist = StoreDist::DIST_NORM, typename U>
inline void StoreAlign(__ubuf__ T* dstAddr, U& srcReg, MaskReg& mask) {
  static_assert(dist != StoreDist::DIST_INTLV_B32, "this mode stores two registers");
  constexpr twin::Layout kLayouts[] = {twin::Layout::kDense, twin::Layout::kOne, twin::Layout::kLowBytes,
                                       twin::Layout::kLowHalves};
  twin::StoreRegister("StoreAlign", kLayouts[static_cast<int>(dist)], TwinType<T, U>(), (T*)dstAddr, srcReg,
                      nullptr, mask);
}

template <typename T = DefaultType, StoreDist dist, typename U>
inline void StoreAlign(__ubuf__ T* dstAddr, U& srcReg0, U& srcReg1, MaskReg& mask) {
  static_assert(dist == StoreDist::DIST_INTLV_B32, "this mode stores one register");
  twin::StoreRegister("StoreAlign", twin::Layout::kAlternating, TwinType<T, U>(), (T*)dstAddr, srcReg0,
                      &srcReg1, mask);
}

template <typename T = DefaultType, DataCopyMode dataMode, typename U>
inline void StoreAlign(__ubuf__ T* dstAddr, U& srcReg, uint32_t dataBlockStride, MaskReg& mask) {
  twin::StoreBlocks("StoreAlign", TwinType<T, U>(), (T*)dstAddr, dataBlockStride, srcReg, mask);
}

template <typename T, MaskDist dist = MaskDist::DIST_NORM>
inline void LoadAlign(MaskReg& mask, __ubuf__ T* srcAddr) {
  twin::LoadMask("LoadAlign", (T*)srcAddr, mask);
}

// These move the pointer on after the access.
template <PostLiteral postMode, typename T>
inline __ubuf__ T* TwinAdvance(__ubuf__ T*& address, int32_t stride) {
  static_assert(postMode == PostLiteral::POST_MODE_UPDATE, "this form has only the mode POST_MODE_UPDATE");
  return (address += stride) - stride;
}

template <typename T = DefaultType, PostLiteral postMode, LoadDist dist = LoadDist::DIST_NORM, typename U>
inline void LoadAlign(RegTensor<U>& dstReg, __ubuf__ T*& srcAddr, int32_t postUpdateStride) {
  LoadAlign<T, dist>(dstReg, TwinAdvance<postMode>(srcAddr, postUpdateStride));
}

template <typename T = DefaultType, PostLiteral postMode, LoadDist dist, typename U>
inline void LoadAlign(U& dstReg0, U& dstReg1, __ubuf__ T*& srcAddr, int32_t postUpdateStride) {
  LoadAlign<T, dist>(dstReg0, dstReg1, TwinAdvance<postMode>(srcAddr, postUpdateStride));
}

template <typename T, PostLiteral postMode, MaskDist dist = MaskDist::DIST_NORM>
inline void LoadAlign(MaskReg& mask, __ubuf__ T*& srcAddr, int32_t offset) {
  LoadAlign<T, dist>(mask, TwinAdvance<postMode>(srcAddr, offset));
}

template <typename T = DefaultType, PostLiteral postMode, StoreDist dist = StoreDist::DIST_NORM, typename U>
inline void StoreAlign(__ubuf__ T*& dstAddr, U& srcReg, int32_t postUpdateStride, MaskReg& mask) {
  StoreAlign<T, dist>(TwinAdvance<postMode>(dstAddr, postUpdateStride), srcReg, mask);
}

// In the mode MERGING, lanes outside the mask keep their values. That takes a second instruction.
template <MaskMergeMode mode, typename U, typename Compute>
inline void TwinMerge(const char* name, U& dstReg, MaskReg& mask, Compute compute) {
  if constexpr (mode == MaskMergeMode::MERGING) {
    U result;
    compute(result);
    twin::Select(name, twin::TypeOf<typename U::ActualT>(), dstReg, result, dstReg, mask);
  } else {
    compute(dstReg);
  }
}

#define TWIN_MERGING(Name, op)                                                                              \
  template <typename T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, typename U>              \
  inline void Name(U& dstReg, U& srcReg0, U& srcReg1, MaskReg& mask) {                                      \
    TwinMerge<mode>(#Name, dstReg, mask, [&](U& result) {                                                   \
      twin::Elementwise(#Name, twin::VectorOp::op, TwinType<T, U>(), result, &srcReg0, &srcReg1, 0, &mask); \
    });                                                                                                     \
  }

#define TWIN_UNARY(Name, op)                                                                          \
  template <typename T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, typename U>        \
  inline void Name(U& dstReg, U& srcReg, MaskReg& mask) {                                             \
    twin::Elementwise(#Name, twin::VectorOp::op, TwinType<T, U, mode>(), dstReg, &srcReg, nullptr, 0, \
                      &mask);                                                                         \
  }

#define TWIN_BINARY(Name, op)                                                                           \
  template <typename T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, typename U>          \
  inline void Name(U& dstReg, U& srcReg0, U& srcReg1, MaskReg& mask) {                                  \
    twin::Elementwise(#Name, twin::VectorOp::op, TwinType<T, U, mode>(), dstReg, &srcReg0, &srcReg1, 0, \
                      &mask);                                                                           \
  }

#define TWIN_WITH_SCALAR(Name, op)                                                                         \
  template <typename T = DefaultType, typename U, MaskMergeMode mode = MaskMergeMode::ZEROING, typename S> \
  inline void Name(S& dstReg, S& srcReg, U scalarValue, MaskReg& mask) {                                   \
    twin::Elementwise(#Name, twin::VectorOp::op, TwinType<T, S, mode>(), dstReg, &srcReg, nullptr,         \
                      scalarValue, &mask);                                                                 \
  }

TWIN_UNARY(Abs, kAbs)
TWIN_UNARY(Exp, kExp)
TWIN_UNARY(Ln, kLn)
TWIN_UNARY(Sqrt, kSqrt)
TWIN_UNARY(Relu, kRelu)
TWIN_MERGING(Add, kAdd)
TWIN_MERGING(Max, kMax)
TWIN_MERGING(Min, kMin)
TWIN_BINARY(Sub, kSub)
TWIN_BINARY(Mul, kMul)
TWIN_BINARY(Div, kDiv)
TWIN_BINARY(Or, kOr)
TWIN_BINARY(MulAddDst, kMulAddDst)
TWIN_BINARY(MulDstAdd, kFusedMulAdd)
TWIN_WITH_SCALAR(Adds, kAdd)
TWIN_WITH_SCALAR(Muls, kMul)
TWIN_WITH_SCALAR(Maxs, kMax)
TWIN_WITH_SCALAR(Mins, kMin)
TWIN_WITH_SCALAR(Axpy, kMulAddDst)
TWIN_WITH_SCALAR(ShiftRights, kShiftRight)

#undef TWIN_MERGING
#undef TWIN_UNARY
#undef TWIN_BINARY
#undef TWIN_WITH_SCALAR

template <typename T = DefaultType, typename U = DefaultType, RegLayout layout = RegLayout::ZERO,
          MaskMergeMode mode = MaskMergeMode::ZEROING, typename S, typename V>
inline void ExpSub(S& dstReg, V& srcReg0, V& srcReg1, MaskReg& mask) {
  static_assert(TwinType<T, S, mode>() == twin::DType::kFloat, "the result is float");
  static_assert(layout == RegLayout::ZERO, "the twin runs ExpSub only with the layout ZERO");
  twin::Elementwise("ExpSub", twin::VectorOp::kExp, TwinType<U, V>(), dstReg, &srcReg0, &srcReg1, 0, &mask);
}

template <typename T = DefaultType, typename U, typename S>
inline void Duplicate(S& dstReg, U scalarValue) {
  twin::Elementwise("Duplicate", twin::VectorOp::kFill, TwinType<T, S>(), dstReg, nullptr, nullptr,
                    scalarValue, nullptr);
}

template <typename T = DefaultType, MaskMergeMode mode = MaskMergeMode::ZEROING, typename U, typename S>
  requires(!std::is_same_v<U, S>)
inline void Duplicate(S& dstReg, U scalarValue, MaskReg& mask) {
  TwinMerge<mode>("Duplicate", dstReg, mask, [&](S& result) {
    twin::Elementwise("Duplicate", twin::VectorOp::kFill, TwinType<T, S>(), result, nullptr, nullptr,
                      scalarValue, &mask);
  });
}

// Repeats the first lane of `srcReg`.
template <typename T = DefaultType, HighLowPart pos = HighLowPart::LOWEST,
          MaskMergeMode mode = MaskMergeMode::ZEROING, typename S>
inline void Duplicate(S& dstReg, S& srcReg, MaskReg& mask) {
  TwinMerge<mode>("Duplicate", dstReg, mask, [&](S& result) {
    twin::Elementwise("Duplicate", twin::VectorOp::kFill, TwinType<T, S>(), result, &srcReg, nullptr, 0,
                      &mask);
  });
}

template <typename T = DefaultType, IndexOrder order = IndexOrder::INCREASE_ORDER, typename U, typename S>
inline void Arange(S& dstReg, U scalarValue) {
  twin::Enumerate("Arange", TwinType<T, S>(), dstReg, scalarValue, order == IndexOrder::DECREASE_ORDER);
}

template <typename T = DefaultType, RoundMode roundMode = RoundMode::CAST_NONE,
          MaskMergeMode mode = MaskMergeMode::ZEROING, typename S>
inline void Truncate(S& dstReg, S& srcReg, MaskReg& mask) {
  static_assert(roundMode >= RoundMode::CAST_RINT && roundMode <= RoundMode::CAST_TRUNC,
                "Truncate has no such mode");
  twin::Truncate("Truncate", static_cast<twin::Rounding>(roundMode), TwinType<T, S, mode>(), dstReg, srcReg,
                 mask);
}

template <typename T = DefaultType, CMPMODE mode = CMPMODE::EQ, typename U>
inline void Compare(MaskReg& dst, U& srcReg0, U& srcReg1, MaskReg& mask) {
  twin::Compare("Compare", static_cast<twin::Comparison>(mode), TwinType<T, U>(), dst, srcReg0, &srcReg1, 0,
                mask);
}

template <typename T = DefaultType, CMPMODE mode = CMPMODE::EQ, typename U, typename S>
inline void Compares(MaskReg& dst, U& srcReg, S scalarValue, MaskReg& mask) {
  twin::Compare("Compares", static_cast<twin::Comparison>(mode), TwinType<T, U>(), dst, srcReg, nullptr,
                scalarValue, mask);
}

template <typename T = DefaultType, typename U>
inline void Select(U& dstReg, U& srcReg0, U& srcReg1, MaskReg& mask) {
  twin::Select("Select", TwinType<T, U>(), dstReg, srcReg0, srcReg1, mask);
}

template <typename T = DefaultType, typename U = DefaultType, const CastTrait& trait, typename S, typename V>
inline void Cast(S& dstReg, V& srcReg, MaskReg& mask) {
  constexpr twin::DType kTo = TwinType<T, S, trait.mrgMode>(), kFrom = TwinType<U, V>();
  static_assert((twin::SizeOf(kTo) == twin::SizeOf(kFrom)) == (trait.layoutMode == RegLayout::UNKNOWN),
                "a cast has a layout if, and only if, it changes the width");
  static_assert(
      trait.layoutMode != RegLayout::ONE || (kFrom == twin::DType::kFloat && twin::SizeOf(kTo) == 2),
      "the twin has the layout ONE only from float to 16 bits");
  const auto rounding = trait.roundMode == RoundMode::UNKNOWN ? RoundMode::CAST_NONE : trait.roundMode;
  twin::Convert("Cast", static_cast<twin::Rounding>(rounding), trait.satMode == SatMode::SAT, kTo, kFrom,
                dstReg, srcReg, mask, trait.layoutMode == RegLayout::ONE);
}

template <ReduceType type = ReduceType::SUM, typename T = DefaultType, typename U = DefaultType,
          MaskMergeMode mode = MaskMergeMode::ZEROING, typename S, typename V>
inline void Reduce(S& dstReg, V srcReg, MaskReg mask) {
  static_assert(TwinType<T, S, mode>() == TwinType<U, V>(), "the twin has no sum into a wider type");
  twin::Reduce("Reduce", twin::OpOf(type), twin::Group::kRepeat, TwinType<U, V>(), dstReg, srcReg, mask);
}

template <ReduceType type = ReduceType::SUM, typename T = DefaultType,
          MaskMergeMode mode = MaskMergeMode::ZEROING, typename U>
inline void ReduceDataBlock(U& dstReg, U srcReg, MaskReg mask) {
  twin::Reduce("ReduceDataBlock", twin::OpOf(type), twin::Group::kBlock, TwinType<T, U, mode>(), dstReg,
               srcReg, mask);
}

template <PairReduce type = PairReduce::SUM, typename T = DefaultType,
          MaskMergeMode mode = MaskMergeMode::ZEROING, typename U>
inline void PairReduceElem(U& dstReg, U srcReg, MaskReg mask) {
  twin::Reduce("PairReduceElem", twin::VectorOp::kAdd, twin::Group::kPair, TwinType<T, U, mode>(), dstReg,
               srcReg, mask);
}

template <typename T = DefaultType, typename U>
inline void Interleave(U& dstReg0, U& dstReg1, U& srcReg0, U& srcReg1) {
  twin::Shuffle("Interleave", true, TwinType<T, U>(), dstReg0, dstReg1, srcReg0, srcReg1);
}

template <typename T = DefaultType, typename U>
inline void DeInterleave(U& dstReg0, U& dstReg1, U& srcReg0, U& srcReg1) {
  twin::Shuffle("DeInterleave", false, TwinType<T, U>(), dstReg0, dstReg1, srcReg0, srcReg1);
}

}  // namespace Reg

namespace MicroAPI = Reg;

}  // namespace AscendC
