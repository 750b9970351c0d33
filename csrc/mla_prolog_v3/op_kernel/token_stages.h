// The vector cores' stages. Each core has the same run of a window's tokens in all but one of them.
//
// All cores read the same norms and scales, and queue for them. So a stage's are loaded apart from it, while
// the cubes still multiply.
#pragma once

#include "common/matmul_dequantize.h"
#include "row.h"

namespace k3 {
namespace prolog {

class TokenStages {
 public:
  __aicore__ inline TokenStages(const Addresses& at, const StagesTiling& tiling, const Window& window,
                                Row& row)
      : at_(at), t_(tiling), products_(tiling.products), window_(window), row_(row) {
    const uint32_t share = DivideUp<uint32_t>(window.Count(), GetTaskRatio() * GetBlockNum());
    first_ = Lesser<uint32_t>(GetBlockIdx() * share, window.Count());
    count_ = Lesser(share, window.Count() - first_);
  }

  __aicore__ inline void PrepareNorms() {
    if (count_ == 0) return;
    LoadGamma(Gamma::Get(), at_.qGamma, t_.qRank, t_.qScale);
    LoadDownScales(WeightScales::Get(), at_.dqScales, products_.downQ);
    LoadGamma(KeyGamma::Get(), at_.kvGamma, t_.kvRank, t_.kvScale);
    LoadDownScales(KeyScales::Get(), at_.dkvScales, products_.downKv);
    if (IsInt8(products_.downQ)) row_.LoadFactors(XScales::Get(), Own(window_.Of(at_.xScales, kFloat)));
    firstSlot_ = Slot(0);
    if (!t_.hasSmoothing) return;
    row_.Load(row_.values, Dense(Global(at_.smoothing), t_.qRank * kFloat), kFloat);
    Mul(Gamma::Get(), Gamma::Get(), row_.values, t_.qRank);
    Barrier();
  }

  __aicore__ inline void NormalizeQueryLatents() {
    for (uint32_t i = 0; i < count_; ++i) {
      LoadLatent(products_.downQ, window_.QLatentSums(), WeightScales::Get(), i);
      RmsNormRow(row_.values, Gamma::Get(), t_.qRank, t_.qEpsilon, Scratch::Get());
      if (IsInt8(products_.up)) {
        row_.StoreQuantized(Token(window_.QLatent(), i), QScales::Get()[i * kBlockFloats]);
        CopyOut(Token(window_.QLatentScales(), i), QScales::Get<uint8_t>()[i * kBlockBytes]);
      } else {
        row_.Store(Token(window_.QLatent(), i));
      }
    }
  }

  __aicore__ inline void CacheKeys() {
    for (uint32_t i = 0; i < count_; ++i) {
      const int64_t slot = i == 0 ? firstSlot_ : Slot(i);
      if (slot < 0 || slot >= t_.pages * t_.pageSize) continue;
      LoadLatent(products_.downKv, window_.KeySums(), KeyScales::Get(), i);
      RmsNormRow(row_.values, KeyGamma::Get(), t_.kvRank, t_.kvEpsilon, Scratch::Get());
      Rotate(i, t_.kvRank, 1);
      Cast(row_.outQueue.Acquire<bfloat16_t>(), row_.values, RoundMode::CAST_RINT, t_.kvRank + t_.ropeDim);
      Barrier();
      row_.outQueue.Publish();
      const LocalTensor<uint8_t> key = row_.outQueue.Receive<uint8_t>();
      CopyOut(InCache(at_.kvCache, t_.kvCache, slot, t_.kvRank), key);
      CopyOut(InCache(at_.krCache, t_.krCache, slot, t_.ropeDim), key[t_.kvRank * kBf16]);
      row_.outQueue.Release();
    }
  }

