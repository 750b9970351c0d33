// The vector functions of replay on A5. A pair of rows is a token's key and then its query.
#pragma once

#include "common/kda_registers.h"
#include "kda_decode_tiling.h"

namespace k3 {
namespace reg {

// One block more than a row, so that the same block of eight rows lies in eight banks.
constexpr uint32_t kStatePitch = kKeyDim + kBlockFloats;
// The scores of key i against the pair of token t are at i * kScorePitch + 2 t.
constexpr uint32_t kScorePitch = 2 * kDecodeMaxTokens;

// Decays each key to the last token, and leaves the product of all decays in `total`.
__simd_vf__ inline void DecayToEnd(__ubuf__ float* total, __ubuf__ float* keys, __ubuf__ float* decays,
                                   uint16_t tokens) {
  MaskReg all = Reg::CreateMask<float>();
  Row later, key, decay;
  Fill(later, 1.0f);
  for (uint16_t i = 0; i < tokens; ++i) {
    const uint32_t at = (tokens - 1 - i) * kKeyDim;
    Load(key, keys + at, all);
    Load(decay, decays + at, all);
    Mul(key, key, later, all);
    Mul(later, later, decay, all);
    Store(keys + at, key, all);
  }
  Store(total, later, all);
}

// Decays each pair from before the first token, and adds `padding` pairs of zeros.
__simd_vf__ inline void DecayFromStart(__ubuf__ float* decayed, __ubuf__ float* pairs, __ubuf__ float* decays,
                                       uint16_t tokens, uint16_t padding) {
  MaskReg all = Reg::CreateMask<float>();
  Row sofar, decay;
  Pair<Row> pair;
  Fill(sofar, 1.0f);
  for (uint16_t t = 0; t < tokens; ++t) {
    Load(decay, decays + t * kKeyDim, all);
    Load(pair, pairs + 2 * t * kKeyDim, all);
    Mul(sofar, sofar, decay, all);
    Mul(pair, pair, sofar, all);
    Store(decayed + 2 * t * kKeyDim, pair, all);
  }
  Fill(pair, 0.0f);
  for (uint16_t t = 0; t < padding; ++t) Store(decayed + 2 * (tokens + t) * kKeyDim, pair, all);
}

// S = S * decay + the sum of u k^T over the tokens, on eight rows of S at a time.
__simd_vf__ inline void Fold(__ubuf__ float* state, __ubuf__ float* decays, __ubuf__ float* updates,
                             __ubuf__ float* keys, uint16_t tokens, uint16_t eights) {
  MaskReg all = Reg::CreateMask<float>();
  Row decay, key;
  Eight low, high, u;
  Load(decay, decays, all);
  for (uint16_t i = 0; i < eights; ++i) {
    __ubuf__ float* rows = state + 8 * i * kStatePitch;
    Load(low, rows, all, kStatePitch);
    Mul(low, low, decay.first, all);
    Load(high, rows + kRepeatFloats, all, kStatePitch);
    Mul(high, high, decay.second, all);
    for (uint16_t j = 0; j < tokens; ++j) {
      Load(key, keys + j * kKeyDim, all);
      Load<Span::kValue>(u, updates + j * kKeyDim + 8 * i, all, 1);
      MulAddDst(low, u, key.first, all);
      MulAddDst(high, u, key.second, all);
    }
    Store(rows, low, all, kStatePitch);
    Store(rows + kRepeatFloats, high, all, kStatePitch);
  }
}

// One block from each of sixteen rows of S.
__simd_callee__ inline void LoadColumn(Two& s, __ubuf__ float* at, MaskReg& all) {
  constexpr uint32_t kStride = kStatePitch / kBlockFloats;
  Reg::LoadAlign<float, Reg::DataCopyMode::DATA_BLOCK_COPY>(s.first, at, kStride, all);
  Reg::LoadAlign<float, Reg::DataCopyMode::DATA_BLOCK_COPY>(s.second, at + 8 * kStatePitch, kStride, all);
}

// products = x S^T, for eight rows of x and sixteen of S at a time. Each block of a register sums for one row
// of S, so eight results share one sum across lanes.
__simd_vf__ inline void Multiply(__ubuf__ float* products, __ubuf__ float* x, __ubuf__ float* state,
                                 uint16_t eights, uint16_t sixteens) {
  constexpr uint16_t kLaterBlocks = kKeyDim / kBlockFloats - 1;
  MaskReg all = Reg::CreateMask<float>();
  Two s;
  Eight blocks;
  Pair<Eight> sums;
  for (uint16_t i = 0; i < eights; ++i) {
    for (uint16_t r = 0; r < sixteens; ++r) {
      __ubuf__ float* left = x + 8 * i * kKeyDim;
      __ubuf__ float* right = state + 16 * r * kStatePitch;
      LoadColumn(s, right, all);
      Load<Span::kBlock>(blocks, left, all, kKeyDim);
      Mul(sums.first, blocks, s.first, all);
      Mul(sums.second, blocks, s.second, all);
      for (uint16_t c = 0; c < kLaterBlocks; ++c) {
        LoadColumn(s, right + (c + 1) * kBlockFloats, all);
        Load<Span::kBlock>(blocks, left + (c + 1) * kBlockFloats, all, kKeyDim);
        MulAddDst(sums.first, blocks, s.first, all);
        MulAddDst(sums.second, blocks, s.second, all);
      }
      SumBlocks(sums, sums, all);
      Store<Span::kBlock>(products + 8 * i * kKeyDim + 16 * r, sums.first, all, kKeyDim);
      Store<Span::kBlock>(products + 8 * i * kKeyDim + 16 * r + 8, sums.second, all, kKeyDim);
    }
  }
}

__simd_callee__ inline void StoreScores(__ubuf__ float* scores, __ubuf__ float* pair, Row& key,
                                        MaskReg& all) {
  Pair<Two> halves;
  Two dots;
  Load(halves.first, pair, all, kKeyDim);
  Load(halves.second, pair + kRepeatFloats, all, kKeyDim);
  Dot(dots, halves, key, all);
  Store<Span::kValue>(scores, dots, all, 1);
}

// Each key meets its own pair and all later ones, and takes on their decays as it goes.
__simd_vf__ inline void Score(__ubuf__ float* scores, __ubuf__ float* pairs, __ubuf__ float* decays,
                              uint16_t tokens) {
  MaskReg all = Reg::CreateMask<float>();
  Row key, decay;
  for (uint16_t i = 0; i < tokens; ++i) {
    const uint16_t later = tokens - 1 - i;
    Load(key, pairs + 2 * i * kKeyDim, all);
    StoreScores(scores + i * kScorePitch + 2 * i, pairs + 2 * i * kKeyDim, key, all);
    for (uint16_t step = 0; step < later; ++step) {
      const uint32_t t = i + 1 + step;
      Load(decay, decays + t * kKeyDim, all);
      Mul(key, key, decay, all);
      StoreScores(scores + i * kScorePitch + 2 * t, pairs + 2 * t * kKeyDim, key, all);
    }
  }
}

// Forward substitution, which turns each pair of products into the token's u and o.
__simd_vf__ inline void Solve(__ubuf__ float* products, __ubuf__ float* scores, __ubuf__ float* values,
                              __ubuf__ float* betas, uint16_t tokens) {
  MaskReg all = Reg::CreateMask<float>();
  Row ks, o, u, v;
  Vector beta, akk, aqk;
  for (uint16_t t = 0; t < tokens; ++t) {
    Load(ks, products + 2 * t * kKeyDim, all);
    Load(o, products + (2 * t + 1) * kKeyDim, all);
    // A hardware loop cannot take another's counter as its bound.
    const uint16_t earlier = t;
    for (uint16_t i = 0; i < earlier; ++i) {
      Load(u, products + 2 * i * kKeyDim, all);
      Load<Span::kValue>(akk, scores + i * kScorePitch + 2 * t, all);
      Load<Span::kValue>(aqk, scores + i * kScorePitch + 2 * t + 1, all);
      MulAddDst(ks, u, akk, all);
      MulAddDst(o, u, aqk, all);
    }
    Load(v, values + t * kKeyDim, all);
    Load<Span::kValue>(beta, betas + t * kBlockFloats, all);
    Load<Span::kValue>(aqk, scores + t * kScorePitch + 2 * t + 1, all);
    Sub(u, v, ks, all);
    Mul(u, u, beta, all);
    MulAddDst(o, u, aqk, all);
    Store(products + 2 * t * kKeyDim, u, all);
    Store(products + (2 * t + 1) * kKeyDim, o, all);
    Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
  }
}

}  // namespace reg
}  // namespace k3
