// The vector core's buffers, and what it does to the one float32 row that it holds.
// Each step is done with the row when it returns.
#pragma once

#include "common/token_row.h"
#include "common/transfer.h"
#include "tensors.h"

namespace k3 {
namespace prolog {

using InSlots = InUb<0, kMaxRow * kFloat, kMaxSplits>;
using OutSlots = InUb<InSlots::kEnd, kMaxRow * kBf16, 2>;
using Values = InUb<OutSlots::kEnd + kBankSkew, kMaxRow * kFloat>;
using Scratch = InUb<Values::kEnd + kBankSkew, (kMaxRow + kRowScratch) * kFloat>;
using Gamma = InUb<Scratch::kEnd, kMaxRow * kFloat>;
using WeightScales = InUb<Gamma::kEnd, kMaxRow * kFloat>;
using Cosines = InUb<WeightScales::kEnd, kMaxRopeDim * kFloat>;
using Sines = InUb<Cosines::kEnd, kMaxRopeDim * kFloat>;
using TokenScale = InUb<Sines::kEnd, kBlockBytes>;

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
    Brcb(Scratch::Get(), inQueue.Receive<float>(), 1, BrcbRepeatParams(1, kRepeatBlocks));
    inQueue.Release();
    Cast(values, values.ReinterpretCast<int32_t>(), RoundMode::CAST_RINT, count);
    Barrier();
    Mul(values, values, WeightScales::Get(), count);
    Barrier();
    ApplyFactor<false>(values, Scratch::Get(), count);
  }

  __aicore__ inline void Normalize(uint32_t count, float epsilon) {
    RmsNormRow(values, Gamma::Get(), count, epsilon, Scratch::Get());
  }

  __aicore__ inline void StoreQuantized(const GmRows& target, const GmRows& scale) {
    QuantizeRow(outQueue.Acquire<int8_t>(), TokenScale::Get(), values, target.bytes, Scratch::Get());
    outQueue.Send(target);
    DataCopy(outQueue.Acquire<float>(), TokenScale::Get(), kBlockFloats);
    outQueue.Send(scale);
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
};

}  // namespace prolog
}  // namespace k3
