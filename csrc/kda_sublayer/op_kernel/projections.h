// The vector cores' part in the projections: int8 tokens before the products, and bfloat16 results after
// them.
#pragma once

#include "common/token_row.h"
#include "common/transfer.h"
#include "kda_decode/op_kernel/ub_plan.h"
#include "tensors.h"

namespace k3 {
namespace sublayer {

constexpr uint32_t kTileRows = 16;
constexpr uint32_t kTileBytes = 24 * kKiB;

// The decode's first states arrive meanwhile, so this keeps to the UB and the events that it leaves free.
constexpr int32_t kFirstEvent = decode::kTokensEvent;
// A slot holds a token, or all splits of a tile of sums and behind them its columns' scales.
using In = InUb<decode::kFreeUb, kTileBytes + kRowBytes, 2>;
using Out = InUb<In::kEnd, kTileRows*(kKeyDim + kMaxLocalHeads) * kBf16, 2>;
using TokenScales = InUb<Out::kEnd, kMaxTokens * kBlockBytes>;
// Only before the first decode.
using Row = InUb<0, kMaxHidden * sizeof(float)>;
using RowScratch = InUb<Row::kEnd + kBankSkew, (kMaxHidden + kRowScratch) * sizeof(float)>;
static_assert(kMaxHidden <= Out::kBytes && kMaxHidden * kBf16 <= In::kBytes);

class Projections {
 public:
  __aicore__ inline Projections(const Products& t, const Tensors& tensors, GM_ADDR qkvScales)
      : t_(t), tensors_(tensors), qkvScales_(Global(qkvScales)) {}

  // x = scale * int8, with a scale for each token.
  __aicore__ inline void Quantize() {
    const Floats row = Row::Get(), scale = TokenScales::Get();
    for (uint32_t token = GetBlockIdx(); token < t_.tokens; token += Cores()) {
      in_.Load(row, tensors_.X().Slice(token, 1), kBf16);
      Barrier();
      QuantizeRow(out_.Acquire<int8_t>(), scale, row, tensors_.Hidden(), RowScratch::Get());
      out_.Send(tensors_.QuantizedX().Slice(token, 1));
      out_.Store(tensors_.TokenScales().Slice(token, 1), scale, sizeof(float));
    }
  }

  // [f_a x, beta] = the sum over the splits. Their rows are padded to whole blocks, and so lie as in the UB.
  __aicore__ inline void AddUpLowRank() {
    const uint32_t splits = t_.lowRank.parts, bytes = t_.lowRank.width * kSum;
    const uint32_t step = TileRows(splits, t_.lowRankStride);
    for (uint32_t token = GetBlockIdx() * step; token < t_.tokens; token += Cores() * step) {
      const uint32_t rows = Lesser(step, t_.tokens - token), count = rows * t_.lowRankStride;
      Request(in_.Acquire<uint8_t>(), Columns(tensors_.LowRankSums(), 0, bytes).Slice(token, rows), splits,
              bytes, count);
      in_.Publish();
      const Floats total = AddUp(in_.Receive<float>(), splits, count);
      out_.Store(Dense(tensors_.LowRank().Slice(token, rows).data, count * kBf16), total, kBf16);
      in_.Release();
    }
  }

  __aicore__ inline void LoadTokenScales() {
    in_.Load(TokenScales::Get(), tensors_.TokenScales(), sizeof(float));
  }

  // q, k, v and the output gate of a group's heads = the sum over the splits, times the scales of int8.
  __aicore__ inline void AddUpHeads(uint32_t group) {
    const uint32_t width = tensors_.GroupChannels(), heads = width / kKeyDim;
    const uint32_t step = TileRows(Greater(t_.qkv.parts, t_.outputGate.parts), kKeyDim);
    const uint32_t across = kGate * heads, tiles = across * DivideUp<uint32_t>(t_.tokens, step);
    for (uint32_t tile = GetBlockIdx(); tile < tiles; tile += Cores()) {
      const uint32_t projection = tile % across / heads, column = tile % heads * kKeyDim;
      const uint32_t token = tile / across * step, rows = Lesser(step, t_.tokens - token);
      const uint32_t channel = group * width + column, count = rows * kKeyDim;
      const MatmulTiling& tiling = tensors_.TilingOf(projection);
      const bool isInt8 = tiling.elementBytes == 1;

      const Raw slot = in_.Acquire<uint8_t>();
      const uint32_t firstScale = projection * tensors_.Channels() + channel;
      if (isInt8) CopyIn(slot[kTileBytes], Dense(qkvScales_[firstScale * sizeof(float)], kRowBytes));
      Request(slot, Columns(tensors_.Sums(group, projection), column * kSum, kRowBytes).Slice(token, rows),
              tiling.parts, width * kSum, count);
      in_.Publish();

      const Floats total = in_.Receive<float>();
      if (isInt8) {
        Dequantize(AddUp(total.ReinterpretCast<int32_t>(), tiling.parts, count), token, rows);
      } else {
        AddUp(total, tiling.parts, count);
      }
      const GmRows target = Columns(tensors_.Projected(projection), channel * kBf16, kKeyDim * kBf16);
      out_.Store(target.Slice(token, rows), total, kBf16);
      in_.Release();
    }
  }

  __aicore__ static inline uint32_t Cores() { return 2 * GetBlockNum(); }

 private:
  __aicore__ static inline uint32_t TileRows(uint32_t splits, uint32_t width) {
    return Lesser(kTileRows, kTileBytes / (splits * width * kSum));
  }

  // Each split's tile is `splitBytes` to the right of the last in memory, and `count` sums behind it in the
  // UB.
  __aicore__ static inline void Request(const Raw& slot, const GmRows& first, uint32_t splits,
                                        uint32_t splitBytes, uint32_t count) {
    for (uint32_t split = 0; split < splits; ++split)
      CopyIn(slot[split * count * kSum], Columns(first, split * splitBytes, first.bytes));
  }

  template <typename Sum>
  __aicore__ static inline LocalTensor<Sum> AddUp(const LocalTensor<Sum>& sums, uint32_t splits,
                                                  uint32_t count) {
    for (uint32_t left = splits; left > 1; left -= left / 2) {
      Add(sums, sums, sums[(left - left / 2) * count], left / 2 * count);
      Barrier();
    }
    return sums;
  }

  __aicore__ static inline void Dequantize(const LocalTensor<int32_t>& slot, uint32_t token, uint32_t rows) {
    const Floats values = slot.ReinterpretCast<float>();
    Cast(values, slot, RoundMode::CAST_RINT, rows * kKeyDim);
    Barrier();
    MulByRow(values, values, values[kTileBytes / sizeof(float)], rows);
    Barrier();
    MulByColumn(values, TokenScales::Get()[token * kBlockFloats], rows);
    Barrier();
  }

  const Products& t_;
  const Tensors& tensors_;
  const Bytes qkvScales_;
  InQueue<In, kFirstEvent> in_;
  OutQueue<Out, kFirstEvent> out_;
};

}  // namespace sublayer
}  // namespace k3
