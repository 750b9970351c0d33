// Most calls have two forms: over the first `count` elements, or in repeats with a mask and strides.
// `Mask` is a number of lanes, or an array of two words of bits. Without `isSetMask`, that of masks.h counts.
#pragma once

#include "ascendc/system.h"
#include "ascendc/tensor.h"

namespace AscendC {

// In the order of twin::Rounding.
enum class RoundMode : uint8_t {
  CAST_NONE,
  CAST_RINT,
  CAST_FLOOR,
  CAST_CEIL,
  CAST_ROUND,
  CAST_TRUNC,
  CAST_ODD,
  UNKNOWN = 0xFF
};

struct BinaryRepeatParams {
  BinaryRepeatParams() = default;
  BinaryRepeatParams(uint32_t dstBlk, uint32_t src0Blk, uint32_t src1Blk, uint32_t dstRep, uint32_t src0Rep,
                     uint32_t src1Rep)
      : dstBlkStride(dstBlk),
        src0BlkStride(src0Blk),
        src1BlkStride(src1Blk),
        dstRepStride(dstRep),
        src0RepStride(src0Rep),
        src1RepStride(src1Rep) {}

  uint32_t dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1;
  uint32_t dstRepStride = 8, src0RepStride = 8, src1RepStride = 8;
};

struct UnaryRepeatParams {
  UnaryRepeatParams() = default;
  UnaryRepeatParams(uint32_t dstBlk, uint32_t srcBlk, uint32_t dstRep, uint32_t srcRep)
      : dstBlkStride(dstBlk), srcBlkStride(srcBlk), dstRepStride(dstRep), srcRepStride(srcRep) {}

  uint32_t dstBlkStride = 1, srcBlkStride = 1;
  uint32_t dstRepStride = 8, srcRepStride = 8;
};

struct CopyRepeatParams {
  CopyRepeatParams() = default;
  CopyRepeatParams(uint32_t dstBlk, uint32_t srcBlk, uint32_t dstRep, uint32_t srcRep)
      : dstStride(dstBlk), srcStride(srcBlk), dstRepeatSize(dstRep), srcRepeatSize(srcRep) {}

  uint32_t dstStride = 1, srcStride = 1;
  uint32_t dstRepeatSize = 8, srcRepeatSize = 8;
};

struct BrcbRepeatParams {
  BrcbRepeatParams() = default;
  BrcbRepeatParams(uint32_t dstBlk, uint32_t dstRep) : dstBlkStride(dstBlk), dstRepStride(dstRep) {}

  uint32_t dstBlkStride = 1, dstRepStride = 8;
};

}  // namespace AscendC

namespace twin {

inline void Binary(const Call& call, VectorOp op, Extent extent, const View& dst, const View& src0,
                   const View& src1, const AscendC::BinaryRepeatParams& strides) {
#ifdef NO_OVERLAP_IN_MULTI_REPEAT
  extent.independent = true;
#endif
  const Operand a{src0, strides.src0BlkStride, strides.src0RepStride};
  const Operand b{src1, strides.src1BlkStride, strides.src1RepStride};
  Elementwise(call, op, extent, {dst, strides.dstBlkStride, strides.dstRepStride}, &a, &b, 0);
}

inline void Unary(const Call& call, VectorOp op, const Extent& extent, const View& dst, const View& src,
                  const AscendC::UnaryRepeatParams& strides, double scalar = 0) {
  const Operand a{src, strides.srcBlkStride, strides.srcRepStride};
  Elementwise(call, op, extent, {dst, strides.dstBlkStride, strides.dstRepStride}, &a, nullptr, scalar);
}

}  // namespace twin

