// The vector core's buffers, and what it does to the one float32 row that it holds.
// Each step is done with the row when it returns.
#pragma once

#include "common/rows.h"
#include "common/transfer.h"
#include "tensors.h"

namespace k3 {
namespace prolog {

using InSlots = InUb<0, kMaxRow * kFloat, kMaxSplits>;
using OutSlots = InUb<InSlots::kEnd, kMaxRow * kBf16, 2>;
using Values = InUb<OutSlots::kEnd + kBankSkew, kMaxRow * kFloat>;
using Scratch = InUb<Values::kEnd + kBankSkew, kMaxRow * kFloat>;
using Gamma = InUb<Scratch::kEnd, kMaxRow * kFloat>;
using WeightScales = InUb<Gamma::kEnd, kMaxRow * kFloat>;
using Cosines = InUb<WeightScales::kEnd, kMaxRopeDim * kFloat>;
using Sines = InUb<Cosines::kEnd, kMaxRopeDim * kFloat>;
using Partials = InUb<Sines::kEnd, kRepeatFloats * kFloat>;
// One value for the whole row, repeated over its first block.
using Factor = InUb<Partials::kEnd, kRepeatFloats * kFloat>;
static_assert(kMaxRow <= kRepeatFloats * kRepeatFloats, "two reductions must reach one value");

class Row {
 public:
  InQueue<InSlots> inQueue;
  OutQueue<OutSlots> outQueue;
  const Floats values = Values::Get();

  __aicore__ inline void Load(const Floats& target, const GmRows& source, uint32_t elementBytes) {
    inQueue.Load(target, source, elementBytes);
    Barrier();
  }

  __aicore__ inline void Store(const GmRows& target) {
    outQueue.Store(target, values, kBf16);
    Barrier();
  }

  // Takes the total of the `parts` oldest requests.
  template <typename Sum>
  __aicore__ inline void AddUp(uint32_t parts, uint32_t count) {
    const LocalTensor<Sum> total = values.ReinterpretCast<Sum>();
    for (uint32_t part = 0; part < parts; ++part) {
      if (part == 0) {
        DataCopy(total, inQueue.Receive<Sum>(), count);
      } else {
        Add(total, total, inQueue.Receive<Sum>(), count);
      }
      inQueue.Release();
      Barrier();
    }
  }

  // From int32 sums, with a scale for each column in WeightScales, and one for the token.
  __aicore__ inline void Dequantize(const GmRows& tokenScale, uint32_t count) {
    inQueue.Request(tokenScale);
    Brcb(Factor::Get(), inQueue.Receive<float>(), 1, BrcbRepeatParams(1, kRepeatBlocks));
    inQueue.Release();
    Cast(values, values.ReinterpretCast<int32_t>(), RoundMode::CAST_RINT, count);
    Barrier();
    Mul(values, values, WeightScales::Get(), count);
    Barrier();
    ApplyFactor<false>(count);
  }

  __aicore__ inline void Normalize(uint32_t count, float epsilon) {
    const Floats factor = Factor::Get();
    Mul(Scratch::Get(), values, values, count);
    Barrier();
    Mul(values, values, Gamma::Get(), count);
    Reduce<false>(count);
    Muls(factor, factor, 1.0f / static_cast<int32_t>(count), kBlockFloats);
    Barrier();
    Adds(factor, factor, epsilon, kBlockFloats);
    Barrier();
    // The root as m / sqrt(m), so that squares that overflow give a row of NaN and not one of zeros.
    Sqrt(Partials::Get(), factor, kBlockFloats);
    Barrier();
    Div(factor, factor, Partials::Get(), kBlockFloats);
    Barrier();
    ApplyFactor<true>(count);
  }

