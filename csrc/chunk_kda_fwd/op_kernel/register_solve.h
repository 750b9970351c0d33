// The whole solve in A5's registers. X = [Z, P^T] is W^T [Kend, Aqk^T], and from the last token down
//
//   X[j] = -beta[j] ([Kend, Aqk^T][j] + sum over i > j of Akk[i, j] X[i])
//
// This is substitution in float32, so W itself is never formed. A row of X is three registers. Four rows are
// summed at once, which gives twelve multiply-adds for seven loads.
//
// Row j of `scores` holds Aqk[i, j] and Akk[i, j] in turn, for each i. X[j] replaces row j of `keys`, and the
// first half of that row of `scores`.
#pragma once

#include "register_functions.h"

namespace k3 {
namespace chunk {

// A row of the result: the two parts of Z, and P^T.
constexpr uint32_t kSolvedRow = 2 * kKeyDim + kChunk;

struct RowOfX {
  Row z;
  Vector p;
};
using RowsAtOnce = reg::Pair<reg::Pair<RowOfX>>;

template <typename Rows>
constexpr uint32_t kRowsOf = 1;
template <typename Rows>
constexpr uint32_t kRowsOf<reg::Pair<Rows>> = 2 * kRowsOf<Rows>;

// Each -beta gets a block of its own, as its raw value has.
template <typename T, bool Sigmoid>
__simd_vf__ inline void MinusBetas(UbFloats minusBeta, __ubuf__ T* raw, float scale) {
  MaskReg all = Reg::CreateMask<float>();
  Reg::RegTensor<T> given;
  Vector beta, zero, minusScale;
  Reg::Duplicate(zero, 0.0f);
  Reg::Duplicate(minusScale, -scale);
  for (uint16_t i = 0; i < kChunk / kRepeatBlocks; ++i) {
    if constexpr (sizeof(T) == sizeof(float)) {
      Reg::LoadAlign(beta, raw + i * kRepeatFloats);
    } else {
      Reg::LoadAlign(given, raw + i * 2 * kRepeatFloats);
      Reg::Cast<float, T, kFromBfloat16>(beta, given, all);
    }
    if constexpr (Sigmoid) {
      reg::MulBySigmoid(beta, minusScale, beta, zero, all);
    } else {
      Reg::Muls(beta, beta, -1.0f, all);
    }
    Reg::StoreAlign(minusBeta + i * kRepeatFloats, beta, all);
  }
}

// In the calls on several rows, j is the first.
__simd_callee__ inline void Begin(RowOfX& sum, uint32_t j, UbFloats keys, UbFloats scores, MaskReg& all) {
  Vector akk;
  Load(sum.z, keys + j * kKeyDim, all);
  Reg::LoadAlign<float, LoadDist::DIST_DINTLV_B32>(sum.p, akk, scores + j * kLeftRows);
}
template <typename Rows>
__simd_callee__ inline void Begin(reg::Pair<Rows>& sums, uint32_t j, UbFloats keys, UbFloats scores,
                                  MaskReg& all) {
  Begin(sums.second, j + kRowsOf<Rows>, keys, scores, all);
  Begin(sums.first, j, keys, scores, all);
}

// sum += Akk[i, j] X[i]
__simd_callee__ inline void AddTo(RowOfX& sum, uint32_t j, RowOfX& x, uint32_t i, UbFloats scores,
                                  MaskReg& all) {
  Vector akk;
  LoadOne(akk, scores + j * kLeftRows + 2 * i + 1);
  MulAddDst(sum.z, x.z, akk, all);
  Reg::MulAddDst(sum.p, x.p, akk, all);
}
template <typename Rows>
__simd_callee__ inline void AddTo(reg::Pair<Rows>& sums, uint32_t j, RowOfX& x, uint32_t i, UbFloats scores,
                                  MaskReg& all) {
  AddTo(sums.second, j + kRowsOf<Rows>, x, i, scores, all);
  AddTo(sums.first, j, x, i, scores, all);
}
template <typename Sums, typename Rows>
__simd_callee__ inline void AddTo(Sums& sums, uint32_t j, reg::Pair<Rows>& x, uint32_t i, UbFloats scores,
                                  MaskReg& all) {
  AddTo(sums, j, x.second, i + kRowsOf<Rows>, scores, all);
  AddTo(sums, j, x.first, i, scores, all);
}

// `count` rows of X from the UB, from row `last` down.
__simd_callee__ inline void AddStored(RowsAtOnce& sums, uint32_t j, uint32_t last, uint16_t count,
                                      UbFloats keys, UbFloats scores, MaskReg& all) {
  RowOfX x;
  for (uint16_t n = 0; n < count; ++n) {
    const uint32_t i = last - n;
    Load(x.z, keys + i * kKeyDim, all);
    Reg::LoadAlign(x.p, scores + i * kLeftRows);
    AddTo(sums, j, x, i, scores, all);
  }
}

// Turns sums that lack only each other's terms into X. `tokens` numbers the lanes.
__simd_callee__ inline void Finish(RowOfX& x, uint32_t j, Reg::RegTensor<int32_t>& tokens, UbFloats,
                                   UbFloats minusBeta, MaskReg& all) {
  MaskReg later;
  Vector factor;
  LoadOne(factor, minusBeta + j * kBlockFloats);
  Mul(x.z, x.z, factor, all);
  // The mask writes zeros for the earlier queries, whose entries can be anything.
  Reg::Compares<int32_t, CMPMODE::GE>(later, tokens, static_cast<int32_t>(j), all);
  Reg::Mul(x.p, x.p, factor, later);
}
template <typename Rows>
__simd_callee__ inline void Finish(reg::Pair<Rows>& x, uint32_t j, Reg::RegTensor<int32_t>& tokens,
                                   UbFloats scores, UbFloats minusBeta, MaskReg& all) {
  Finish(x.second, j + kRowsOf<Rows>, tokens, scores, minusBeta, all);
  AddTo(x.first, j, x.second, j + kRowsOf<Rows>, scores, all);
  Finish(x.first, j, tokens, scores, minusBeta, all);
}

// The high part, and a row of K further on the low part.
__simd_callee__ inline void StoreSplit(UbHalves to, Vector& x, MaskReg& all) {
  Reg::RegTensor<bfloat16_t> high;
  Vector low;
  Split(high, low, x, all);
  Reg::StoreAlign<bfloat16_t, StoreDist::DIST_PACK_B32>(to, high, all);
  StoreRounded(to + kKeyDim, low, all);
}

__simd_callee__ inline void Keep(RowOfX& x, uint32_t j, UbHalves solved, UbFloats keys, UbFloats scores,
                                 MaskReg& all) {
  Store(keys + j * kKeyDim, x.z, all);
  Reg::StoreAlign(scores + j * kLeftRows, x.p, all);
  StoreSplit(solved + j * kSolvedRow, x.z.first, all);
  StoreSplit(solved + j * kSolvedRow + kRepeatFloats, x.z.second, all);
  StoreRounded(solved + j * kSolvedRow + 2 * kKeyDim, x.p, all);
}
template <typename Rows>
__simd_callee__ inline void Keep(reg::Pair<Rows>& x, uint32_t j, UbHalves solved, UbFloats keys,
                                 UbFloats scores, MaskReg& all) {
  Keep(x.second, j + kRowsOf<Rows>, solved, keys, scores, all);
  Keep(x.first, j, solved, keys, scores, all);
}

__simd_vf__ inline void Substitute(UbHalves solved, UbFloats keys, UbFloats scores, UbFloats minusBeta) {
  constexpr uint16_t kRows = kRowsOf<RowsAtOnce>;
  MaskReg all = Reg::CreateMask<float>();
  RowsAtOnce x;
  Reg::RegTensor<int32_t> tokens;
  Reg::Arange(tokens, 0);
  for (uint16_t group = 0; group < kChunk / kRows; ++group) {
    // A `?:` would keep the compiler from making this a hardware loop.
    const uint16_t recent = !!group * kRows, older = group * kRows - recent;
    const uint32_t j = kChunk - (group + 1) * kRows;
    Begin(x, j, keys, scores, all);
    // The barrier drains the core. That costs less here than behind the last group's dependent rows.
    AddStored(x, j, kChunk - 1, older, keys, scores, all);
    Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
    AddStored(x, j, kChunk - 1 - older, recent, keys, scores, all);
    Finish(x, j, tokens, scores, minusBeta, all);
    Keep(x, j, solved, keys, scores, all);
  }
}

}  // namespace chunk
}  // namespace k3
