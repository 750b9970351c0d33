// K3's attention residual on a vector core: a softmax mix of the bank's entries and the running sum.
//
// Each chip has its own form of the passes over a row:
//
//   AddInto     total = total + x, rounded to bfloat16
//   Moments     sums = <z, z>, <z, w>
//   AddScaled   mix += p z
//   Normalize   out = gamma mix / rms(mix), rounded to bfloat16
#pragma once

#include "common/chip.h"
#if K3_VECTOR_REGISTERS
#include "common/attn_residual_registers.h"
#else
#include "common/attn_residual_basic.h"
#endif

namespace k3 {
namespace residual {

// All are bfloat16, and dense.
struct Addresses {
  GM_ADDR runningSum;  // [token, width]
  GM_ADDR addends[2];
  GM_ADDR bank;        // [token, entry, width]
  GM_ADDR normWeight;  // [width]
  GM_ADDR projWeight;
  GM_ADDR outWeight;
  GM_ADDR total;  // [token, width]
  GM_ADDR out;
};

// For the tokens first, first + step, and so on. It holds Factors and the input queue until it is done.
class AttnResidual {
 public:
  __aicore__ inline AttnResidual(const Addresses& at, const ResidualArguments& a, Queues& queues,
                                 uint32_t first, uint32_t step)
      : at_(at), a_(a), queues_(queues), first_(first), step_(step), width_(a.width) {}

  // Returns the result, which is also on its way out.
  __aicore__ inline Narrow Run(uint32_t token) {
    // 1. total = running sum + addends. It is the last of the entries z.
    const Narrow total = AddUp(token);
    // 2. p = softmax(<z, w> / rms(z)), with w = norm_weight * proj_weight
    float p[ResidualArguments::kMaxEntries];
    if (token == first_) LoadW();
    Score(total);
    Softmax(p);
    // 3. mix = sum of p z
    Mix(total, p);
    // 4. out = out_weight * mix / rms(mix)
    return Finish(token);
  }

 private:
  __aicore__ inline GmRows Row(GM_ADDR rows, int64_t index = 0) const {
    const uint32_t bytes = width_ * sizeof(bfloat16_t);
    return Dense(Global(rows)[index * bytes], bytes);
  }
  __aicore__ inline GmRows Entry(uint32_t token, uint32_t entry) const {
    return Row(at_.bank, int64_t{token} * a_.bankEntries + entry);
  }

  // Requests the rows in the order in which the steps take them. The bank's come twice, and then from L2.
  __aicore__ inline bool RequestNext() {
    const uint32_t terms = a_.addends + 1, perToken = terms + 2 * a_.blocks + a_.normalizes;
    const uint32_t index = requested_ < terms ? requested_ : requested_ - 2;
    if (requested_ == terms || requested_ == terms + 1) {
      queues_.in.Request(Row(requested_ == terms ? at_.normWeight : at_.projWeight));
      return true;
    }
    const uint32_t token = first_ + index / perToken * step_, i = index % perToken;
    if (token >= a_.tokens) return false;
    if (i < terms) {
      queues_.in.Request(Row(i < a_.addends ? at_.addends[i] : at_.runningSum, token));
    } else {
      queues_.in.Request(i < terms + 2 * a_.blocks ? Entry(token, (i - terms) % a_.blocks)
                                                   : Row(at_.outWeight));
    }
    return true;
  }

  // The next row, which the caller releases. The queue is kept full, also from one token to the next.
  __aicore__ inline Narrow Next() {
    while (requested_ < taken_ + InSlots::kSlots && RequestNext()) ++requested_;
    ++taken_;
    return queues_.in.Receive<bfloat16_t>();
  }

  // Two addends are added to each other first, as a separate operator would add them.
  __aicore__ inline Narrow AddUp(uint32_t token) {
    const Narrow total = queues_.total.Acquire<bfloat16_t>();
    DataCopy(total, Next(), width_);
    queues_.in.Release();
    Barrier();
    for (uint32_t i = 0; i < a_.addends; ++i) {
      AddInto(total, Next(), width_);
      queues_.in.Release();
    }
    queues_.total.Publish();
    const Raw sent = queues_.total.Receive<uint8_t>();
    CopyOut(Row(at_.total, token), sent);
    if (a_.writeIndex >= 0) CopyOut(Entry(token, a_.writeIndex), sent);
    queues_.total.Release();
    return total;
  }

  __aicore__ inline void LoadW() {
    PrepareSums();
    Cast(w_, Next(), RoundMode::CAST_NONE, width_);
    queues_.in.Release();
    Cast(Values::Get(), Next(), RoundMode::CAST_NONE, width_);
    queues_.in.Release();
    Barrier();
    Mul(w_, w_, Values::Get(), width_);
    Barrier();
  }

  __aicore__ inline void Score(const Narrow& total) {
    for (uint32_t i = 0; i < a_.blocks; ++i) {
      Moments(scalars_[2 * i], Next(), w_, width_);
      queues_.in.Release();
    }
    Moments(scalars_[2 * a_.blocks], total, w_, width_);
  }

  // The scalar unit has no exponential.
  __aicore__ inline void Softmax(float* p) {
    const uint32_t entries = a_.blocks + 1;
    float largest = kLowest, sum = 0;
    ScalarAwaitsVector();
    for (uint32_t i = 0; i < entries; ++i) {
      p[i] = scalars_.GetValue(2 * i + 1) * InverseRms(scalars_.GetValue(2 * i), width_, a_.epsilon);
      largest = Greater(largest, p[i]);
    }
    for (uint32_t i = 0; i < entries; ++i) scalars_.SetValue(i, p[i] - largest);
    VectorAwaitsScalar();
    Exp(scalars_, scalars_, entries);
    ScalarAwaitsVector();
    for (uint32_t i = 0; i < entries; ++i) {
      p[i] = scalars_.GetValue(i);
      sum += p[i];
    }
    for (uint32_t i = 0; i < entries; ++i) p[i] /= sum;
  }

  __aicore__ inline void Mix(const Narrow& total, const float* p) {
    AddScaled<true>(mix_, total, p[a_.blocks], width_);
    for (uint32_t i = 0; i < a_.blocks; ++i) {
      AddScaled<false>(mix_, Next(), p[i], width_);
      queues_.in.Release();
    }
  }

  __aicore__ inline Narrow Finish(uint32_t token) {
    const Narrow out = queues_.out.Acquire<bfloat16_t>();
    if (a_.normalizes) {
      Normalize(out, mix_, Next(), width_, a_.outEpsilon);
      queues_.in.Release();
    } else {
      Cast(out, mix_, RoundMode::CAST_RINT, width_);
    }
    queues_.out.Send(Row(at_.out, token));
    return out;
  }

  static constexpr float kLowest = -3e38f;

  const Addresses& at_;
  const ResidualArguments& a_;
  Queues& queues_;
  const uint32_t first_, step_, width_;
  const Floats w_ = Factors::Get(), mix_ = Work::Get(), scalars_ = Scalars::Get();
  uint32_t requested_ = 0, taken_ = 0;
};

}  // namespace residual
}  // namespace k3
