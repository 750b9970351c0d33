// Single elements of any type, for the instructions whose speed does not matter to serving.
#pragma once

#include "twin/units.h"

namespace twin {

// It holds every value of every type.
using Exact = long double;

constexpr bool IsInteger(DType type) {
  using enum DType;
  return type != kFloat && type != kHalf && type != kBFloat16 && type != kFloat8E4M3 && type != kFloat8E5M2;
}

Exact Load(DType type, const uint8_t* element);
// Integers saturate, and take NaN for 0.
void Store(DType type, uint8_t* element, Exact value, Rounding rounding = Rounding::kRint);
Exact RoundToInteger(Exact value, Rounding rounding);
// The nearest value of `type`.
Exact Rounded(DType type, Exact value);
bool Holds(Comparison comparison, Exact a, Exact b);

}  // namespace twin
