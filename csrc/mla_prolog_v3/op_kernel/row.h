// The vector core's buffers, and what it does to the one float32 row that it holds.
// Each step is done with the row when it returns.
#pragma once

#include "common/token_row.h"
#include "common/transfer.h"
#include "tensors.h"

namespace k3 {
namespace prolog {

// A3's banks serve 64 KiB each. The row lies in the first, and what it is multiplied with one repeat out of
// step.
using Values = InUb<0, kMaxRow * kFloat>;
using InSlots = InUb<Values::kEnd, kMaxRow * kFloat, kRowsOfSums>;
using OutSlots = InUb<InSlots::kEnd + kBankSkew, kMaxRow * kBf16, 2>;
using Scratch = InUb<OutSlots::kEnd, (kMaxRow + kRowScratch) * kFloat>;
using Gamma = InUb<Scratch::kEnd, kMaxRow * kFloat>;
using WeightScales = InUb<Gamma::kEnd, kMaxRow * kFloat>;
using KeyGamma = InUb<WeightScales::kEnd, kMaxRow * kFloat>;
using KeyScales = InUb<KeyGamma::kEnd, kMaxRow * kFloat>;
using Cosines = InUb<KeyScales::kEnd, kMaxRopeDim * kFloat>;
using Sines = InUb<Cosines::kEnd, kMaxRopeDim * kFloat>;
// A factor for each of this core's tokens: the scale of x, and that of the query's latent.
using XScales = InUb<Sines::kEnd, kMaxOwnTokens * kBlockBytes>;
using QScales = InUb<XScales::kEnd, kMaxOwnTokens * kBlockBytes>;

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

  // Takes the total of a token's `parts` sums, which follow each other.
  template <typename Sum>
  __aicore__ inline void AddUp(const Bytes& sums, uint32_t parts, uint32_t count) {
    const uint32_t inSlot = kMaxRow / count;
    for (uint32_t first = 0; first < parts; first += inSlot)
      inQueue.Request(Dense(sums[first * count * kFloat], Lesser(inSlot, parts - first) * count * kFloat));
    const LocalTensor<Sum> total = values.ReinterpretCast<Sum>();
    for (uint32_t first = 0; first < parts; first += inSlot) {
      const LocalTensor<Sum> terms = inQueue.Receive<Sum>();
      for (uint32_t part = first; part < Lesser(first + inSlot, parts); ++part) {
        if (part == 1 && first == 0) {
          Add(total, terms, terms[count], count);
        } else if (part > 0) {
          Barrier();
          Add(total, total, terms[(part - first) * count], count);
        } else if (Lesser(inSlot, parts) == 1) {
          DataCopy(total, terms, count);
        }
      }
      inQueue.Release();
    }
    Barrier();
  }

  __aicore__ inline void LoadFactors(const Floats& factors, const GmRows& source) {
    inQueue.Request(Dense(source.data, source.count * kFloat));
    ToColumn(factors, inQueue.Receive<float>(), source.count);
    inQueue.Release();
  }

  __aicore__ inline void StoreFactors(const GmRows& target, const Floats& factors) {
    DataCopy(outQueue.Acquire<float>(), factors, target.count * kBlockFloats);
    outQueue.Send(target);
  }

  __aicore__ inline void StoreQuantized(const GmRows& target, const Floats& scale) {
    QuantizeRow(outQueue.Acquire<int8_t>(), scale, values, target.bytes, Scratch::Get());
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
};

}  // namespace prolog
}  // namespace k3