#define TWIN_BINARY(Name, op)                                                                                \
  template <typename T>                                                                                      \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,        \
                   const int32_t& count) {                                                                   \
    twin::Binary(#Name, twin::VectorOp::op, twin::Extent::Count(count), dst.TwinView(), src0.TwinView(),     \
                 src1.TwinView(), {});                                                                       \
  }                                                                                                          \
  template <typename T, bool isSetMask = true, typename Mask>                                                \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,        \
                   Mask mask, int64_t repeatTime, const BinaryRepeatParams& repeatParams) {                  \
    twin::Binary(#Name, twin::VectorOp::op, twin::Extent::Mask(mask, repeatTime, isSetMask), dst.TwinView(), \
                 src0.TwinView(), src1.TwinView(), repeatParams);                                            \
  }

#define TWIN_WITH_SCALAR(Name, op)                                                                          \
  template <typename T, bool isSetMask = true>                                                              \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,              \
                   const int32_t& count) {                                                                  \
    twin::Unary(#Name, twin::VectorOp::op, twin::Extent::Count(count, isSetMask || __NPU_ARCH__ == 3510),   \
                dst.TwinView(), src.TwinView(), {}, scalarValue);                                           \
  }                                                                                                         \
  template <typename T, bool isSetMask = true, typename Mask>                                               \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue, Mask mask,   \
                   int64_t repeatTime, const UnaryRepeatParams& repeatParams) {                             \
    twin::Unary(#Name, twin::VectorOp::op, twin::Extent::Mask(mask, repeatTime, isSetMask), dst.TwinView(), \
                src.TwinView(), repeatParams, scalarValue);                                                 \
  }

#define TWIN_UNARY(Name, op)                                                                                \
  template <typename T>                                                                                     \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, const int32_t& count) {            \
    twin::Unary(#Name, twin::VectorOp::op, twin::Extent::Count(count), dst.TwinView(), src.TwinView(), {}); \
  }                                                                                                         \
  template <typename T, bool isSetMask = true, typename Mask>                                               \
  inline void Name(const LocalTensor<T>& dst, const LocalTensor<T>& src, Mask mask, int64_t repeatTime,     \
                   const UnaryRepeatParams& repeatParams) {                                                 \
    twin::Unary(#Name, twin::VectorOp::op, twin::Extent::Mask(mask, repeatTime, isSetMask), dst.TwinView(), \
                src.TwinView(), repeatParams);                                                              \
  }

namespace AscendC {

TWIN_BINARY(Add, kAdd)
TWIN_BINARY(Sub, kSub)
TWIN_BINARY(Mul, kMul)
TWIN_BINARY(Div, kDiv)
TWIN_BINARY(Max, kMax)
TWIN_BINARY(Min, kMin)
TWIN_BINARY(AddRelu, kAddRelu)
TWIN_BINARY(SubRelu, kSubRelu)
TWIN_BINARY(And, kAnd)
TWIN_BINARY(Or, kOr)
TWIN_BINARY(FusedMulAdd, kFusedMulAdd)
TWIN_WITH_SCALAR(LeakyRelu, kLeakyRelu)
TWIN_WITH_SCALAR(ShiftLeft, kShiftLeft)
TWIN_WITH_SCALAR(ShiftRight, kShiftRight)
TWIN_WITH_SCALAR(Adds, kAdd)
TWIN_WITH_SCALAR(Muls, kMul)
TWIN_WITH_SCALAR(Maxs, kMax)
TWIN_WITH_SCALAR(Mins, kMin)
TWIN_UNARY(Exp, kExp)
TWIN_UNARY(Ln, kLn)
TWIN_UNARY(Abs, kAbs)
TWIN_UNARY(Sqrt, kSqrt)
TWIN_UNARY(Rsqrt, kRsqrt)
TWIN_UNARY(Reciprocal, kReciprocal)
TWIN_UNARY(Relu, kRelu)
TWIN_UNARY(Not, kNot)

// These two may add products of halves to floats on a device. The twin takes one type.
template <typename T, typename U = T>
inline void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
                      const int32_t& count) {
  twin::Binary("MulAddDst", twin::VectorOp::kMulAddDst, twin::Extent::Count(count), dst.TwinView(),
               src0.TwinView(), src1.TwinView(), {});
}

template <typename T, typename U = T, bool isSetMask = true, typename Mask>
inline void MulAddDst(const LocalTensor<T>& dst, const LocalTensor<T>& src0, const LocalTensor<T>& src1,
                      Mask mask, int64_t repeatTime, const BinaryRepeatParams& repeatParams) {
  twin::Binary("MulAddDst", twin::VectorOp::kMulAddDst, twin::Extent::Mask(mask, repeatTime, isSetMask),
               dst.TwinView(), src0.TwinView(), src1.TwinView(), repeatParams);
}

template <typename T, typename U = T>
inline void Axpy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue,
                 const int32_t& count) {
  twin::Unary("Axpy", twin::VectorOp::kMulAddDst, twin::Extent::Count(count), dst.TwinView(), src.TwinView(),
              {}, scalarValue);
}