  // Only for an int8 up projection. These are not this core's tokens, but its cube's tiles.
  __aicore__ inline void DequantizeQueries(uint16_t ready) {
    if (count_ > 0) row_.StoreFactors(Own(window_.Of(at_.qLatentScales, kFloat)), QScales::Get());
    TileDequantizer<InSlots, OutSlots, Values, Scratch, WeightScales>(row_.inQueue, row_.outQueue)
        .Run(products_.up, {window_.QuerySums(), window_.QLatentScales(), at_.uqScales, window_.Queries()},
             ready);
  }

  __aicore__ inline void WriteRopeQueries() {
    const uint32_t headBytes = (t_.nopeDim + t_.ropeDim) * kBf16, outBytes = window_.RopeStride() * kBf16;
    const uint32_t bytes = t_.ropeDim * kBf16, inRow = Lesser(kMaxRow / t_.ropeDim, kMaxRepeats);
    for (uint32_t i = 0; i < count_; ++i) {
      const GmRows source{Token(window_.Queries(), i).data[t_.nopeDim * kBf16], t_.heads, bytes, headBytes};
      const GmRows target{Token(window_.QueryRope(), i).data, t_.heads, bytes, outBytes};
      for (uint32_t head = 0; head < t_.heads; head += inRow) {
        const uint32_t heads = Lesser(inRow, t_.heads - head);
        row_.Load(row_.values, source.Slice(head, heads), kBf16);
        Rotate(i, 0, heads);
        row_.Store(target.Slice(head, heads));
      }
    }
  }

 private:
  static constexpr uint32_t kChunk = kBlockBytes / kBf16;
  static constexpr uint32_t kMaxRepeats = 255;

  __aicore__ inline int64_t Slot(uint32_t i) const {
    const int64_t token = window_.First() + first_ + i;
    return t_.slotsAreInt64 ? Global<int64_t>(at_.slots).GetValue(token)
                            : Global<int32_t>(at_.slots).GetValue(token);
  }
  __aicore__ inline GmRows Own(const GmRows& rows) const { return rows.Slice(first_, count_); }
  __aicore__ inline GmRows Token(const GmRows& rows, uint32_t i) const { return rows.Slice(first_ + i, 1); }

  __aicore__ inline void LoadGamma(const Floats& target, GM_ADDR gamma, uint32_t rank, float scale) {
    row_.Load(target, Dense(Global(gamma), rank * kBf16), kBf16);
    Muls(target, target, scale, rank);
  }

  __aicore__ inline void LoadDownScales(const Floats& target, GM_ADDR scales, const MatmulTiling& down) {
    if (IsInt8(down)) row_.Load(target, Dense(Global(scales), down.width * kFloat), kFloat);
  }

  __aicore__ inline void LoadLatent(const MatmulTiling& down, const GmRows& sums, const Floats& scales,
                                    uint32_t i) {
    if (!IsInt8(down)) return row_.AddUp<float>(Token(sums, i).data, down.parts, down.width);
    row_.AddUp<int32_t>(Token(sums, i).data, down.parts, down.width);
    DequantizeRow(row_.values, row_.values.ReinterpretCast<int32_t>(), scales,
                  XScales::Get()[i * kBlockFloats], down.width);
  }

  __aicore__ inline void Rotate(uint32_t i, uint32_t column, uint32_t heads) {
    if (!t_.hasRope) return;
    const uint32_t bytes = t_.ropeDim * kBf16;
    row_.Rotate(column, heads, Token(window_.Of(at_.cos, bytes), i), Token(window_.Of(at_.sin, bytes), i));
  }

  __aicore__ inline GmRows InCache(GM_ADDR cache, const CacheStrides& strides, int64_t slot,
                                   uint32_t width) const {
    const int64_t element = slot / t_.pageSize * strides.page + slot % t_.pageSize * strides.token;
    return {Global(cache)[element * kBf16], width / kChunk, kBlockBytes, strides.chunk * kBf16};
  }

  const Addresses& at_;
  const StagesTiling& t_;
  const ProductsTiling& products_;
  const Window& window_;
  Row& row_;
  uint32_t first_;
  uint32_t count_;
  int64_t firstSlot_ = 0;
};

}  // namespace prolog
}  // namespace k3
