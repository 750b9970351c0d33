// Printing and assertions. They take no modelled time, and order nothing, so they hide no race.
#pragma once

#include <cstdio>

#include "ascendc/system.h"
#include "ascendc/tensor.h"

namespace twin {

// Whether C's own printf can take it.
template <typename T>
constexpr bool kPlain = std::is_scalar_v<std::decay_t<T>>;

// At the width that suits every conversion.
template <typename T>
inline auto Printable(const T& value) {
  if constexpr (std::is_pointer_v<std::decay_t<const T>>) {
    return static_cast<std::decay_t<const T>>(value);
  } else if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, Half> ||
                       std::is_same_v<T, BFloat16>) {
    return static_cast<double>(static_cast<float>(value));
  } else {
    return static_cast<int64_t>(value);
  }
}

template <typename... Args>
constexpr void Assert(bool holds, const char* condition, const char* fmt = "", Args&&... args) {
  if (!holds) FailAssertion("assert", condition, fmt, Printable(args)...);
}

}  // namespace twin

namespace AscendC {

template <typename... Args>
inline void printf(const char* fmt, Args&&... args) {
  twin::Print(fmt, twin::Printable(args)...);
}

template <typename... Args>
inline void PRINTF(const char* fmt, Args&&... args) {
  twin::Print(fmt, twin::Printable(args)...);
}

template <typename T>
inline void DumpTensor(const twin::Tensor<T>& tensor, uint32_t desc, uint32_t dumpSize) {
  twin::Dump("DumpTensor", tensor.TwinView(), desc, dumpSize);
}

inline void Trap() { twin::Refuse("Trap", "the kernel has stopped itself"); }

}  // namespace AscendC

template <typename... Args>
  requires(!(twin::kPlain<Args> && ...))
inline void printf(const char* fmt, Args&&... args) {
  twin::Print(fmt, twin::Printable(args)...);
}

#define ascendc_assert(condition, ...) \
  twin::Assert(static_cast<bool>(condition), #condition __VA_OPT__(, ) __VA_ARGS__)
// C's would end the whole process, and takes no message.
#undef assert
#define assert ascendc_assert
// The device's compiler drops this one. The vendor's CPU mode checks it, and so does the twin.
#ifdef TWIN_DEVICE_CPP
#define ASSERT(condition)
#else
#define ASSERT(condition) ascendc_assert(condition)
#endif