template <typename T, typename U = T, bool isSetMask = true, typename Mask>
inline void Axpy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const T& scalarValue, Mask mask,
                 int64_t repeatTime, const UnaryRepeatParams& repeatParams) {
  twin::Unary("Axpy", twin::VectorOp::kMulAddDst, twin::Extent::Mask(mask, repeatTime, isSetMask),
              dst.TwinView(), src.TwinView(), repeatParams, scalarValue);
}

template <typename T>
inline void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, const int32_t& count) {
  twin::Elementwise("Duplicate", twin::VectorOp::kFill, twin::Extent::Count(count), {dst.TwinView()}, nullptr,
                    nullptr, scalarValue);
}

template <typename T, bool isSetMask = true, typename Mask>
inline void Duplicate(const LocalTensor<T>& dst, const T& scalarValue, Mask mask, int64_t repeatTime,
                      const uint32_t dstBlockStride, const uint32_t dstRepeatStride) {
  twin::Elementwise("Duplicate", twin::VectorOp::kFill, twin::Extent::Mask(mask, repeatTime, isSetMask),
                    {dst.TwinView(), dstBlockStride, dstRepeatStride}, nullptr, nullptr, scalarValue);
}

template <typename T, typename U>
inline void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode,
                 const uint32_t count) {
  twin::Convert("Cast", static_cast<twin::Rounding>(roundMode), twin::Extent::Count(count), {dst.TwinView()},
                {src.TwinView()});
}

template <typename T, typename U, bool isSetMask = true, typename Mask>
inline void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, const RoundMode& roundMode, Mask mask,
                 int64_t repeatTime, const UnaryRepeatParams& repeatParams) {
  twin::Convert("Cast", static_cast<twin::Rounding>(roundMode),
                twin::Extent::Mask(mask, repeatTime, isSetMask),
                {dst.TwinView(), repeatParams.dstBlkStride, repeatParams.dstRepStride},
                {src.TwinView(), repeatParams.srcBlkStride, repeatParams.srcRepStride});
}

inline void SetDeqScale(half scale) { twin::SetCastScale("SetDeqScale", scale); }

template <typename T, bool isSetMask = true, typename Mask>
inline void Copy(const LocalTensor<T>& dst, const LocalTensor<T>& src, Mask mask, int64_t repeatTime,
                 const CopyRepeatParams& p) {
  twin::CopyRepeats("Copy", twin::Extent::Mask(mask, repeatTime, isSetMask),
                    {dst.TwinView(), p.dstStride, p.dstRepeatSize},
                    {src.TwinView(), p.srcStride, p.srcRepeatSize});
}

template <typename T>
inline void CreateVecIndex(LocalTensor<T> dst, const T& firstValue, uint32_t count) {
  twin::Enumerate("CreateVecIndex", dst.TwinView(), firstValue, count);
}

template <typename T>
inline void Brcb(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint32_t repeatTime,
                 const BrcbRepeatParams& repeatParams) {
  twin::Broadcast("Brcb", {dst.TwinView(), repeatParams.dstBlkStride, repeatParams.dstRepStride},
                  src.TwinView(), repeatTime);
}

}  // namespace AscendC

#undef TWIN_BINARY
#undef TWIN_WITH_SCALAR
#undef TWIN_UNARY
