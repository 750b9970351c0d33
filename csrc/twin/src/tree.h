// What reductions of the UB and of registers share.
#pragma once

#include <cmath>

#include "lanes.h"

namespace twin {

inline float Neutral(VectorOp op) {
  return op == VectorOp::kAdd ? 0 : op == VectorOp::kMax ? -INFINITY : INFINITY;
}

// The hardware combines neighbours in a tree, and rounds each level. This leaves the results of `groups`
// equal parts of `count` values at the start. Both are powers of two.
inline void Fold(VectorOp op, DType type, float* values, uint32_t count, uint32_t groups) {
  for (count /= 2; count >= groups; count /= 2) {
    for (uint32_t i = 0; i < count; ++i) {
      const float a = values[2 * i], b = values[2 * i + 1];
      values[i] = op == VectorOp::kMax   ? Larger(a, b)
                  : op == VectorOp::kMin ? Smaller(a, b)
                  : type == DType::kHalf ? static_cast<float>(Half(a + b))
                                         : a + b;
    }
  }
}

inline bool Same(float a, float b) { return a == b || (a != a && b != b); }

}  // namespace twin
