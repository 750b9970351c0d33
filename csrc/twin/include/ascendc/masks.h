// The mask that a core holds. A call with `isSetMask = false` uses it, and most other vector calls change it.
#pragma once

#include "twin/units.h"

namespace AscendC {

enum class MaskMode : uint8_t { NORMAL, COUNTER };

constexpr uint64_t MASK_PLACEHOLDER = 0;
constexpr uint64_t MASK_PLACEHOLDER_LIST[2] = {0, 0};

inline void SetMaskCount() { twin::SetCounterMode("SetMaskCount", true); }
inline void SetMaskNorm() { twin::SetCounterMode("SetMaskNorm", false); }
inline void ResetMask() { twin::SetMask("ResetMask", UINT64_MAX, UINT64_MAX); }

template <typename T, MaskMode mode = MaskMode::NORMAL>
inline void SetVectorMask(const uint64_t maskHigh, const uint64_t maskLow) {
  twin::SetMask("SetVectorMask", maskHigh, maskLow);
}

template <typename T, MaskMode mode = MaskMode::NORMAL>
inline void SetVectorMask(int32_t len) {
  if constexpr (mode == MaskMode::COUNTER) {
    twin::SetMask("SetVectorMask", 0, len);
  } else {
    twin::SetMaskLength("SetVectorMask", len, sizeof(T));
  }
}

// It is not public, but vllm-ascend's kernels call it.
struct AscendCUtils {
  template <typename T>
  static void SetMask(int32_t len) {
    twin::SetMaskLength("SetMask", len, sizeof(T));
  }
  template <typename T>
  static void SetMask(uint64_t maskHigh, uint64_t maskLow) {
    twin::SetMask("SetMask", maskHigh, maskLow);
  }
};

}  // namespace AscendC
