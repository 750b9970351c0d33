// Older forms of the basic calls, and the small helpers that come with the vendor's headers.
#pragma once

#include <type_traits>

#include "ascendc/atomics.h"
#include "ascendc/data_copy.h"
#include "ascendc/selection.h"
#include "ascendc/system.h"

#define __forceinline__ inline
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)

using float32_t = float;

enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };

// The device compiler has it built in. As a template it gives way to <math.h>'s, and not to C's of a double.
template <typename T, typename = std::enable_if_t<std::is_same_v<T, float>>>
inline T sqrt(T x) {
  return __builtin_sqrtf(x);
}

namespace AscendC {

template <typename T, typename U>
using IsSameType = std::is_same<T, U>;

template <bool condition, typename T, typename U>
using Conditional = std::conditional<condition, T, U>;

inline uint32_t Ceil(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
constexpr uint32_t DivCeil(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
constexpr uint32_t AlignUp(uint32_t a, uint32_t b) { return DivCeil(a, b) * b; }
constexpr int32_t CeilDivision(int32_t num1, int32_t num2) { return num2 ? (num1 + num2 - 1) / num2 : 0; }

inline void SetAtomicNone() { DisableDmaAtomic(); }

template <typename T, typename U>
inline void CompareScalar(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const T src1Scalar,
                          CMPMODE cmpMode, uint32_t count) {
  twin::CompareWithScalar("CompareScalar", cmpMode, twin::Extent::Count(count), dst, src0, {}, src1Scalar);
}

template <typename T, typename U, bool isSetMask = true, typename Mask>
inline void CompareScalar(const LocalTensor<U>& dst, const LocalTensor<T>& src0, const T src1Scalar,
                          CMPMODE cmpMode, Mask mask, int64_t repeatTime,
                          const UnaryRepeatParams& repeatParams) {
  twin::CompareWithScalar("CompareScalar", cmpMode, twin::Extent::Mask(mask, repeatTime, isSetMask), dst,
                          src0, repeatParams, src1Scalar);
}

inline bfloat16_t ToBfloat16(const float& fVal) { return fVal; }
inline float ToFloat(const bfloat16_t& bVal) { return bVal; }

namespace Std {

template <typename T, typename U>
constexpr auto min(const T& src0, const U& src1) {
  return src0 < src1 ? src0 : src1;
}

template <typename T, typename U>
constexpr auto max(const T& src0, const U& src1) {
  return src0 > src1 ? src0 : src1;
}

using std::conditional;
using std::conditional_t;
using std::enable_if;
using std::enable_if_t;
using std::is_same;
using std::is_same_v;

}  // namespace Std

using DataCopyPadParams = DataCopyPadExtParams<uint64_t>;

// With DataCopyParams the units are those of DataCopyExtParams, and the fields have 16 bits.
template <typename T>
inline void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                        const DataCopyParams& dataCopyParams, const DataCopyPadParams& padParams) {
  constexpr uint64_t kSize = sizeof(T);
  const twin::Padding padding{padParams.isPad, padParams.leftPadding * kSize, padParams.rightPadding * kSize,
                              padParams.paddingValue};
  const twin::Call call("DataCopyPad");
  twin::Copy(call, dst.TwinView(), src.TwinView(), twin::BurstsOf(call, dataCopyParams, UINT16_MAX, 1, 1, 32),
             &padding);
}

template <typename T>
inline void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                        const DataCopyParams& dataCopyParams) {
  const twin::Call call("DataCopyPad");
  twin::Copy(call, dst.TwinView(), src.TwinView(),
             twin::BurstsOf(call, dataCopyParams, UINT16_MAX, 1, 32, 1));
}

}  // namespace AscendC
