// The two passes over each entry z of the attention residual. They are most of the vector core's work, so A5
// makes them in registers.
//
//   Moments:    sums[0] = <z, z> and sums[1] = <z, w>
//   AddScaled:  mix += p z
#pragma once

#include "vector_core.h"
#if K3_VECTOR_REGISTERS
#include "common/registers.h"
#endif

namespace k3 {
namespace front {

using Entry = LocalTensor<bfloat16_t>;

#if K3_VECTOR_REGISTERS

// Two registers a round, with sums of their own, since a multiply-add waits for the one before it.
__simd_vf__ inline void MomentsInRegisters(__ubuf__ float* sums, __ubuf__ bfloat16_t* z, __ubuf__ float* w,
                                           uint16_t rounds) {
  MaskReg all = Reg::CreateMask<float>();
  Vector z0, z1, w0, w1, squares0, squares1, dots0, dots1;
  Reg::Duplicate(squares0, 0.0f);
  Reg::Duplicate(squares1, 0.0f);
  Reg::Duplicate(dots0, 0.0f);
  Reg::Duplicate(dots1, 0.0f);
  for (uint16_t i = 0; i < rounds; ++i) {
    LoadFloats(z0, z + i * kHiddenUnit, all);
    LoadFloats(z1, z + i * kHiddenUnit + kRepeatFloats, all);
    LoadFloats(w0, w + i * kHiddenUnit, all);
    LoadFloats(w1, w + i * kHiddenUnit + kRepeatFloats, all);
    Reg::MulAddDst(squares0, z0, z0, all);
    Reg::MulAddDst(squares1, z1, z1, all);
    Reg::MulAddDst(dots0, z0, w0, all);
    Reg::MulAddDst(dots1, z1, w1, all);
  }
  Reg::Add(squares0, squares0, squares1, all);
  Reg::Add(dots0, dots0, dots1, all);
  Reg::Reduce<Reg::ReduceType::SUM>(squares1, squares0, all);
  Reg::Reduce<Reg::ReduceType::SUM>(dots1, dots0, all);
  Reg::StoreAlign<float, StoreDist::DIST_FIRST_ELEMENT_B32>(sums, squares1, all);
  Reg::StoreAlign<float, StoreDist::DIST_FIRST_ELEMENT_B32>(sums + 1, dots1, all);
}

__simd_vf__ inline void AddScaledInRegisters(__ubuf__ float* mix, __ubuf__ bfloat16_t* z, float p,
                                             uint16_t vectors) {
  MaskReg all = Reg::CreateMask<float>();
  Vector entry, sum;
  for (uint16_t i = 0; i < vectors; ++i) {
    LoadFloats(entry, z + i * kRepeatFloats, all);
    LoadFloats(sum, mix + i * kRepeatFloats, all);
    Reg::Axpy(sum, entry, p, all);
    Reg::StoreAlign(mix + i * kRepeatFloats, sum, all);
  }
}

__aicore__ inline void PrepareMoments() {}

__aicore__ inline void Moments(const Floats& sums, const Entry& z, const Floats& w, uint32_t width) {
  asc_vf_call<MomentsInRegisters>(Address(sums), Address(z), Address(w),
                                  static_cast<uint16_t>(width / kHiddenUnit));
}

__aicore__ inline void AddScaled(const Floats& mix, const Entry& z, float p, uint32_t width) {
  asc_vf_call<AddScaledInRegisters>(Address(mix), Address(z), p,
                                    static_cast<uint16_t>(width / kRepeatFloats));
}

#else

__aicore__ inline void SumBlocks(const Floats& sums, const Floats& x, uint32_t count) {
  BlockReduceSum(sums, x, count / kRepeatFloats, kRepeatFloats, 1, 1, kRepeatBlocks);
  Barrier();
}

// Zeros pad a row's first level of sums, so that the later levels are the same for every width.
__aicore__ inline void PrepareMoments() { Duplicate(Level1::Get(), 0.0f, 2 * kLevel1); }

// Sums of blocks take a seventh of the cycles of sums of repeats.
__aicore__ inline void Moments(const Floats& sums, const Entry& z, const Floats& w, uint32_t width) {
  const Floats values = Values::Get(), products = Work::Get();
  Cast(values, z, RoundMode::CAST_NONE, width);
  Barrier();
  Mul(products, values, values, width);
  Barrier();
  SumBlocks(Level1::Get(), products, width);
  Mul(products, values, w, width);
  Barrier();
  SumBlocks(Level1::Get()[kLevel1], products, width);
  SumBlocks(Level2::Get(), Level1::Get(), 2 * kLevel1);
  SumBlocks(Level3::Get(), Level2::Get(), 2 * kLevel2);
  WholeReduceSum(sums, Level3::Get(), kLevel3, 2, 1, 1, kLevel3 / kBlockFloats);
}

__aicore__ inline void AddScaled(const Floats& mix, const Entry& z, float p, uint32_t width) {
  Cast(Values::Get(), z, RoundMode::CAST_NONE, width);
  Barrier();
  Axpy(mix, Values::Get(), p, width);
  Barrier();
}

#endif

}  // namespace front
}  // namespace k3
