// The whole solve in A5's registers. X = [Z, P^T] is W^T [Kend, Aqk^T], and from the last token down
//
//   X[j] = -beta[j] ([Kend, Aqk^T][j] + sum over i > j of Akk[i, j] X[i])
//
// This is substitution in float32, so W itself is never formed. A row of X is three registers. Four rows are
// summed at once, which gives twelve multiply-adds for seven loads.
#pragma once

#include "register_functions.h"

namespace k3 {
namespace chunk {

constexpr uint32_t kRowsAtOnce = 4;
// A row of the result: the two parts of Z, and P^T.
constexpr uint32_t kSolvedRow = 2 * kKeyDim + kChunk;

// Row j of `scores` holds Aqk[i, j] and Akk[i, j] in turn, for each i. X[j] replaces row j of `keys`, and the
// first half of that row of `scores`.
__simd_callee__ inline UbFloats Akk(UbFloats scores, uint32_t i, uint32_t j) {
  return scores + j * kLeftRows + 2 * i + 1;
}

// `token` is each lane's i - j, and goes on to the row before.
__simd_callee__ inline void BeginRow(Vector& z0, Vector& z1, Vector& p, Vector& token, Vector& zero,
                                     UbFloats keys, UbFloats scores, uint32_t j, MaskReg& all) {
  MaskReg later;
  Vector akk;
  Reg::LoadAlign(z0, keys + j * kKeyDim);
  Reg::LoadAlign(z1, keys + j * kKeyDim + kRepeatFloats);
  Reg::LoadAlign<float, LoadDist::DIST_DINTLV_B32>(p, akk, scores + j * kLeftRows);
  // Zeros are selected, not multiplied in: the entries of earlier queries can be huge.
  Reg::Compares<float, CMPMODE::GE>(later, token, 0.0f, all);
  Reg::Select(p, p, zero, later);
  Reg::Adds(token, token, 1.0f, all);
}

__simd_callee__ inline void AddRow(Vector& z0, Vector& z1, Vector& p, Vector& x0, Vector& x1, Vector& xp,
                                   UbFloats weight, MaskReg& all) {
  Vector w;
  LoadOne(w, weight);
  Reg::MulAddDst(z0, x0, w, all);
  Reg::MulAddDst(z1, x1, w, all);
  Reg::MulAddDst(p, xp, w, all);
}

__simd_callee__ inline void EndRow(Vector& z0, Vector& z1, Vector& p, UbHalves solved, UbFloats keys,
                                   UbFloats scores, UbFloats minusBeta, uint32_t j, MaskReg& all) {
  Vector factor;
  LoadOne(factor, minusBeta + j);
  Reg::Mul(z0, z0, factor, all);
  Reg::Mul(z1, z1, factor, all);
  Reg::Mul(p, p, factor, all);
  Reg::StoreAlign(keys + j * kKeyDim, z0, all);
  Reg::StoreAlign(keys + j * kKeyDim + kRepeatFloats, z1, all);
  Reg::StoreAlign(scores + j * kLeftRows, p, all);
  StoreSplit(solved + j * kSolvedRow, z0, all);
  StoreSplit(solved + j * kSolvedRow + kRepeatFloats, z1, all);
  StoreRounded(solved + j * kSolvedRow + 2 * kKeyDim, p, all);
}

__simd_vf__ inline void Substitute(UbHalves solved, UbFloats keys, UbFloats scores, UbFloats minusBeta) {
  MaskReg all = Reg::CreateMask<float>();
  Vector a0, a1, ap, b0, b1, bp, c0, c1, cp, d0, d1, dp, x0, x1, xp, token, zero;
  Reg::Duplicate(zero, 0.0f);
  Reg::Arange(token, -63.0f);
  for (uint16_t group = 0; group < kChunk / kRowsAtOnce; ++group) {
    const uint16_t done = group * kRowsAtOnce;
    const uint32_t a = kChunk - 1 - done, b = a - 1, c = a - 2, d = a - 3;
    BeginRow(a0, a1, ap, token, zero, keys, scores, a, all);
    BeginRow(b0, b1, bp, token, zero, keys, scores, b, all);
    BeginRow(c0, c1, cp, token, zero, keys, scores, c, all);
    BeginRow(d0, d1, dp, token, zero, keys, scores, d, all);
    Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
    for (uint16_t n = 0; n < done; ++n) {
      const uint32_t i = a + 1 + n;
      Reg::LoadAlign(x0, keys + i * kKeyDim);
      Reg::LoadAlign(x1, keys + i * kKeyDim + kRepeatFloats);
      Reg::LoadAlign(xp, scores + i * kLeftRows);
      AddRow(a0, a1, ap, x0, x1, xp, Akk(scores, i, a), all);
      AddRow(b0, b1, bp, x0, x1, xp, Akk(scores, i, b), all);
      AddRow(c0, c1, cp, x0, x1, xp, Akk(scores, i, c), all);
      AddRow(d0, d1, dp, x0, x1, xp, Akk(scores, i, d), all);
    }
    EndRow(a0, a1, ap, solved, keys, scores, minusBeta, a, all);
    AddRow(b0, b1, bp, a0, a1, ap, Akk(scores, a, b), all);
    AddRow(c0, c1, cp, a0, a1, ap, Akk(scores, a, c), all);
    AddRow(d0, d1, dp, a0, a1, ap, Akk(scores, a, d), all);
    EndRow(b0, b1, bp, solved, keys, scores, minusBeta, b, all);
    AddRow(c0, c1, cp, b0, b1, bp, Akk(scores, b, c), all);
    AddRow(d0, d1, dp, b0, b1, bp, Akk(scores, b, d), all);
    EndRow(c0, c1, cp, solved, keys, scores, minusBeta, c, all);
    AddRow(d0, d1, dp, c0, c1, cp, Akk(scores, c, d), all);
    EndRow(d0, d1, dp, solved, keys, scores, minusBeta, d, all);
  }
}

}  // namespace chunk
}  // namespace k3
