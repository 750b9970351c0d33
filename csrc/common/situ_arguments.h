// What the host tells a kernel about SiTU: b tanh(g / b) sigmoid(g) * l tanh(u / l), for the halves g and u
// of each row.
//
// The vector unit binds, so the steps are few. Each tanh is a fraction, and they share one division with the
// sigmoid:  g Pg u Pu / (Qg Qu (1 + exp(-g))).  The clamps keep all but the exponential finite, and where
// that overflows the quotient is zero.
#pragma once

#include <cstdint>

namespace k3 {

constexpr float kLargestInt8 = 127;

// The soft clip b tanh(x / b), as a multiple of x P / Q. With x clamped to [-limit, limit]:
//   w = x^2 + shift;  Q = w^2 + offset;  P = w + intercept + slope Q
struct SoftClip {
  float limit;
  float shift;
  float offset;
  float intercept;
  float slope;
};

// The input is [rows, 2 * width].
struct SituArguments {
  int64_t rows;
  int64_t width;
  SoftClip gate;
  SoftClip up;
  // The clips' multiples. A kernel folds this into its scales, and saves a pass over the values.
  float gain;
  bool clipsUp;
  bool gateFirst;
};

}  // namespace k3
