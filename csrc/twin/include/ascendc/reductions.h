// Sums, maxima and minima: of pairs, of blocks, of repeats, and of a whole tensor.
#pragma once

#include "ascendc/vector.h"

namespace AscendC {

enum class ReduceType { SUM, MAX, MIN };
// In the order of twin::Results.
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };

}  // namespace AscendC

namespace twin {

constexpr VectorOp OpOf(AscendC::ReduceType type) {
  constexpr VectorOp kOps[] = {VectorOp::kAdd, VectorOp::kMax, VectorOp::kMin};
  return kOps[static_cast<int>(type)];
}

}  // namespace twin

// The body of a call whose parameters have the vendor's names.
#define TWIN_REDUCE(Name, op, group, order)                                                   \
  twin::Reduce(#Name, op, twin::Group::group, static_cast<twin::Results>(order),              \
               twin::Extent::Mask(mask, repeatTime, isSetMask), dst.TwinView(), dstRepStride, \
               {src.TwinView(), srcBlkStride, srcRepStride})

// The older calls take their mask and their repeats in opposite orders.
#define TWIN_BLOCK_REDUCE(Name, op)                                                                \
  template <typename T, bool isSetMask = true, typename Mask>                                      \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t repeatTime, \
                   Mask mask, const int32_t dstRepStride, const uint32_t srcBlkStride,             \
                   const uint32_t srcRepStride) {                                                  \
    TWIN_REDUCE(Name, twin::VectorOp::op, kBlock, ReduceOrder::ORDER_ONLY_VALUE);                  \
  }

#define TWIN_WHOLE_REDUCE(Name, op)                                                                   \
  template <typename T, bool isSetMask = true, typename Mask>                                         \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, Mask mask,                   \
                   const int32_t repeatTime, const int32_t dstRepStride, const uint32_t srcBlkStride, \
                   const uint32_t srcRepStride, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) { \
    TWIN_REDUCE(Name, twin::VectorOp::op, kRepeat, order);                                            \
  }

#define TWIN_EXTREME(Name, op)                                                                          \
  template <typename T>                                                                                 \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src,                                \
                   const LocalTensor<T>& sharedTmpBuffer, const int32_t count, bool calIndex = false) { \
    twin::ReduceAll(#Name, twin::VectorOp::op, calIndex, twin::Extent::Count(count), dst.TwinView(),    \
                    {src.TwinView()}, sharedTmpBuffer.TwinView());                                      \
  }                                                                                                     \
  template <typename T, typename Mask>                                                                  \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src,                                \
                   const LocalTensor<T>& sharedTmpBuffer, Mask mask, const int32_t repeatTime,          \
                   const uint32_t srcRepStride, bool calIndex = false) {                                \
    twin::ReduceAll(#Name, twin::VectorOp::op, calIndex, twin::Extent::Mask(mask, repeatTime),          \
                    dst.TwinView(), {src.TwinView(), 1, srcRepStride}, sharedTmpBuffer.TwinView());     \
  }

namespace AscendC {

TWIN_BLOCK_REDUCE(BlockReduceSum, kAdd)
TWIN_BLOCK_REDUCE(BlockReduceMax, kMax)
TWIN_BLOCK_REDUCE(BlockReduceMin, kMin)
TWIN_WHOLE_REDUCE(WholeReduceMax, kMax)
TWIN_WHOLE_REDUCE(WholeReduceMin, kMin)
TWIN_EXTREME(ReduceMax, kMax)
TWIN_EXTREME(ReduceMin, kMin)

template <typename T, bool isSetMask = true, typename Mask>
inline void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, Mask mask,
                           const int32_t repeatTime, const int32_t dstRepStride, const uint32_t srcBlkStride,
                           const uint32_t srcRepStride) {
  TWIN_REDUCE(WholeReduceSum, twin::VectorOp::kAdd, kRepeat, ReduceOrder::ORDER_ONLY_VALUE);
}

template <ReduceType reduceType, typename T, typename U = T, bool isSetMask = true, typename Mask>
inline void ReduceRepeat(const LocalTensor<T>& dst, const LocalTensor<T>& src, Mask mask,
                         const int32_t repeatTime, const int32_t dstRepStride, const uint32_t srcBlkStride,
                         const uint32_t srcRepStride, ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX) {
  if (reduceType == ReduceType::SUM) order = ReduceOrder::ORDER_ONLY_VALUE;
  TWIN_REDUCE(ReduceRepeat, twin::OpOf(reduceType), kRepeat, order);
}

template <ReduceType reduceType, typename T, typename U = T, bool isSetMask = true, typename Mask>
inline void ReduceDataBlock(const LocalTensor<T>& dst, const LocalTensor<T>& src, Mask mask,
                            const int32_t repeatTime, const int32_t dstRepStride, const uint32_t srcBlkStride,
                            const uint32_t srcRepStride) {
  TWIN_REDUCE(ReduceDataBlock, twin::OpOf(reduceType), kBlock, ReduceOrder::ORDER_ONLY_VALUE);
}

template <ReduceType reduceType, typename T, typename U = T, bool isSetMask = true, typename Mask>
inline void ReducePairElem(const LocalTensor<T>& dst, const LocalTensor<T>& src, Mask mask,
                           const int32_t repeatTime, const int32_t dstRepStride, const uint32_t srcBlkStride,
                           const uint32_t srcRepStride) {
  static_assert(reduceType == ReduceType::SUM, "pairs can only be added");
  TWIN_REDUCE(ReducePairElem, twin::VectorOp::kAdd, kPair, ReduceOrder::ORDER_ONLY_VALUE);
}

template <typename T, bool isSetMask = true>
inline void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                      const LocalTensor<T>& sharedTmpBuffer, const int32_t count) {
  twin::ReduceAll("ReduceSum", twin::VectorOp::kAdd, false,
                  twin::Extent::Count(count, isSetMask || __NPU_ARCH__ == 3510), dst.TwinView(),
                  {src.TwinView()}, sharedTmpBuffer.TwinView());
}

template <typename T, typename Mask>
inline void ReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                      const LocalTensor<T>& sharedTmpBuffer, Mask mask, const int32_t repeatTime,
                      const uint32_t srcRepStride) {
  twin::ReduceAll("ReduceSum", twin::VectorOp::kAdd, false, twin::Extent::Mask(mask, repeatTime),
                  dst.TwinView(), {src.TwinView(), 1, srcRepStride}, sharedTmpBuffer.TwinView());
}

template <typename T>
inline T GetReduceRepeatSumSpr() {
  return static_cast<float>(twin::LastSum("GetReduceRepeatSumSpr", twin::TypeOf<T>()));
}

}  // namespace AscendC

#undef TWIN_REDUCE
#undef TWIN_BLOCK_REDUCE
#undef TWIN_WHOLE_REDUCE
#undef TWIN_EXTREME
