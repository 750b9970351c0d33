// What a vector core does to its share of a tile's tokens, before, between and after the products.
#pragma once

#include "int4_halves.h"
#include "tiles.h"

namespace k3 {
namespace expert_ffn {

class TokenStages {
 public:
  __aicore__ inline TokenStages(const Addresses& at, const ExpertFfnTiling& tiling)
      : at_(at), t_(tiling), activation_(tiling.situ), quantizer_(tiling.situ) {
    // Brcb reads whole blocks.
    for (uint32_t slot = 0; slot < kLag; ++slot)
      Duplicate(Ub::Scales::Get(slot), 0.0f, Ub::Scales::kBytes / sizeof(float));
  }

  // For the next Activate and Finish.
  __aicore__ inline void LoadFactors(const Tile& toActivate, const Tile& toFinish) {
    Load<Ub::GateUp>(gateUpExpert_, toActivate, at_.gateUp, t_.gateUp.width);
    Load<Ub::Down>(downExpert_, toFinish, at_.down, t_.down.width);
  }

  // The rows of the first product, from x.
  __aicore__ inline void Split(const Tile& tile) {
    const uint32_t width = t_.gateUp.depth;
    const Share share(tile);
    for (uint32_t token = share.first; token < share.end; ++token) {
      in_.Request(Dense(Global(at_.x)[(tile.first + token) * width], width));
      SendHalves(tile.Rows(t_.gateUp), token, in_.Receive<uint16_t>());
      in_.Release();
    }
  }

  // The rows of the second product, from h = round(SiTU(gate, up) / scale).
  __aicore__ inline void Activate(const Tile& tile) {
    const uint32_t width = t_.down.depth;
    const SituTile row{0, 0, 1, width};
    const LocalTensor<int8_t> h = Ub::WideLow::Get<int8_t>();
    const Share share(tile);
    for (uint32_t token = share.first; token < share.end; ++token) {
      const float xScale = Global<float>(at_.xScale).GetValue(tile.first + token);
      const GmRows sums = tile.Sums(t_.gateUp).Slice(2 * token, 2);
      LoadHalf(0, sums, xScale);
      activation_.ActivateGate(width);
      LoadHalf(1, sums, xScale);
      activation_.Activate(width);

      Quantizer::FindMaxima(row);
      quantizer_.FindScales(ScaleOf(tile, token - share.first), row);
      Quantizer::Round(h, row);
      Barrier();
      SendHalves(tile.Rows(t_.down), token, h.ReinterpretCast<uint16_t>());
    }
  }

  // y, from the sums of the second product.
  __aicore__ inline void Finish(const Tile& tile) {
    const uint32_t width = t_.down.width, bytes = width * sizeof(bfloat16_t);
    const Floats y = Ub::WideLow::Get(), scratch = Ub::WideHigh::Get();
    const Share share(tile);
    for (uint32_t token = share.first; token < share.end; ++token) {
      Dequantize<Ub::Down>(y, tile.Sums(t_.down).Slice(2 * token, 2), 0, width, scratch);
      ToColumn(scratch, ScaleOf(tile, token - share.first), 1);
      Barrier();
      Combine(y, scratch, kColumn, {0, 0, 1, width});
      Barrier();
      Cast(out_.Acquire<bfloat16_t>(), y, RoundMode::CAST_RINT, width);
      out_.Send(Dense(Global(at_.y)[(tile.first + token) * bytes], bytes));
      Barrier();
    }
  }

 private:
  // This core's tokens, counted from the tile's first.
  struct Share {
    __aicore__ inline explicit Share(const Tile& tile)
        : first(tile.tokens * GetBlockIdx() / (2 * GetBlockNum())),
          end(tile.tokens * (GetBlockIdx() + 1) / (2 * GetBlockNum())) {}

    uint32_t first;
    uint32_t end;
  };

  __aicore__ static inline Floats ScaleOf(const Tile& tile, uint32_t ownToken) {
    return Ub::Scales::Get(tile.slot)[ownToken * kBlockFloats];
  }

  // Unless the UB holds this expert's already, or this core has none of its tokens.
  template <typename Place>
  __aicore__ inline void Load(int64_t& held, const Tile& tile, const Weights& weights, uint32_t width) {
    const Share share(tile);
    if (share.first == share.end || held == tile.expert) return;
    held = tile.expert;
    // In halves, each of which fits a slot of the queue.
    const uint32_t bytes = width / 2 * sizeof(float);
    const int64_t first = held * 2 * bytes;
    in_.Load(Place::Scale::Get(), {Global(weights.scale)[first], 2, bytes, bytes}, sizeof(float));
    in_.Load(Place::Bias::Get(), {Global(weights.scaleBias)[first], 2, bytes, bytes}, sizeof(float));
  }

  // x = (16 high + low) * scale + bias, for `count` columns of a token's two rows of sums. float32 holds the
  // sum in brackets exactly. Ends with a barrier.
  template <typename Place>
  __aicore__ inline void Dequantize(const Floats& x, const GmRows& sums, uint32_t column, uint32_t count,
                                    const Floats& high) {
    for (uint32_t row = 0; row < 2; ++row) {
      in_.Request(Dense(sums.Slice(row, 1).data[column * sizeof(int32_t)], count * sizeof(int32_t)));
      Cast(row == 0 ? high : x, in_.Receive<int32_t>(), RoundMode::CAST_NONE, count);
      in_.Release();
    }
    Barrier();
    Axpy(x, high, 16.0f, count);
    Barrier();
    FusedMulAdd(x, Place::Scale::Get()[column], Place::Bias::Get()[column], count);
    Barrier();
  }

  // Half 0 is the gate, and half 1 is up. Starts and ends with a barrier.
  __aicore__ inline void LoadHalf(uint32_t half, const GmRows& sums, float xScale) {
    const uint32_t width = t_.down.depth;
    const Floats x = Activation::Half(half);
    Barrier();
    Dequantize<Ub::GateUp>(x, sums, half * width, width, Activation::Scratch(1));
    Muls(x, x, xScale, width);
    Barrier();
  }

  __aicore__ inline void SendHalves(const GmRows& rows, uint32_t token, const Int4Halves::Lanes& values) {
    halves_.Split(out_.Acquire<uint16_t>(), values, 2 * rows.bytes);
    out_.Send(rows.Slice(2 * token, 2));
  }

  const Addresses& at_;
  const ExpertFfnTiling& t_;
  InQueue<Ub::In> in_;
  OutQueue<Ub::Out> out_;
  Activation activation_;
  Quantizer quantizer_;
  Int4Halves halves_;
  // Whose factors the UB holds.
  int64_t gateUpExpert_ = -1;
  int64_t downExpert_ = -1;
};

}  // namespace expert_ffn
}  // namespace k3
