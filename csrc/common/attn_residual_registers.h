// The attention residual's passes over a row, in A5's registers. attn_residual.h says what they compute.
// A multiply-add waits for the one before it, so a sum over a row is kept in four registers.
#pragma once

#include "common/attn_residual_plan.h"
#include "common/registers.h"

namespace k3 {
namespace residual {

constexpr uint32_t kRound = ResidualArguments::kWidthUnit;
static_assert(kRound == 4 * kRepeatFloats);
__simd_callee__ inline void Clear(Vector& a, Vector& b, Vector& c, Vector& d) {
  Reg::Duplicate(a, 0.0f);
  Reg::Duplicate(b, 0.0f);
  Reg::Duplicate(c, 0.0f);
  Reg::Duplicate(d, 0.0f);
}

// Into the first lane of `a`.
__simd_callee__ inline void SumAll(Vector& a, Vector& b, Vector& c, Vector& d, MaskReg& all) {
  Reg::Add(b, a, b, all);
  Reg::Add(d, c, d, all);
  Reg::Add(b, b, d, all);
  Reg::Reduce<Reg::ReduceType::SUM>(a, b, all);
}

__simd_callee__ inline void AddMoments(Vector& squares, Vector& dots, __ubuf__ bfloat16_t* z,
                                       __ubuf__ float* w, uint32_t at, MaskReg& all) {
  Vector entry, factor;
  LoadFloats(entry, z + at, all);
  LoadFloats(factor, w + at, all);
  Reg::MulAddDst(squares, entry, entry, all);
  Reg::MulAddDst(dots, entry, factor, all);
}

__simd_callee__ inline void AddSquares(Vector& squares, __ubuf__ float* from, MaskReg& all) {
  Vector x;
  LoadFloats(x, from, all);
  Reg::MulAddDst(squares, x, x, all);
}

__simd_vf__ inline void AddIntoRegisters(__ubuf__ bfloat16_t* total, __ubuf__ bfloat16_t* x,
                                         uint16_t vectors) {
  MaskReg all = Reg::CreateMask<float>();
  Vector sum, addend;
  for (uint16_t i = 0; i < vectors; ++i) {
    LoadFloats(sum, total + i * kRepeatFloats, all);
    LoadFloats(addend, x + i * kRepeatFloats, all);
    Reg::Add(sum, sum, addend, all);
    StoreRounded(total + i * kRepeatFloats, sum, all);
  }
}

__simd_vf__ inline void MomentsRegisters(__ubuf__ float* sums, __ubuf__ bfloat16_t* z, __ubuf__ float* w,
                                         uint16_t rounds) {
  MaskReg all = Reg::CreateMask<float>();
  Vector squares0, squares1, squares2, squares3, dots0, dots1, dots2, dots3;
  Clear(squares0, squares1, squares2, squares3);
  Clear(dots0, dots1, dots2, dots3);
  for (uint16_t i = 0; i < rounds; ++i) {
    AddMoments(squares0, dots0, z, w, i * kRound, all);
    AddMoments(squares1, dots1, z, w, i * kRound + kRepeatFloats, all);
    AddMoments(squares2, dots2, z, w, i * kRound + 2 * kRepeatFloats, all);
    AddMoments(squares3, dots3, z, w, i * kRound + 3 * kRepeatFloats, all);
  }
  SumAll(squares0, squares1, squares2, squares3, all);
  SumAll(dots0, dots1, dots2, dots3, all);
  Reg::StoreAlign<float, StoreDist::DIST_FIRST_ELEMENT_B32>(sums, squares0, all);
  Reg::StoreAlign<float, StoreDist::DIST_FIRST_ELEMENT_B32>(sums + 1, dots0, all);
}

template <bool IsFirst>
__simd_vf__ inline void AddScaledRegisters(__ubuf__ float* mix, __ubuf__ bfloat16_t* z, float p,
                                           uint16_t vectors) {
  MaskReg all = Reg::CreateMask<float>();
  Vector entry, sum;
  for (uint16_t i = 0; i < vectors; ++i) {
    LoadFloats(entry, z + i * kRepeatFloats, all);
    if constexpr (IsFirst) {
      Reg::Muls(sum, entry, p, all);
    } else {
      LoadFloats(sum, mix + i * kRepeatFloats, all);
      Reg::Axpy(sum, entry, p, all);
    }
    Reg::StoreAlign(mix + i * kRepeatFloats, sum, all);
  }
}

__simd_vf__ inline void NormalizeRegisters(__ubuf__ bfloat16_t* out, __ubuf__ float* mix,
                                           __ubuf__ bfloat16_t* gamma, uint16_t rounds, float inverseWidth,
                                           float epsilon) {
  MaskReg all = Reg::CreateMask<float>();
  Vector squares0, squares1, squares2, squares3, mean, inverse, x, weight;
  Clear(squares0, squares1, squares2, squares3);
  for (uint16_t i = 0; i < rounds; ++i) {
    AddSquares(squares0, mix + i * kRound, all);
    AddSquares(squares1, mix + i * kRound + kRepeatFloats, all);
    AddSquares(squares2, mix + i * kRound + 2 * kRepeatFloats, all);
    AddSquares(squares3, mix + i * kRound + 3 * kRepeatFloats, all);
  }
  SumAll(squares0, squares1, squares2, squares3, all);
  Reg::Duplicate(mean, squares0, all);
  Reg::Muls(mean, mean, inverseWidth, all);
  Reg::Adds(mean, mean, epsilon, all);
  Reg::Sqrt(inverse, mean, all);
  Reg::Div(inverse, inverse, mean, all);
  const uint16_t vectors = 4 * rounds;
  for (uint16_t i = 0; i < vectors; ++i) {
    LoadFloats(x, mix + i * kRepeatFloats, all);
    LoadFloats(weight, gamma + i * kRepeatFloats, all);
    Reg::Mul(x, x, inverse, all);
    Reg::Mul(x, x, weight, all);
    StoreRounded(out + i * kRepeatFloats, x, all);
  }
}

__aicore__ inline uint16_t Vectors(uint32_t width) { return width / kRepeatFloats; }
__aicore__ inline uint16_t Rounds(uint32_t width) { return width / kRound; }

__aicore__ inline void PrepareSums() {}

__aicore__ inline void AddInto(const Narrow& total, const Narrow& x, uint32_t width) {
  asc_vf_call<AddIntoRegisters>(Address(total), Address(x), Vectors(width));
}

__aicore__ inline void Moments(const Floats& sums, const Narrow& z, const Floats& w, uint32_t width) {
  asc_vf_call<MomentsRegisters>(Address(sums), Address(z), Address(w), Rounds(width));
}

template <bool IsFirst>
__aicore__ inline void AddScaled(const Floats& mix, const Narrow& z, float p, uint32_t width) {
  asc_vf_call<AddScaledRegisters<IsFirst>>(Address(mix), Address(z), p, Vectors(width));
}

__aicore__ inline void Normalize(const Narrow& out, const Floats& mix, const Narrow& gamma, uint32_t width,
                                 float epsilon) {
  asc_vf_call<NormalizeRegisters>(Address(out), Address(mix), Address(gamma), Rounds(width),
                                  1.0f / static_cast<int32_t>(width), epsilon);
}

}  // namespace residual
}  // namespace k3