  // As int8, with a scale that takes the largest magnitude to 127.
  __aicore__ inline void StoreQuantized(const GmRows& target, const GmRows& scale) {
    constexpr float kLeastNormal = 0x1p-126f;
    // The last place of this number is 1, so adding it rounds. The casts that follow are then exact.
    constexpr float kRounder = 0x1.8p23f;
    const uint32_t count = target.bytes;
    const Floats factor = Factor::Get();
    Abs(Scratch::Get(), values, count);
    Barrier();
    Reduce<true>(count);
    Muls(factor, factor, 1.0f / 127, kBlockFloats);
    Barrier();
    Maxs(factor, factor, kLeastNormal, kBlockFloats);
    Barrier();
    DataCopy(outQueue.Acquire<float>(), factor, kBlockFloats);
    outQueue.Send(scale);
    ApplyFactor<true>(count);
    Adds(values, values, kRounder, count);
    Barrier();
    Adds(values, values, -kRounder, count);
    Barrier();
    Cast(Scratch::Get<half>(), values, RoundMode::CAST_RINT, count);
    Barrier();
    Cast(outQueue.Acquire<int8_t>(), Scratch::Get<half>(), RoundMode::CAST_RINT, count);
    outQueue.Send(target);
  }

  // RoPE on `heads` heads from column `first`: pairs (a, b) become halves [a cos - b sin, b cos + a sin].
  __aicore__ inline void Rotate(uint32_t first, uint32_t heads, const GmRows& cosines, const GmRows& sines) {
    const uint32_t width = cosines.bytes / kBf16, pairs = width / 2;
    const Floats x = values[first], cos = Cosines::Get(), sin = Sines::Get();
    const Floats a = Scratch::Get(), b = a[heads * pairs];
    uint64_t kept = 0;
    GatherMask(a, x, kEvenElements, true, heads * width, GatherMaskParams(1, 1, kRepeatBlocks, 0), kept);
    GatherMask(b, x, kOddElements, true, heads * width, GatherMaskParams(1, 1, kRepeatBlocks, 0), kept);
    inQueue.Load(cos, cosines, kBf16);
    Load(sin, sines, kBf16);
    const BinaryRepeatParams strides(1, 1, 1, width / kBlockFloats, pairs / kBlockFloats, 0);
    Muls(sin, sin, -1.0f, pairs);
    Mul(x, a, cos, pairs, heads, strides);
    Mul(x[pairs], b, cos[pairs], pairs, heads, strides);
    Barrier();
    MulAddDst(x, b, sin, pairs, heads, strides);
    MulAddDst(x[pairs], a, sin[pairs], pairs, heads, strides);
    Barrier();
  }

 private:
  static constexpr uint8_t kEvenElements = 1, kOddElements = 2;

  // The sum or the largest of Scratch, into Factor.
  template <bool Largest>
  __aicore__ static inline void Reduce(uint32_t count) {
    const uint32_t whole = count / kRepeatFloats, rest = count % kRepeatFloats;
    const Floats x = Scratch::Get(), partials = Partials::Get();
    if (whole > 0) ReduceRepeats<Largest>(partials, x, kRepeatFloats, whole, kRepeatBlocks);
    if (rest > 0) ReduceRepeats<Largest>(partials[whole], x[count - rest], rest, 1, kRepeatBlocks);
    Barrier();
    // The same repeat eight times fills the block.
    ReduceRepeats<Largest>(Factor::Get(), partials, DivideUp(count, kRepeatFloats), kBlockFloats, 0);
    Barrier();
  }

  template <bool Largest>
  __aicore__ static inline void ReduceRepeats(const Floats& out, const Floats& x, int32_t lanes,
                                              int32_t repeats, int32_t stride) {
    if constexpr (Largest) {
      WholeReduceMax(out, x, lanes, repeats, 1, 1, stride, ReduceOrder::ORDER_ONLY_VALUE);
    } else {
      WholeReduceSum(out, x, lanes, repeats, 1, 1, stride);
    }
  }

  template <bool Divides>
  __aicore__ inline void ApplyFactor(uint32_t count) {
    const BinaryRepeatParams strides(1, 1, 0, kRepeatBlocks, kRepeatBlocks, 0);
    for (uint32_t done = 0; done < count;) {
      const uint32_t lanes = Lesser(kRepeatFloats, count - done), repeats = (count - done) / lanes;
      if constexpr (Divides) {
        Div(values[done], values[done], Factor::Get(), lanes, repeats, strides);
      } else {
        Mul(values[done], values[done], Factor::Get(), lanes, repeats, strides);
      }
      done += lanes * repeats;
    }
    Barrier();
  }
};

}  // namespace prolog
}  // namespace k3
