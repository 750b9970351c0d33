// The vector stages' arithmetic in A5's registers. A row of K channels is two registers.
// Each loop is kept to a short chain of instructions, so that the core can overlap many of its rounds.
#pragma once

#include "common/registers.h"
#include "workspace.h"

namespace k3 {
namespace chunk {

using UbFloats = __ubuf__ float*;
using UbHalves = __ubuf__ bfloat16_t*;

// The high part, and a row of K further on the low part.
__simd_callee__ inline void StoreSplit(UbHalves to, Vector& x, MaskReg& all) {
  Reg::RegTensor<bfloat16_t> high;
  Vector low;
  Reg::Cast<bfloat16_t, float, kToBfloat16>(high, x, all);
  Reg::StoreAlign<bfloat16_t, StoreDist::DIST_PACK_B32>(to, high, all);
  Reg::Cast<float, bfloat16_t, kFromBfloat16>(low, high, all);
  Reg::Sub(low, x, low, all);
  StoreRounded(to + kKeyDim, low, all);
}

// scales[r] = scale / sqrt(<x[r], x[r]> + epsilon) for 64 rows. A row whose squares overflow gets NaN.
// The sums pass through the 64 floats behind the scales.
__simd_vf__ inline void RowScales(UbFloats scales, UbHalves x, float scale, float epsilon) {
  MaskReg all = Reg::CreateMask<float>();
  Vector a, b;
  for (uint16_t r = 0; r < kChunk; ++r) {
    LoadFloats(a, x + r * kKeyDim, all);
    LoadFloats(b, x + r * kKeyDim + kRepeatFloats, all);
    Reg::Mul(a, a, a, all);
    Reg::MulAddDst(a, b, b, all);
    Reg::Reduce<Reg::ReduceType::SUM>(a, a, all);
    Reg::StoreAlign<float, StoreDist::DIST_FIRST_ELEMENT_B32>(scales + kChunk + r, a, all);
  }
  Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
  Reg::LoadAlign(a, scales + kChunk);
  Reg::Muls(b, a, 0.0f, all);
  Reg::Adds(b, b, scale, all);
  Reg::Adds(a, a, epsilon, all);
  Reg::Sqrt(a, a, all);
  Reg::Div(a, b, a, all);
  Reg::StoreAlign(scales, a, all);
}

// decay = exp(lowerBound * sigmoid(exp(A_log) * (gate + bias)))
__simd_vf__ inline void Decays(UbFloats decay, UbHalves gate, UbFloats aLog, UbFloats bias, uint16_t rows,
                               float lowerBound) {
  MaskReg all = Reg::CreateMask<float>();
  Vector minusRate, bound, shift, x;
  LoadOne(minusRate, aLog);
  Reg::Exp(minusRate, minusRate, all);
  Reg::Muls(minusRate, minusRate, -1.0f, all);
  Reg::Duplicate(bound, lowerBound);
  for (uint16_t half = 0; half < 2; ++half) {
    Reg::LoadAlign(shift, bias + half * kRepeatFloats);
    Reg::Mul(shift, shift, minusRate, all);
    for (uint16_t r = 0; r < rows; ++r) {
      const uint32_t at = r * kKeyDim + half * kRepeatFloats;
      LoadFloats(x, gate + at, all);
      Reg::MulDstAdd(x, minusRate, shift, all);
      Reg::Exp(x, x, all);
      Reg::Adds(x, x, 1.0f, all);
      Reg::Div(x, bound, x, all);
      Reg::Exp(x, x, all);
      Reg::StoreAlign(decay + at, x, all);
    }
  }
}

// x D goes to `left`, and x decayed from the start of the chunk to `packed`.
__simd_callee__ inline void StoreDecayed(UbHalves left, UbHalves packed, Vector& x, Vector& d, Vector& before,
                                         MaskReg& all) {
  Vector y;
  Reg::Mul(y, x, d, all);
  StoreRounded(left, y, all);
  Reg::Mul(y, y, before, all);
  StoreRounded(packed, y, all);
}

// Two blocks. Each row of `left` and of `packed` gets a token's query and then its key. `keys` brings each
// token's decay, and takes k / D. `across` takes the decay over each block. `decayed` has that from the start
// of the chunk, divided by the lift, and is brought up to date.
__simd_vf__ inline void LeftOperands(UbHalves left, UbHalves packed, UbFloats keys, UbFloats across,
                                     UbFloats decayed, UbHalves q, UbHalves k, UbFloats qScales,
                                     UbFloats kScales) {
  MaskReg all = Reg::CreateMask<float>();
  Vector before, d, x, factor;
  for (uint16_t half = 0; half < 2; ++half) {
    Reg::LoadAlign(before, decayed + half * kRepeatFloats);
    for (uint16_t block = 0; block < 2; ++block) {
      Reg::Duplicate(d, kLift);
      for (uint16_t i = 0; i < kBlock; ++i) {
        const uint32_t r = block * kBlock + i, at = r * kKeyDim + half * kRepeatFloats, to = at + r * kKeyDim;
        Reg::LoadAlign(factor, keys + at);
        Reg::Mul(d, d, factor, all);
        LoadFloats(x, q + at, all);
        LoadOne(factor, qScales + r);
        Reg::Mul(x, x, factor, all);
        StoreDecayed(left + to, packed + to, x, d, before, all);
        LoadFloats(x, k + at, all);
        LoadOne(factor, kScales + r);
        Reg::Mul(x, x, factor, all);
        StoreDecayed(left + to + kKeyDim, packed + to + kKeyDim, x, d, before, all);
        Reg::Div(x, x, d, all);
        Reg::StoreAlign(keys + at, x, all);
      }
      Reg::Muls(d, d, 1.0f / kLift, all);
      Reg::StoreAlign(across + block * kKeyDim + half * kRepeatFloats, d, all);
      Reg::Mul(before, before, d, all);
    }
    Reg::StoreAlign(decayed + half * kRepeatFloats, before, all);
  }
}

// If the keys of block `From` reach block `To`, stores one for that block and carries it across.
template <uint32_t From, uint32_t To>
__simd_callee__ inline void Carry(UbHalves right, Vector& key, Vector& across, MaskReg& all) {
  if constexpr (From <= To) {
    StoreRounded(right + kBlock * To * (To + 1) / 2 * kKeyDim, key, all);
    Reg::Mul(key, key, across, all);
  }
}

template <uint32_t Block>
__simd_callee__ inline void CarryBlock(UbHalves right, UbFloats keys, Vector& a0, Vector& a1, Vector& a2,
                                       Vector& a3, MaskReg& all) {
  Vector key;
  for (uint16_t i = 0; i < kBlock; ++i) {
    const uint32_t at = (Block * kBlock + i) * kKeyDim;
    Reg::LoadAlign(key, keys + at);
    Carry<Block, 0>(right + at, key, a0, all);
    Carry<Block, 1>(right + at, key, a1, all);
    Carry<Block, 2>(right + at, key, a2, all);
    Carry<Block, 3>(right + at, key, a3, all);
    Reg::StoreAlign(keys + at, key, all);
  }
}

// Carries the keys from block to block, and leaves them decayed to the end of the chunk.
__simd_vf__ inline void RightOperands(UbHalves right, UbFloats keys, UbFloats across) {
  MaskReg all = Reg::CreateMask<float>();
  Vector a0, a1, a2, a3;
  for (uint16_t half = 0; half < 2; ++half) {
    const uint32_t at = half * kRepeatFloats;
    Reg::LoadAlign(a0, across + at);
    Reg::LoadAlign(a1, across + kKeyDim + at);
    Reg::LoadAlign(a2, across + 2 * kKeyDim + at);
    Reg::LoadAlign(a3, across + 3 * kKeyDim + at);
    Reg::Muls(a3, a3, kLift, all);
    CarryBlock<0>(right + at, keys + at, a0, a1, a2, a3, all);
    CarryBlock<1>(right + at, keys + at, a0, a1, a2, a3, all);
    CarryBlock<2>(right + at, keys + at, a0, a1, a2, a3, all);
    CarryBlock<3>(right + at, keys + at, a0, a1, a2, a3, all);
  }
}

// The pack's diagonal matrices of the decay over the chunk.
__simd_vf__ inline void DecayDiagonals(UbHalves diagonals, UbFloats decayed) {
  constexpr float kSide = 16.0f;
  MaskReg all = Reg::CreateMask<float>(), chosen;
  Vector column, zero, d, x;
  // Each lane's column within its matrix.
  Reg::Arange(column, 0.0f);
  Reg::Muls(x, column, 1.0f / kSide, all);
  Reg::Truncate<float, RoundMode::CAST_FLOOR>(x, x, all);
  Reg::Axpy(column, x, -kSide, all);
  Reg::Duplicate(zero, 0.0f);
  for (uint16_t r = 0; r < kBlock; ++r) {
    Reg::Compares<float, CMPMODE::EQ>(chosen, column, 0.0f, all);
    for (uint16_t half = 0; half < 2; ++half) {
      Reg::LoadAlign(d, decayed + half * kRepeatFloats);
      Reg::Muls(d, d, kLift, all);
      Reg::Select(x, d, zero, chosen);
      StoreSplit(diagonals + r * 2 * kKeyDim + half * kRepeatFloats, x, all);
    }
    Reg::Adds(column, column, -1.0f, all);
  }
}

// out = o * scale * weight * sigmoid(gate)
__simd_vf__ inline void ScaleAndGate(UbHalves out, UbHalves o, UbHalves gate, UbFloats scales,
                                     UbFloats weight, uint16_t rows) {
  MaskReg all = Reg::CreateMask<float>();
  Vector zero, w, x, g, scale;
  Reg::Duplicate(zero, 0.0f);
  for (uint16_t half = 0; half < 2; ++half) {
    Reg::LoadAlign(w, weight + half * kRepeatFloats);
    for (uint16_t r = 0; r < rows; ++r) {
      const uint32_t at = r * kKeyDim + half * kRepeatFloats;
      LoadFloats(g, gate + at, all);
      Reg::ExpSub(g, zero, g, all);
      Reg::Adds(g, g, 1.0f, all);
      LoadFloats(x, o + at, all);
      LoadOne(scale, scales + r);
      Reg::Mul(x, x, scale, all);
      Reg::Mul(x, x, w, all);
      Reg::Div(x, x, g, all);
      StoreRounded(out + at, x, all);
    }
  }
}

}  // namespace chunk
}  // namespace k3
