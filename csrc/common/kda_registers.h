// KDA's steps as A5's vector functions, and the parts from which they are made.
#pragma once

#include "common/kda_arguments.h"
#include "common/register_groups.h"

namespace k3 {
namespace reg {

// The K channels of a token, or a row of the state.
using Row = Two;
static_assert(kVectors<Row> * kRepeatFloats == kKeyDim);

// y = numerator * sigmoid(x), which with x as the numerator is SiLU.
template <typename G, typename Numerator>
__simd_callee__ inline void MulBySigmoid(G& y, Numerator& numerator, G& x, Vector& zero, MaskReg& all) {
  G e;
  ExpSub(e, zero, x, all);
  Adds(e, e, 1.0f, all);
  Div(y, numerator, e, all);
}

// <a, b> in the first lane. With groups, the rows come as their lower and upper halves.
template <typename G, typename H>
__simd_callee__ inline void Dot(G& dot, Pair<G>& a, Pair<H>& b, MaskReg& all) {
  Mul(dot, a.first, b.first, all);
  MulAddDst(dot, a.second, b.second, all);
  SumLanes(dot, dot, all);
}

// x *= scale / sqrt(<x, x> + epsilon). A row whose squares overflow becomes NaN, and not zeros.
__simd_callee__ inline void Normalise(Row& x, float scale, float epsilon, MaskReg& all) {
  Vector squares, factor;
  Dot(squares, x, x, all);
  Spread(squares, squares, all);
  Muls(factor, squares, 0.0f, all);
  Adds(squares, squares, epsilon, all);
  Adds(factor, factor, scale, all);
  Sqrt(squares, squares, all);
  Div(factor, factor, squares, all);
  Mul(x, x, factor, all);
}

// max(x, 0) + ln(1 + y) with y = exp(-|x|). What 1 + y rounds away is added back, as in gate.h.
__simd_callee__ inline void Softplus(Row& x, Vector& zero, MaskReg& all) {
  Row y, sum, kept;
  Abs(y, x, all);
  Maxs(x, x, 0.0f, all);
  ExpSub(y, zero, y, all);
  Adds(sum, y, 1.0f, all);
  Adds(kept, sum, -1.0f, all);
  Ln(sum, sum, all);
  Sub(y, y, kept, all);
  Add(x, x, y, all);
  Add(x, x, sum, all);
}

// A head's constants for its gate, from what Gate::CopyConstants leaves in the UB.
struct GateConstants {
  Vector zero, lowerBound, rate;
  Row bias;
};

template <int32_t Form>
__simd_callee__ inline void LoadGate(GateConstants& c, __ubuf__ float* constants, uint16_t hasBias,
                                     float lowerBound, MaskReg& all) {
  if constexpr (Form != kGateGiven) {
    Fill(c.zero, 0.0f);
    Fill(c.lowerBound, lowerBound);
    Load<Span::kValue>(c.rate, constants, all);
    Exp(c.rate, c.rate, all);
    Fill(c.bias, 0.0f);
    for (uint16_t i = 0; i < hasBias; ++i) Load(c.bias, constants + kBlockFloats, all);
  }
}

template <int32_t Form>
__simd_callee__ inline void ToLogDecay(Row& g, GateConstants& c, MaskReg& all) {
  if constexpr (Form == kGateBounded) {
    Add(g, g, c.bias, all);
    Mul(g, g, c.rate, all);
    MulBySigmoid(g, c.lowerBound, g, c.zero, all);
  } else if constexpr (Form == kGateSoftplus) {
    Add(g, g, c.bias, all);
    Softplus(g, c.zero, all);
    Mul(g, g, c.rate, all);
    Muls(g, g, -1.0f, all);
  }
}

// y = the sum of four tokens' inputs, the oldest first, times their taps.
template <typename G>
__simd_callee__ inline void ApplyTaps(G& y, Pair<Pair<G>>& taps, G& a, G& b, G& c, G& d, MaskReg& all) {
  Mul(y, a, taps.first.first, all);
  MulAddDst(y, b, taps.first.second, all);
  MulAddDst(y, c, taps.second.first, all);
  MulAddDst(y, d, taps.second.second, all);
}

// y[t] = SiLU(sum over w of taps[w] * x[t + w]) for the channels of one G. The rows of x and of the taps are
// `pitch` elements apart. Four tokens at a time share their inputs' loads.
template <typename G, typename Out>
__simd_callee__ inline void ConvolveSilu(__ubuf__ Out* y, uint32_t yPitch, __ubuf__ bfloat16_t* x,
                                         __ubuf__ float* taps, uint32_t pitch, uint16_t tokens,
                                         MaskReg& all) {
  const uint16_t fours = tokens / 4, rest = tokens % 4;
  Vector zero;
  G a, b, c, d;
  Pair<Pair<G>> w, sums;
  Fill(zero, 0.0f);
  Load(w.first.first, taps, all);
  Load(w.first.second, taps + pitch, all);
  Load(w.second.first, taps + 2 * pitch, all);
  Load(w.second.second, taps + 3 * pitch, all);
  Load(a, x, all);
  Load(b, x + pitch, all);
  Load(c, x + 2 * pitch, all);
  for (uint16_t i = 0; i < fours; ++i) {
    const uint32_t t = 4 * i;
    Load(d, x + (t + 3) * pitch, all);
    ApplyTaps(sums.first.first, w, a, b, c, d, all);
    Load(a, x + (t + 4) * pitch, all);
    ApplyTaps(sums.first.second, w, b, c, d, a, all);
    Load(b, x + (t + 5) * pitch, all);
    ApplyTaps(sums.second.first, w, c, d, a, b, all);
    Load(c, x + (t + 6) * pitch, all);
    ApplyTaps(sums.second.second, w, d, a, b, c, all);
    MulBySigmoid(sums, sums, sums, zero, all);
    Store(y + t * yPitch, sums.first.first, all);
    Store(y + (t + 1) * yPitch, sums.first.second, all);
    Store(y + (t + 2) * yPitch, sums.second.first, all);
    Store(y + (t + 3) * yPitch, sums.second.second, all);
  }
  for (uint16_t i = 0; i < rest; ++i) {
    const uint32_t t = 4 * fours + i;
    G sum;
    Load(a, x + t * pitch, all);
    Load(b, x + (t + 1) * pitch, all);
    Load(c, x + (t + 2) * pitch, all);
    Load(d, x + (t + 3) * pitch, all);
    ApplyTaps(sum, w, a, b, c, d, all);
    MulBySigmoid(sum, sum, sum, zero, all);
    Store(y + t * yPitch, sum, all);
  }
}

// The same for `strips` of such channels, side by side.
template <typename G, typename Out>
__simd_vf__ inline void ConvolveStrips(__ubuf__ Out* y, uint32_t yPitch, __ubuf__ bfloat16_t* x,
                                       __ubuf__ float* taps, uint32_t pitch, uint16_t tokens,
                                       uint16_t strips) {
  MaskReg all = Reg::CreateMask<float>();
  for (uint16_t i = 0; i < strips; ++i) {
    const uint32_t column = i * kVectors<G> * kRepeatFloats;
    ConvolveSilu<G>(y + column, yPitch, x + column, taps + column, pitch, tokens, all);
  }
}

// Each token's decay, and its sigmoid(beta) in a block. A raw beta is the first value of a block.
template <int32_t Form>
__simd_vf__ inline void ActivateGates(__ubuf__ float* decays, __ubuf__ float* betas,
                                      __ubuf__ bfloat16_t* gate, __ubuf__ bfloat16_t* rawBetas,
                                      __ubuf__ float* constants, uint16_t hasBias, float lowerBound,
                                      uint16_t tokens) {
  MaskReg all = Reg::CreateMask<float>();
  GateConstants c;
  Vector zero, one, beta;
  Reg::RegTensor<bfloat16_t> narrow;
  Row g;
  LoadGate<Form>(c, constants, hasBias, lowerBound, all);
  Fill(zero, 0.0f);
  Fill(one, 1.0f);
  for (uint16_t t = 0; t < tokens; ++t) {
    Load(g, gate + t * kKeyDim, all);
    ToLogDecay<Form>(g, c, all);
    Exp(g, g, all);
    Store(decays + t * kKeyDim, g, all);
    Reg::LoadAlign<bfloat16_t, LoadDist::DIST_BRC_B16>(narrow,
                                                       rawBetas + t * (kBlockBytes / sizeof(bfloat16_t)));
    Reg::Cast<float, bfloat16_t, kFromBfloat16>(beta, narrow, all);
    MulBySigmoid(beta, one, beta, zero, all);
    Store<Span::kBlock>(betas + t * kBlockFloats, beta, all);
  }
}

__simd_vf__ inline void NormaliseRows(__ubuf__ float* x, uint16_t rows, float scale, float epsilon) {
  MaskReg all = Reg::CreateMask<float>();
  Row row;
  for (uint16_t r = 0; r < rows; ++r) {
    Load(row, x + r * kKeyDim, all);
    Normalise(row, scale, epsilon, all);
    Store(x + r * kKeyDim, row, all);
  }
}

// out = scale o / sqrt(<o, o> + epsilon) * weight * sigmoid(gate). The rows of o are `pitch` floats apart.
__simd_vf__ inline void GatedNorm(__ubuf__ bfloat16_t* out, __ubuf__ float* o, uint32_t pitch,
                                  __ubuf__ bfloat16_t* gate, __ubuf__ float* weight, uint16_t rows,
                                  float scale, float epsilon) {
  MaskReg all = Reg::CreateMask<float>();
  Vector zero;
  Row w, x, g;
  Fill(zero, 0.0f);
  Load(w, weight, all);
  for (uint16_t r = 0; r < rows; ++r) {
    Load(x, o + r * pitch, all);
    Load(g, gate + r * kKeyDim, all);
    MulBySigmoid(g, w, g, zero, all);
    Normalise(x, scale, epsilon, all);
    Mul(x, x, g, all);
    Store(out + r * kKeyDim, x, all);
  }
}

// S *= decay;  u = beta (v - S k);  S += u k^T;  o = S q, in three passes, whose chains are short. The first
// takes both products with the old S. `sums` has room for two values of each row.
__simd_vf__ inline void DeltaStep(__ubuf__ float* state, __ubuf__ float* outputs, __ubuf__ float* key,
                                  __ubuf__ float* query, __ubuf__ float* decays, __ubuf__ float* values,
                                  __ubuf__ float* betas, __ubuf__ float* sums, uint16_t eights) {
  const uint16_t fours = 2 * eights;
  __ubuf__ float* qs = sums + 8 * eights;
  MaskReg all = Reg::CreateMask<float>();
  Row k, q, decay, decayed;
  Vector beta, qk, u, v, o;
  Pair<Four> s;
  Four column;
  Load(k, key, all);
  Load(q, query, all);
  Load(decay, decays, all);
  Load<Span::kValue>(beta, betas, all);
  Dot(qk, q, k, all);
  Spread(qk, qk, all);
  Mul(decayed, k, decay, all);
  Mul(q, q, decay, all);
  for (uint16_t i = 0; i < fours; ++i) {
    Load(s.first, state + 4 * i * kKeyDim, all, kKeyDim);
    Load(s.second, state + 4 * i * kKeyDim + kRepeatFloats, all, kKeyDim);
    Dot(column, s, decayed, all);
    Store<Span::kValue>(sums + 4 * i, column, all, 1);
    Dot(column, s, q, all);
    Store<Span::kValue>(qs + 4 * i, column, all, 1);
  }
  Reg::LocalMemBar<Reg::MemType::VEC_ALL, Reg::MemType::VEC_ALL>();
  for (uint16_t i = 0; i < eights; ++i) {
    Load<Span::kBlock>(u, sums + 8 * i, all);
    Load<Span::kBlock>(v, values + 8 * i, all);
    Load<Span::kBlock>(o, qs + 8 * i, all);
    Sub(u, v, u, all);
    Mul(u, u, beta, all);
    MulAddDst(o, u, qk, all);
    Store<Span::kBlock>(sums + 8 * i, u, all);
    Store<Span::kBlock>(outputs + 8 * i, o, all);
  }
  Reg::LocalMemBar<Reg::MemType::VEC_STORE, Reg::MemType::VEC_LOAD>();
  for (uint16_t i = 0; i < fours; ++i) {
    __ubuf__ float* rows = state + 4 * i * kKeyDim;
    Load(s.first, rows, all, kKeyDim);
    Load(s.second, rows + kRepeatFloats, all, kKeyDim);
    Load<Span::kValue>(column, sums + 4 * i, all, 1);
    Mul(s.first, s.first, decay.first, all);
    Mul(s.second, s.second, decay.second, all);
    MulAddDst(s.first, column, k.first, all);
    MulAddDst(s.second, column, k.second, all);
    Store(rows, s.first, all, kKeyDim);
    Store(rows + kRepeatFloats, s.second, all, kKeyDim);
  }
}

}  // namespace reg
}  // namespace k3
