// A5's vector functions behind token_row.h. A row is `pairs` pairs of registers, so that two chains of
// dependent instructions overlap.
#pragma once

#include "common/registers.h"

namespace k3 {

// Every lane becomes the sum or the largest of all.
template <Reg::ReduceType Type>
__simd_callee__ inline void ReduceLanes(Vector& x, MaskReg& all) {
  Reg::Reduce<Type>(x, x, all);
  Reg::Duplicate(x, x, all);
}

__simd_vf__ inline void RmsNormRegisters(__ubuf__ float* x, __ubuf__ float* gamma, uint16_t pairs,
                                         float inverseCount, float epsilon) {
  MaskReg all = Reg::CreateMask<float>();
  Vector a, b, even, odd;
  Reg::Duplicate(even, 0.0f);
  Reg::Duplicate(odd, 0.0f);
  for (uint16_t i = 0; i < pairs; ++i) {
    Reg::LoadAlign(a, x + 2 * i * kRepeatFloats);
    Reg::LoadAlign(b, x + (2 * i + 1) * kRepeatFloats);
    Reg::MulAddDst(even, a, a, all);
    Reg::MulAddDst(odd, b, b, all);
  }
  Vector mean, factor;
  Reg::Add(mean, even, odd, all);
  ReduceLanes<Reg::ReduceType::SUM>(mean, all);
  Reg::Muls(mean, mean, inverseCount, all);
  Reg::Adds(mean, mean, epsilon, all);
  Reg::Sqrt(factor, mean, all);
  Reg::Div(factor, factor, mean, all);
  const uint16_t vectors = 2 * pairs;
  for (uint16_t i = 0; i < vectors; ++i) {
    Reg::LoadAlign(a, x + i * kRepeatFloats);
    Reg::LoadAlign(b, gamma + i * kRepeatFloats);
    Reg::Mul(a, a, b, all);
    Reg::Mul(a, a, factor, all);
    Reg::StoreAlign(x + i * kRepeatFloats, a, all);
  }
}

// Adding `rounder` leaves the int8 in the lowest byte.
__simd_vf__ inline void QuantizeRegisters(__ubuf__ uint8_t* y, __ubuf__ float* scale, __ubuf__ float* x,
                                          uint16_t pairs, float leastScale, float rounder) {
  MaskReg all = Reg::CreateMask<float>(), block = Reg::CreateMask<float, Reg::MaskPattern::VL8>();
  Vector a, b, largest;
  Reg::Duplicate(largest, 0.0f);
  for (uint16_t i = 0; i < pairs; ++i) {
    Reg::LoadAlign(a, x + 2 * i * kRepeatFloats);
    Reg::LoadAlign(b, x + (2 * i + 1) * kRepeatFloats);
    Reg::Abs(a, a, all);
    Reg::Abs(b, b, all);
    Reg::Max(a, a, b, all);
    Reg::Max(largest, largest, a, all);
  }
  ReduceLanes<Reg::ReduceType::MAX>(largest, all);
  Reg::Muls(a, largest, 1.0f / 127, all);
  Reg::Maxs(a, a, leastScale, all);
  Reg::StoreAlign(scale, a, block);
  Vector multiplier;
  Reg::Duplicate(multiplier, 1.0f);
  Reg::Div(multiplier, multiplier, a, all);
  Reg::Duplicate(b, rounder);
  const uint16_t vectors = 2 * pairs;
  for (uint16_t i = 0; i < vectors; ++i) {
    Reg::LoadAlign(a, x + i * kRepeatFloats);
    Reg::MulDstAdd(a, multiplier, b, all);
    StoreBytes(y + i * kRepeatFloats, a, all);
  }
}

__simd_vf__ inline void DequantizeRegisters(__ubuf__ float* y, __ubuf__ int32_t* sums,
                                            __ubuf__ float* columnScales, __ubuf__ float* scale,
                                            uint16_t vectors) {
  MaskReg all = Reg::CreateMask<float>();
  Vector v, column, factor;
  LoadOne(factor, scale);
  for (uint16_t i = 0; i < vectors; ++i) {
    LoadFloats(v, sums + i * kRepeatFloats, all);
    Reg::LoadAlign(column, columnScales + i * kRepeatFloats);
    Reg::Mul(v, v, column, all);
    Reg::Mul(v, v, factor, all);
    Reg::StoreAlign(y + i * kRepeatFloats, v, all);
  }
}

}  // namespace k3
