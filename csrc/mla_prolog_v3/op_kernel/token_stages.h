// The vector cores' stages. The cores take a window's tokens in turn.
#pragma once

#include "row.h"

namespace k3 {
namespace prolog {

class TokenStages {
 public:
  __aicore__ inline TokenStages(const Addresses& at, const MlaPrologV3Tiling& tiling, const Window& window)
      : at_(at), t_(tiling), window_(window), core_(GetBlockIdx()), cores_(2 * GetBlockNum()) {}

  // Apart from its stage, so that it is done while the cubes still multiply.
  __aicore__ inline void LoadQueryWeights() {
    if (core_ >= window_.Count()) return;
    LoadWeights(at_.qGamma, t_.qRank, t_.qScale, at_.dqScales, t_.qRank);
    if (!t_.hasSmoothing) return;
    row_.Load(row_.values, Dense(Global(at_.smoothing), t_.qRank * kFloat), kFloat);
    Mul(Gamma::Get(), Gamma::Get(), row_.values, t_.qRank);
    Barrier();
  }

  __aicore__ inline void NormalizeQueryLatents() {
    const GmRows out = window_.QLatent(), scales = window_.Of(at_.qLatentScales, kFloat);
    for (uint32_t token = core_; token < window_.Count(); token += cores_) {
      LoadLatent(token, 0, t_.qRank);
      row_.Normalize(t_.qRank, t_.qEpsilon);
      if (IsInt8(t_.up)) {
        row_.StoreQuantized(out.Slice(token, 1), scales.Slice(token, 1));
      } else {
        row_.Store(out.Slice(token, 1));
      }
    }
  }

  __aicore__ inline void CacheKeys() {
    if (core_ >= window_.Count()) return;
    const uint32_t width = t_.kvRank + t_.ropeDim;
    LoadWeights(at_.kvGamma, t_.kvRank, t_.kvScale, at_.dkvScales, width);
    for (uint32_t token = core_; token < window_.Count(); token += cores_) {
      const int64_t slot = Global<int64_t>(at_.slots).GetValue(window_.First() + token);
      if (slot < 0 || slot >= t_.pages * t_.pageSize) continue;
      LoadLatent(token, t_.qRank, width);
      row_.Normalize(t_.kvRank, t_.kvEpsilon);
      Rotate(token, t_.kvRank, 1);
      Cast(row_.outQueue.Acquire<bfloat16_t>(), row_.values, RoundMode::CAST_RINT, width);
      Barrier();
      row_.outQueue.Publish();
      const LocalTensor<uint8_t> key = row_.outQueue.Receive<uint8_t>();
      CopyOut(InCache(at_.kvCache, t_.kvCache, slot, t_.kvRank), key);
      CopyOut(InCache(at_.krCache, t_.krCache, slot, t_.ropeDim), key[t_.kvRank * kBf16]);
      row_.outQueue.Release();
    }
  }

  // The part of each head that the cubes go on to absorb.
  __aicore__ inline void DequantizeQueries() {
    FinishHeads(0, t_.nopeDim, window_.Queries(), t_.nopeDim + t_.ropeDim, false);
  }

  __aicore__ inline void WriteRopeQueries() {
    FinishHeads(t_.nopeDim, t_.ropeDim, window_.Of(at_.queryRope, t_.heads * t_.ropeDim * kBf16), t_.ropeDim,
                true);
  }

 private:
  static constexpr uint32_t kChunk = kBlockBytes / kBf16;
  static constexpr uint32_t kMaxRepeats = 255;

  __aicore__ inline void LoadWeights(GM_ADDR gamma, uint32_t rank, float scale, GM_ADDR weightScales,
                                     uint32_t width) {
    row_.Load(Gamma::Get(), Dense(Global(gamma), rank * kBf16), kBf16);
    Muls(Gamma::Get(), Gamma::Get(), scale, rank);
    if (IsInt8(t_.down)) row_.Load(WeightScales::Get(), Dense(Global(weightScales), width * kFloat), kFloat);
  }

  __aicore__ inline void LoadLatent(uint32_t token, uint32_t column, uint32_t width) {
    const Bytes sums = window_.LatentSums().Slice(token, 1).data;
    for (uint32_t part = 0; part < t_.down.parts; ++part) {
      row_.inQueue.Request(Dense(sums[(part * t_.down.width + column) * kFloat], width * kFloat));
    }
    if (IsInt8(t_.down)) {
      row_.AddUp<int32_t>(t_.down.parts, width);
      row_.Dequantize(window_.Of(at_.xScales, kFloat).Slice(token, 1), width);
    } else {
      row_.AddUp<float>(t_.down.parts, width);
    }
  }

  __aicore__ inline void Rotate(uint32_t token, uint32_t column, uint32_t heads) {
    if (!t_.hasRope) return;
    const uint32_t bytes = t_.ropeDim * kBf16;
    row_.Rotate(column, heads, window_.Of(at_.cos, bytes).Slice(token, 1),
                window_.Of(at_.sin, bytes).Slice(token, 1));
  }

  __aicore__ inline GmRows InCache(GM_ADDR cache, const CacheStrides& strides, int64_t slot,
                                   uint32_t width) const {
    const int64_t element = slot / t_.pageSize * strides.page + slot % t_.pageSize * strides.token;
    return {Global(cache)[element * kBf16], width / kChunk, kBlockBytes, strides.chunk * kBf16};
  }

  // Takes `width` columns of each head from the up projection to `out`, as many heads at a time as fit a row.
  __aicore__ inline void FinishHeads(uint32_t column, uint32_t width, const GmRows& out, uint32_t outHeadDim,
                                     bool rotates) {
    if (core_ >= window_.Count()) return;
    const uint32_t headDim = t_.nopeDim + t_.ropeDim, group = Lesser(kMaxRow / width, kMaxRepeats);
    const GmRows sums = window_.QuerySums();
    for (uint32_t head = 0; head < t_.heads; head += group) {
      const uint32_t heads = Lesser(group, t_.heads - head), first = head * headDim + column;
      if (IsInt8(t_.up)) {
        const GmRows scales{Global(at_.uqScales)[first * kFloat], heads, width * kFloat, headDim * kFloat};
        row_.Load(WeightScales::Get(), scales, kFloat);
      }
      for (uint32_t token = core_; token < window_.Count(); token += cores_) {
        const Bytes source = sums.Slice(token, 1).data;
        if (IsInt8(t_.up)) {
          row_.inQueue.Request({source[first * kFloat], heads, width * kFloat, headDim * kFloat});
          row_.AddUp<int32_t>(1, heads * width);
          row_.Dequantize(window_.Of(at_.qLatentScales, kFloat).Slice(token, 1), heads * width);
        } else {
          row_.Load(row_.values, {source[first * kBf16], heads, width * kBf16, headDim * kBf16}, kBf16);
        }
        if (rotates) Rotate(token, 0, heads);
        row_.Store(
            {out.Slice(token, 1).data[head * outHeadDim * kBf16], heads, width * kBf16, outHeadDim * kBf16});
      }
    }
  }

  const Addresses& at_;
  const MlaPrologV3Tiling& t_;
  const Window& window_;
  const uint32_t core_;
  const uint32_t cores_;
  Row row_;
};

}  // namespace prolog
}  // namespace k3
