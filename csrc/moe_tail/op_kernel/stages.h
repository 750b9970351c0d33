// The vector cores' stages, before and after the product.
#pragma once

#include "common/token_row.h"
#include "common/transfer.h"
#include "window.h"

namespace k3 {
namespace tail {

using InSlots = InUb<0, kMaxRow * kFloat, 2>;
using OutSlots = InUb<InSlots::kEnd, kMaxRow * kBf16, 2>;
using Values = InUb<OutSlots::kEnd + kBankSkew, kMaxRow * kFloat>;
using Scratch = InUb<Values::kEnd + kBankSkew, (kMaxRow + kRowScratch) * kFloat>;
using Gamma = InUb<Scratch::kEnd, kMaxRow * kFloat>;
using ColumnScales = InUb<Gamma::kEnd, MatmulTiling::kMaxTileColumns * kFloat>;

// A part of a tile that fills no more than one row of the UB.
struct Patch {
  uint32_t row, rows;
  uint32_t column, columns;

  __aicore__ inline GmRows Of(const GmRows& all, uint32_t elementBytes) const {
    return {all.data[row * all.stride + column * elementBytes], rows, columns * elementBytes, all.stride};
  }
};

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

  // Each core takes its own cube's tiles. `ready` is awaited as late as can
  // be.
  __aicore__ inline void Dequantize(const Window& window, uint16_t ready) {
    bool isReady = false;
    for (MatmulTile tile(t_.up, window.Count(), core_); !tile.Done(); tile.Next()) {
      const uint32_t end = tile.row + tile.rows;
      in_.Load(ColumnScales::Get(),
               Dense(Global(at_.weightScale)[tile.column * kFloat], tile.columns * kFloat), kFloat);
      Barrier();
      Patch patch{tile.row, 0, tile.column, tile.columns};
      for (; patch.row < end; patch.row += patch.rows) {
        patch.rows = Lesser(kMaxRow / patch.columns, end - patch.row);
        MultiplyScales(window.Scales().Slice(patch.row, patch.rows), patch.columns);
        if (!isReady) Await(ready);
        isReady = true;
        Scale(patch.Of(window.Y(), kBf16), patch.Of(window.Sums(), kFloat));
      }
    }
    if (!isReady) Await(ready);
  }

 private:
  // Scratch[row, column] = the token's scale times the column's.
  __aicore__ inline void MultiplyScales(const GmRows& tokenScales, uint32_t columns) {
    in_.Request(tokenScales);
    const Floats scales = in_.Receive<float>();
    const BinaryRepeatParams strides(1, 1, 0, columns / kBlockFloats, 0, 1);
    for (uint32_t c = 0; c < columns; c += kRepeatFloats) {
      Mul(Scratch::Get()[c], ColumnScales::Get()[c], scales, Lesser(kRepeatFloats, columns - c),
          tokenScales.count, strides);
    }
    in_.Release();
  }

  __aicore__ inline void Scale(const GmRows& y, const GmRows& sums) {
    const uint32_t count = sums.count * sums.bytes / kFloat;
    in_.Request(sums);
    Cast(values_, in_.Receive<int32_t>(), RoundMode::CAST_RINT, count);
    in_.Release();
    Barrier();
    Mul(values_, values_, Scratch::Get(), count);
    Barrier();
    out_.Store(y, values_, kBf16);
    Barrier();
  }

  const Addresses& at_;
  const Sizes& t_;
  const uint32_t core_;
  const Floats values_ = Values::Get();
  InQueue<InSlots> in_;
  OutQueue<OutSlots> out_;
};

}  // namespace tail
}  // namespace k3
