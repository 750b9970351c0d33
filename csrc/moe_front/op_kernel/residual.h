// One token's way from the attention's output to the MoE's input, on one vector core.
#pragma once

#include "entry_steps.h"
#include "tensors.h"

namespace k3 {
namespace front {

class Residual {
 public:
  __aicore__ inline Residual(const Tensors& tensors, const MoeFrontTiling& t, Queues& queues, uint32_t token)
      : tensors_(tensors), t_(t), queues_(queues), token_(token), width_(t.router.depth) {}

  __aicore__ inline void Run() {
    // 1. total = running sum + delta. It is the last of the entries z.
    const Entry total = AddDelta();
    // 2. p = softmax(<z, norm_weight * proj_weight> / rms(z))
    float p[kMaxEntries];
    Score(total);
    Softmax(p);
    // 3. mix = sum of p z
    const Floats mix = factors_;
    Mix(mix, total, p);
    // 4. hidden = out_weight * mix / rms(mix)
    const Entry hidden = Normalize(mix);
    // 5. quantized = round(hidden / scale), with scale = max |hidden| / 127
    if (IsInt8(t_.down)) Quantize(hidden);
  }

 private:
  // The rows that the steps take, in their order. The bank's are read twice, and then come from L2.
  __aicore__ inline uint32_t Inputs() const { return 4 + t_.hasDelta + 2 * t_.blocks; }
  __aicore__ inline GmRows Input(uint32_t index) const {
    if (index == 0) return tensors_.RunningSum().Slice(token_, 1);
    if (index == t_.hasDelta) return tensors_.Delta().Slice(token_, 1);
    index -= 1 + t_.hasDelta;
    if (index < 2) return index == 0 ? tensors_.NormWeight() : tensors_.ProjWeight();
    index -= 2;
    if (index == 2u * t_.blocks) return tensors_.OutWeight();
    return tensors_.Bank(index % t_.blocks).Slice(token_, 1);
  }

  // The next of them, which the caller releases. The queue is kept full.
  __aicore__ inline Entry Next() {
    const uint32_t end = Lesser(Inputs(), taken_++ + InSlots::kSlots);
    while (requested_ < end) queues_.in.Request(Input(requested_++));
    return queues_.in.Receive<bfloat16_t>();
  }

  __aicore__ inline void WidenNext(const Floats& target) {
    Cast(target, Next(), RoundMode::CAST_NONE, width_);
    queues_.in.Release();
  }

  // As sqrt(m) / m, so that squares that overflow give NaN and not a row of zeros.
  __aicore__ inline float InverseRms(float squares) const {
    const float mean = squares / static_cast<int32_t>(width_) + t_.epsilon;
    return sqrt(mean) / mean;
  }

  __aicore__ inline Entry AddDelta() {
    WidenNext(work_);
    if (t_.hasDelta) {
      WidenNext(values_);
      Barrier();
      Add(work_, work_, values_, width_);
    }
    Barrier();
    const Entry total = queues_.total.Acquire<bfloat16_t>();
    Cast(total, work_, RoundMode::CAST_RINT, width_);
    queues_.total.Send(tensors_.Total().Slice(token_, 1));
    return total;
  }

  __aicore__ inline void Score(const Entry& total) {
    PrepareMoments();
    WidenNext(factors_);
    WidenNext(values_);
    Barrier();
    Mul(factors_, factors_, values_, width_);
    Barrier();
    for (uint32_t i = 0; i < t_.blocks; ++i) {
      Moments(scalars_[2 * i], Next(), factors_, width_);
      queues_.in.Release();
    }
    Moments(scalars_[2 * t_.blocks], total, factors_, width_);
  }

  // The scalar unit has no exponential.
  __aicore__ inline void Softmax(float* p) {
    const uint32_t entries = t_.blocks + 1;
    float largest = kLowest, sum = 0;
    ScalarAwaitsVector();
    for (uint32_t i = 0; i < entries; ++i) {
      p[i] = scalars_.GetValue(2 * i + 1) * InverseRms(scalars_.GetValue(2 * i));
      largest = Greater(largest, p[i]);
    }
    for (uint32_t i = 0; i < entries; ++i) scalars_.SetValue(i, p[i] - largest);
    VectorAwaitsScalar();
    Exp(scalars_, scalars_, entries);
    ScalarAwaitsVector();
    for (uint32_t i = 0; i < entries; ++i) sum += p[i] = scalars_.GetValue(i);
    for (uint32_t i = 0; i < entries; ++i) p[i] /= sum;
  }

  __aicore__ inline void Mix(const Floats& mix, const Entry& total, const float* p) {
    Cast(values_, total, RoundMode::CAST_NONE, width_);
    Barrier();
    Muls(mix, values_, p[t_.blocks], width_);
    Barrier();
    for (uint32_t i = 0; i < t_.blocks; ++i) {
      AddScaled(mix, Next(), p[i], width_);
      queues_.in.Release();
    }
  }

  __aicore__ inline Entry Normalize(const Floats& mix) {
    WidenNext(values_);
    RmsNormRow(mix, values_, width_, t_.outEpsilon, work_);
    const Entry hidden = queues_.out.Acquire<bfloat16_t>();
    Cast(hidden, mix, RoundMode::CAST_RINT, width_);
    queues_.out.Send(tensors_.Hidden().Slice(token_, 1));
    Barrier();
    return hidden;
  }

  // From the rounded row, as a separate operator would.
  __aicore__ inline void Quantize(const Entry& hidden) {
    Cast(values_, hidden, RoundMode::CAST_NONE, width_);
    Barrier();
    QuantizeRow(queues_.total.Acquire<int8_t>(), queues_.small.Acquire<float>(), values_, width_, work_);
    queues_.total.Send(tensors_.Quantized().Slice(token_, 1));
    queues_.small.Send(tensors_.TokenScales().Slice(token_, 1));
  }

  static constexpr float kLowest = -3e38f;

  const Tensors& tensors_;
  const MoeFrontTiling& t_;
  Queues& queues_;
  const uint32_t token_, width_;
  const Floats values_ = Values::Get(), factors_ = Factors::Get(), work_ = Work::Get();
  const Floats scalars_ = Scalars::Get();
  uint32_t requested_ = 0, taken_ = 0;
};

}  // namespace front
}  // namespace k3
