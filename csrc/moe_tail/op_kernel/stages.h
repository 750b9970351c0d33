// The vector cores' stages, before and after the product.
#pragma once

#include "common/matmul_dequantize.h"
#include "common/token_row.h"
#include "window.h"

namespace k3 {
namespace tail {

using Values = InUb<0, kMaxRow * kFloat>;
using InSlots = InUb<Values::kEnd, kMaxRow * kFloat, 4>;
using OutSlots = InUb<InSlots::kEnd + kBankSkew, kMaxRow * kBf16, 2>;
using Scratch = InUb<OutSlots::kEnd, (kMaxRow + kRowScratch) * kFloat>;
using Gamma = InUb<Scratch::kEnd, kMaxRow * kFloat>;
using ColumnScales = InUb<Gamma::kEnd, MatmulTiling::kMaxTileColumns * kFloat>;

class Stages {
 public:
  __aicore__ inline Stages(const Addresses& at, const Sizes& sizes)
      : at_(at), t_(sizes), core_(GetBlockIdx()) {
    if (core_ < t_.window) in_.Load(Gamma::Get(), Dense(Global(at.normWeight), t_.up.depth * kBf16), kBf16);
  }

  // The cores take the tokens in turn.
  __aicore__ inline void Normalize(const Window& window) {
    const uint32_t width = t_.up.depth;
    for (uint32_t token = core_; token < window.Count(); token += GetBlockNum()) {
      in_.Load(values_, window.X().Slice(token, 1), kBf16);
      Barrier();
      RmsNormRow(values_, Gamma::Get(), width, t_.epsilon, Scratch::Get());
      GmRows latent = window.Latents().Slice(token, 1);
      if (IsInt8(t_.up)) {
        const LocalTensor<int8_t> out = out_.Acquire<int8_t>();
        QuantizeRow(out, out[width].ReinterpretCast<float>(), values_, width, Scratch::Get());
        latent.bytes += kBlockBytes;
        out_.Send(latent);
      } else {
        out_.Store(latent, values_, kBf16);
        Barrier();
      }
    }
  }

  __aicore__ inline void Dequantize(const Window& window, uint16_t ready) {
    TileDequantizer<InSlots, OutSlots, Values, Scratch, ColumnScales>(in_, out_).Run(
        t_.up, {window.Sums(), window.Scales(), at_.weightScale, window.Y()}, ready);
  }

 private:
  const Addresses& at_;
  const Sizes& t_;
  const uint32_t core_;
  const Floats values_ = Values::Get();
  InQueue<InSlots> in_;
  OutQueue<OutSlots> out_;
};

}  // namespace tail
}  // namespace k3
