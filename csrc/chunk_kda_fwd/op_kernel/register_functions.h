// The arithmetic of the operands and of the norm in A5's registers.
// Each loop is kept to short chains of instructions, so that the core can overlap many of its rounds.
#pragma once

#include "common/kda_inputs.h"
#include "common/kda_registers.h"
#include "workspace.h"

namespace k3 {
namespace chunk {

using reg::Row;
using reg::Span;
using UbFloats = __ubuf__ float*;
using UbHalves = __ubuf__ bfloat16_t*;

// The cube's operands are NZ. A row more than they have keeps their columns of fractals in different banks.
// Their channels are in another order than the inputs', which the sums over them do not notice.
constexpr uint32_t kLeftStride = kLeftRows / 2 + 1, kRightStride = kRightRows + 1;

// x = high + low, where high is bfloat16.
__simd_callee__ inline void Split(Reg::RegTensor<bfloat16_t>& high, Vector& low, Vector& x, MaskReg& all) {
  Reg::Cast<bfloat16_t, float, kToBfloat16>(high, x, all);
  Reg::Cast<float, bfloat16_t, kFromBfloat16>(low, high, all);
  Reg::Sub(low, x, low, all);
}

__simd_callee__ inline void StoreSquares(UbFloats sum, UbHalves row, MaskReg& all) {
  Row x;
  Vector squares;
  Load(x, row, all);
  Dot(squares, x, x, all);
  reg::Store<Span::kValue>(sum, squares, all);
}

// scale / sqrt(sum + epsilon) for 64 sums of squares, or NaN where they have overflowed.
__simd_callee__ inline void ToScales(UbFloats scales, UbFloats sums, float scale, float epsilon,
                                     MaskReg& all) {
  Vector sum, x;
  Reg::LoadAlign(sum, sums);
  Reg::Muls(x, sum, 0.0f, all);
  Reg::Adds(x, x, scale, all);
  Reg::Adds(sum, sum, epsilon, all);
  Reg::Sqrt(sum, sum, all);
  Reg::Div(x, x, sum, all);
  Reg::StoreAlign(scales, x, all);
}

// decay = exp(lowerBound * sigmoid(exp(A_log) * (gate + bias))). With L2Norm, `scales` takes the factors of
// 64 queries and 64 keys. Their sums use the ports that Exp and Div leave idle. `decayed` is set for the
// start of the chunk.
template <bool L2Norm>
__simd_vf__ inline void DecaysAndScales(UbFloats decay, UbFloats decayed, UbFloats scales, UbFloats sums,
                                        UbHalves q, UbHalves k, UbHalves gate, UbFloats constants,
                                        uint16_t hasBias, float lowerBound, float scale, uint16_t rows) {
  MaskReg all = Reg::CreateMask<float>();
  reg::GateConstants c;
  Row x;
  Fill(x, 1.0f / kLift);
  Store(decayed, x, all);
  LoadGate<kGateBounded>(c, constants, hasBias, lowerBound, all);
  Reg::Muls(c.rate, c.rate, -1.0f, all);
  Mul(c.bias, c.bias, c.rate, all);
  for (uint16_t r = 0; r < rows; ++r) {
    Load(x, gate + r * kKeyDim, all);
    Reg::MulDstAdd(x.first, c.rate, c.bias.first, all);
    Reg::MulDstAdd(x.second, c.rate, c.bias.second, all);
    Exp(x, x, all);
    if constexpr (L2Norm) StoreSquares(sums + r, q + r * kKeyDim, all);
    Adds(x, x, 1.0f, all);
    Div(x, c.lowerBound, x, all);
    if constexpr (L2Norm) StoreSquares(sums + kChunk + r, k + r * kKeyDim, all);
    Exp(x, x, all);
    Store(decay + r * kKeyDim, x, all);
  }
  if constexpr (L2Norm) {
    Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
    ToScales(scales, sums, scale, kL2Epsilon, all);
    ToScales(scales + kChunk, sums + kChunk, 1.0f, kL2Epsilon, all);
  }
}

// Leaves a scaled query or key in x. x D goes to `left`, and x decayed from the start of the chunk to
// `packed`.
__simd_callee__ inline void StoreDecayed(UbHalves left, UbHalves packed, Row& x, UbHalves raw, UbFloats scale,
                                         Row& d, Row& before, MaskReg& all) {
  Row y;
  Vector factor;
  Load(x, raw, all);
  LoadOne(factor, scale);
  Mul(x, x, factor, all);
  Mul(y, x, d, all);
  StoreNzRow(left, y.first, y.second, kLeftStride, all);
  Mul(y, y, before, all);
  Store(packed, y, all);
}

// Two blocks. `left` and `packed` get each token's query and then its key. `keys` brings each token's decay,
// and takes k / D. `across` takes the decay over each block. `decayed` has that from the start of the chunk,
// divided by the lift, and is brought up to date.
__simd_vf__ inline void LeftOperands(UbHalves left, UbHalves packed, UbFloats keys, UbFloats across,
                                     UbFloats decayed, UbHalves q, UbHalves k, UbFloats scales) {
  MaskReg all = Reg::CreateMask<float>();
  Row before, d, x;
  Load(before, decayed, all);
  for (uint16_t block = 0; block < 2; ++block) {
    Fill(d, kLift);
    for (uint16_t i = 0; i < kBlock; ++i) {
      const uint32_t r = block * kBlock + i, at = r * kKeyDim;
      Load(x, keys + at, all);
      Mul(d, d, x, all);
      StoreDecayed(left + (2 * r + 1) * kBlock, packed + 2 * at + kKeyDim, x, k + at, scales + kChunk + r, d,
                   before, all);
      Div(x, x, d, all);
      Store(keys + at, x, all);
      StoreDecayed(left + 2 * r * kBlock, packed + 2 * at, x, q + at, scales + r, d, before, all);
    }
    Muls(d, d, 1.0f / kLift, all);
    Store(across + block * kKeyDim, d, all);
    Mul(before, before, d, all);
  }
  Store(decayed, before, all);
}

// If the keys of block `From` reach block `To`, stores one for that block and carries it across.
template <uint32_t From, uint32_t To>
__simd_callee__ inline void Carry(UbHalves right, Row& key, Row& across, MaskReg& all) {
  if constexpr (From <= To) {
    StoreNzRow(right + kBlock * To * (To + 1) / 2 * kBlock, key.first, key.second, kRightStride, all);
    Mul(key, key, across, all);
  }
}

template <uint32_t Block>
__simd_callee__ inline void CarryBlock(UbHalves right, UbFloats keys, reg::Eight& across, MaskReg& all) {
  Row key;
  for (uint16_t i = 0; i < kBlock; ++i) {
    const uint32_t r = Block * kBlock + i;
    Load(key, keys + r * kKeyDim, all);
    Carry<Block, 0>(right + r * kBlock, key, across.first.first, all);
    Carry<Block, 1>(right + r * kBlock, key, across.first.second, all);
    Carry<Block, 2>(right + r * kBlock, key, across.second.first, all);
    Carry<Block, 3>(right + r * kBlock, key, across.second.second, all);
    Store(keys + r * kKeyDim, key, all);
  }
}

// Carries the keys from block to block, and leaves them decayed to the end of the chunk.
__simd_vf__ inline void RightOperands(UbHalves right, UbFloats keys, UbFloats across) {
  MaskReg all = Reg::CreateMask<float>();
  reg::Eight factors;
  Load(factors, across, all);
  Muls(factors.second.second, factors.second.second, kLift, all);
  CarryBlock<0>(right, keys, factors, all);
  CarryBlock<1>(right, keys, factors, all);
  CarryBlock<2>(right, keys, factors, all);
  CarryBlock<3>(right, keys, factors, all);
}

// The pack's diagonal matrices of the decay over the chunk.
__simd_vf__ inline void DecayDiagonals(UbHalves diagonals, UbFloats decayed) {
  MaskReg all = Reg::CreateMask<float>(), chosen;
  Reg::RegTensor<bfloat16_t> high, low;
  Reg::RegTensor<half> zero, entries;
  Reg::RegTensor<int32_t> column, first;
  Vector d, rest;
  // Each lane's column within its matrix.
  Reg::Arange(column, 0);
  Reg::ShiftRights(first, column, int16_t{4}, all);
  Reg::Muls(first, first, int32_t{kBlock}, all);
  Reg::Sub(column, column, first, all);
  Reg::Duplicate(zero, 0);
  for (uint16_t at = 0; at < 2; ++at) {
    Reg::LoadAlign(d, decayed + at * kRepeatFloats);
    Reg::Muls(d, d, kLift, all);
    Split(high, rest, d, all);
    Reg::Cast<bfloat16_t, float, kToBfloat16>(low, rest, all);
    for (uint16_t r = 0; r < kBlock; ++r) {
      __ubuf__ half* to = (__ubuf__ half*)diagonals + r * 2 * kKeyDim + at * kRepeatFloats;
      Reg::Compares<int32_t, CMPMODE::EQ>(chosen, column, static_cast<int32_t>(r), all);
      Reg::Select(entries, (Reg::RegTensor<half>&)high, zero, chosen);
      Reg::StoreAlign<half, StoreDist::DIST_PACK_B32>(to, entries, all);
      Reg::Select(entries, (Reg::RegTensor<half>&)low, zero, chosen);
      Reg::StoreAlign<half, StoreDist::DIST_PACK_B32>(to + kKeyDim, entries, all);
    }
  }
}

// out = scale o / sqrt(<o, o> + epsilon) * weight * sigmoid(gate).
__simd_vf__ inline void NormAndGate(UbHalves out, UbFloats scales, UbFloats sums, UbHalves o, UbHalves gate,
                                    UbFloats weight, float scale, float epsilon, uint16_t rows) {
  MaskReg all = Reg::CreateMask<float>();
  Vector zero, factor;
  Row w, x, g;
  for (uint16_t r = 0; r < rows; ++r) StoreSquares(sums + r, o + r * kKeyDim, all);
  Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
  ToScales(scales, sums, scale, epsilon, all);
  Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
  Reg::Duplicate(zero, 0.0f);
  Load(w, weight, all);
  for (uint16_t r = 0; r < rows; ++r) {
    Load(g, gate + r * kKeyDim, all);
    MulBySigmoid(g, w, g, zero, all);
    Load(x, o + r * kKeyDim, all);
    LoadOne(factor, scales + r);
    Mul(x, x, factor, all);
    Mul(x, x, g, all);
    Store(out + r * kKeyDim, x, all);
  }
}

}  // namespace chunk
}  // namespace k3
