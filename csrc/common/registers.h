// Short forms for A5's vector functions. These take only pointers and numbers, and become hardware loops only
// if a uint16_t counts from 0 and the body has no branch. A function is over when it returns.
#pragma once

#include "common/chip.h"

namespace k3 {

// A register of kRepeatFloats lanes.
using Vector = Reg::RegTensor<float>;
using Reg::LoadDist;
using Reg::MaskReg;
using Reg::StoreDist;

template <typename T>
__aicore__ inline __ubuf__ T* Address(const LocalTensor<T>& tensor) {
  return (__ubuf__ T*)tensor.GetPhyAddr();
}

constexpr Reg::CastTrait kFromBfloat16{Reg::RegLayout::ZERO, Reg::SatMode::UNKNOWN,
                                       Reg::MaskMergeMode::ZEROING, RoundMode::UNKNOWN};
constexpr Reg::CastTrait kFromInt32{Reg::RegLayout::UNKNOWN, Reg::SatMode::UNKNOWN,
                                    Reg::MaskMergeMode::ZEROING, RoundMode::CAST_RINT};

__simd_callee__ inline void LoadFloats(Vector& x, __ubuf__ float* from, MaskReg&) { Reg::LoadAlign(x, from); }

__simd_callee__ inline void LoadFloats(Vector& x, __ubuf__ bfloat16_t* from, MaskReg& mask) {
  Reg::RegTensor<bfloat16_t> narrow;
  Reg::LoadAlign<bfloat16_t, LoadDist::DIST_UNPACK_B16>(narrow, from);
  Reg::Cast<float, bfloat16_t, kFromBfloat16>(x, narrow, mask);
}

__simd_callee__ inline void LoadFloats(Vector& x, __ubuf__ int32_t* from, MaskReg& mask) {
  Reg::RegTensor<int32_t> integers;
  Reg::LoadAlign(integers, from);
  Reg::Cast<float, int32_t, kFromInt32>(x, integers, mask);
}

// One value into every lane.
__simd_callee__ inline void LoadOne(Vector& x, __ubuf__ float* from) {
  Reg::LoadAlign<float, LoadDist::DIST_BRC_B32>(x, from);
}

constexpr Reg::CastTrait kToBfloat16{Reg::RegLayout::ZERO, Reg::SatMode::NO_SAT, Reg::MaskMergeMode::ZEROING,
                                     RoundMode::CAST_RINT};

__simd_callee__ inline void StoreRounded(__ubuf__ bfloat16_t* to, Vector& x, MaskReg& all) {
  Reg::RegTensor<bfloat16_t> narrow;
  Reg::Cast<bfloat16_t, float, kToBfloat16>(narrow, x, all);
  Reg::StoreAlign<bfloat16_t, StoreDist::DIST_PACK_B32>(to, narrow, all);
}

constexpr Reg::CastTrait kToOddBfloat16{Reg::RegLayout::ONE, Reg::SatMode::NO_SAT,
                                        Reg::MaskMergeMode::ZEROING, RoundMode::CAST_RINT};

// A row of an NZ matrix whose columns of fractals are `stride` blocks apart. It takes the lanes of `even` and
// `odd` in turn.
__simd_callee__ inline void StoreNzRow(__ubuf__ bfloat16_t* to, Vector& even, Vector& odd, uint32_t stride,
                                       MaskReg& all) {
  Reg::RegTensor<int32_t> row, other;
  Reg::Cast<bfloat16_t, float, kToBfloat16>((Reg::RegTensor<bfloat16_t>&)row, even, all);
  Reg::Cast<bfloat16_t, float, kToOddBfloat16>((Reg::RegTensor<bfloat16_t>&)other, odd, all);
  Reg::Or(row, row, other, all);
  Reg::StoreAlign<int32_t, Reg::DataCopyMode::DATA_BLOCK_COPY>((__ubuf__ int32_t*)to, row, stride, all);
}

// The lowest byte of each lane of 32 bits.
template <typename T>
__simd_callee__ inline void StoreBytes(__ubuf__ uint8_t* to, Reg::RegTensor<T>& x, MaskReg& mask) {
  Reg::StoreAlign<uint8_t, StoreDist::DIST_PACK4_B32>(to, (Reg::RegTensor<uint8_t>&)x, mask);
}

}  // namespace k3
