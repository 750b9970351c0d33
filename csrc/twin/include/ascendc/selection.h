// Comparisons, which give a bit for each element, and the calls that choose elements by such bits.
#pragma once

#include "ascendc/vector.h"

namespace AscendC {

// In the order of twin::Comparison, and of twin::Selection.
enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class SELMODE : uint8_t { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

struct GatherMaskParams {
  GatherMaskParams() = default;
  GatherMaskParams(uint32_t src0Blk, uint32_t repeats, uint32_t src0Rep, uint32_t src1Rep)
      : src0BlockStride(src0Blk),
        repeatTimes(repeats),
        src0RepeatStride(src0Rep),
        src1RepeatStride(src1Rep) {}

  uint32_t src0BlockStride = 1;
  uint32_t repeatTimes = 0, src0RepeatStride = 8;
  uint32_t src1RepeatStride = 8;
};

}  // namespace AscendC

namespace twin {

inline void CompareTensors(const Call& call, AscendC::CMPMODE mode, const Extent& extent, const View* dst,
                           const View& src0, const View& src1, const AscendC::BinaryRepeatParams& p) {
  const Operand b{src1, p.src1BlkStride, p.src1RepStride};
  Compare(call, static_cast<Comparison>(mode), extent, dst, {src0, p.src0BlkStride, p.src0RepStride}, &b, 0);
}

template <typename T, typename U>
inline void CompareWithScalar(const Call& call, AscendC::CMPMODE mode, const Extent& extent,
                              const Tensor<U>& dst, const Tensor<T>& src, const AscendC::UnaryRepeatParams& p,
                              T scalar) {
  Compare(call, static_cast<Comparison>(mode), extent, &dst.TwinView(),
          {src.TwinView(), p.srcBlkStride, p.srcRepStride}, nullptr, scalar);
}

inline void SelectFrom(AscendC::SELMODE mode, const Extent& extent, const View& dst, const View& bits,
                       const View& src0, const View* src1, double scalar,
                       const AscendC::BinaryRepeatParams& p) {
  const Operand b{src1 ? *src1 : View(), p.src1BlkStride, p.src1RepStride};
  Select("Select", static_cast<Selection>(mode), extent, {dst, p.dstBlkStride, p.dstRepStride}, bits,
         {src0, p.src0BlkStride, p.src0RepStride}, src1 ? &b : nullptr, scalar);
}

}  // namespace twin

namespace AscendC {

template <typename T, typename U>
inline void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
                    CMPMODE cmpMode, uint32_t count) {
  twin::CompareTensors("Compare", cmpMode, twin::Extent::Count(count), &dst.TwinView(), src0.TwinView(),
                       src1.TwinView(), {});
}

template <typename T, typename U, bool isSetMask = true, typename Mask>
inline void Compare(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
                    CMPMODE cmpMode, Mask mask, int64_t repeatTime, const BinaryRepeatParams& repeatParams) {
  twin::CompareTensors("Compare", cmpMode, twin::Extent::Mask(mask, repeatTime, isSetMask), &dst.TwinView(),
                       src0.TwinView(), src1.TwinView(), repeatParams);
}

// One repeat, into the register that GetCmpMask stores.
template <typename T, bool isSetMask = true, typename Mask>
inline void Compare(const LocalTensor<T>& src0, const LocalTensor<T>& src1, CMPMODE cmpMode, Mask mask,
                    const BinaryRepeatParams& repeatParams) {
  twin::CompareTensors("Compare", cmpMode, twin::Extent::Mask(mask, 1, isSetMask), nullptr, src0.TwinView(),
                       src1.TwinView(), repeatParams);
}

template <typename T>
inline void GetCmpMask(const LocalTensor<T>& dst) {
  twin::StoreComparison("GetCmpMask", dst.TwinView());
}

template <typename T, typename U>
inline void Compares(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const T src1Scalar,
                     CMPMODE cmpMode, uint32_t count) {
  twin::CompareWithScalar("Compares", cmpMode, twin::Extent::Count(count), dst, src0, {}, src1Scalar);
}

template <typename T, typename U, bool isSetMask = true, typename Mask>
inline void Compares(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const T src1Scalar,
                     CMPMODE cmpMode, Mask mask, int64_t repeatTime, const UnaryRepeatParams& repeatParams) {
  twin::CompareWithScalar("Compares", cmpMode, twin::Extent::Mask(mask, repeatTime, isSetMask), dst, src0,
                          repeatParams, src1Scalar);
}

template <typename T, typename U>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
                   const LocalTensor<T>& src1, SELMODE selMode, uint32_t count) {
  twin::SelectFrom(selMode, twin::Extent::Count(count), dst.TwinView(), selMask.TwinView(), src0.TwinView(),
                   &src1.TwinView(), 0, {});
}

template <typename T, typename U>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
                   T src1, SELMODE selMode, uint32_t count) {
  twin::SelectFrom(selMode, twin::Extent::Count(count), dst.TwinView(), selMask.TwinView(), src0.TwinView(),
                   nullptr, src1, {});
}

// These two ignore `isSetMask`.
template <typename T, typename U, bool isSetMask = true, typename Mask>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
                   const LocalTensor<T>& src1, SELMODE selMode, Mask mask, int64_t repeatTime,
                   const BinaryRepeatParams& repeatParams) {
  twin::SelectFrom(selMode, twin::Extent::Mask(mask, repeatTime), dst.TwinView(), selMask.TwinView(),
                   src0.TwinView(), &src1.TwinView(), 0, repeatParams);
}

template <typename T, typename U, bool isSetMask = true, typename Mask>
inline void Select(const LocalTensor<T>& dst, const LocalTensor<U>& selMask, const LocalTensor<T>& src0,
                   T src1, SELMODE selMode, Mask mask, int64_t repeatTime,
                   const BinaryRepeatParams& repeatParams) {
  twin::SelectFrom(selMode, twin::Extent::Mask(mask, repeatTime), dst.TwinView(), selMask.TwinView(),
                   src0.TwinView(), nullptr, src1, repeatParams);
}

// Patterns 1 and 2 take one of each two elements, 3 to 6 one of each four, and 7 all.
template <typename T>
inline void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const uint8_t src1Pattern,
                       const bool reduceMode, const uint32_t mask, const GatherMaskParams& p,
                       uint64_t& rsvdCnt) {
  const twin::Call call("GatherMask");
  twin::RequireRange(call, "src1Pattern", src1Pattern, 1, 7);
  const uint32_t period = src1Pattern <= 2 ? 2 : src1Pattern <= 6 ? 4 : 1;
  rsvdCnt = twin::Pack(call, dst.TwinView(), {src0.TwinView(), p.src0BlockStride, p.src0RepeatStride},
                       {nullptr, 0, (src1Pattern + 1) % period, period}, reduceMode ? mask : 256 / sizeof(T),
                       p.repeatTimes);
}

template <typename T, typename U>
inline void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src0,
                       const LocalTensor<U>& src1Pattern, const bool reduceMode, const uint32_t mask,
                       const GatherMaskParams& p, uint64_t& rsvdCnt) {
  rsvdCnt = twin::Pack("GatherMask", dst.TwinView(), {src0.TwinView(), p.src0BlockStride, p.src0RepeatStride},
                       {&src1Pattern.TwinView(), p.src1RepeatStride, 0, 1},
                       reduceMode ? mask : 256 / sizeof(T), p.repeatTimes);
}

}  // namespace AscendC
