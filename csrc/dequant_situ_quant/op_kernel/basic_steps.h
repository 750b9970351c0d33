// The steps of a tile on A3, in calls of the basic API.
//
// UB, in KiB: in 4 x 12, out 2 x 6, five tiles of 24, small vectors 2. For int32, the weight scales take the
// place of two inputs, and the biases are loaded again for each tile.
#pragma once

#include "common/situ_basic.h"
#include "common/situ_quantize.h"
#include "dequant_situ_quant_tiling.h"
#include "operands.h"

namespace k3 {
namespace dequant_situ {

template <typename T>
class Steps {
 public:
  using Tiles = Situ<T>;

 private:
  static constexpr bool kDequantizes = sizeof(T) == sizeof(int32_t);
  static constexpr uint32_t kVectorBytes = Tiles::kMaxRows * sizeof(float);
  // The weight scales of the gate and of up, each out of step with its half.
  using Weights =
      InUb<Tiles::kFreeStart, Tiles::kMaxColumns * sizeof(float) + kBankSkew, kDequantizes ? 2 : 0>;

 public:
  using ScalesOut = InUb<Weights::kEnd, kVectorBytes, 2>;

  __aicore__ inline Steps(const Addresses& at, const DequantSituQuantTiling& tiling, Tiles& tiles)
      : at_(at), tiling_(tiling), tiles_(tiles), quantizer_(tiling.situ) {}

  __aicore__ inline void Activate(const SituTile& tile, int64_t group) {
    if constexpr (kDequantizes) LoadWeights(tile, group);
    for (uint32_t half = 0; half < 2; ++half) {
      tiles_.Load(tile, half);
      if constexpr (kDequantizes) Dequantize(tile, half);
      if (half == 0) tiles_.ActivateGate(tile.Count());
    }
    tiles_.Activate(tile.Count());
  }

  __aicore__ static inline void FindMaxima(const SituTile& tile) { Quantizer::FindMaxima(tile); }

  __aicore__ inline void FindScales(const Floats& scales, const SituTile& tile) const {
    quantizer_.FindScales(scales, tile);
  }

  __aicore__ inline void Round(const SituTile& tile) {
    Quantizer::Round(tiles_.template Acquire<int8_t>(), tile);
    tiles_.Send(tile);
  }

 private:
  using Quantizer = SituQuantizer<Tiles, ScalesOut::kEnd, Tiles::kMaxRows>;
  static_assert(Quantizer::kEnd <= Tiles::kFreeEnd);

  __aicore__ inline void LoadWeights(const SituTile& tile, int64_t group) {
    if (weights_.row == group && weights_.column == tile.column) return;
    weights_ = {group, tile.column, 1, tile.columns};
    for (uint32_t half = 0; half < 2; ++half)
      tiles_.template LoadHalf<float>(Weights::Get(half), Global(at_.weightScale), half, weights_);
  }

  __aicore__ inline void Dequantize(const SituTile& tile, uint32_t half) {
    const Floats x = Tiles::Half(half), bias = Tiles::Scratch(1);
    Combine(x, Weights::Get(half), kRow, tile);
    Barrier();
    for (uint32_t r = 0; r < tile.rows; ++r) {
      const float scale = Global<float>(at_.activationScale).GetValue(tile.row + r);
      Muls(x[r * tile.Pitch()], x[r * tile.Pitch()], scale, tile.columns);
    }
    if (tiling_.hasBias) {
      tiles_.template LoadHalf<float>(bias, Global(at_.bias), half, weights_);
      Barrier();
      Combine<true>(x, bias, kRow, tile);
    }
    Barrier();
  }

  const Addresses& at_;
  const DequantSituQuantTiling& tiling_;
  Tiles& tiles_;
  Quantizer quantizer_;
  // The part of the weights that the UB holds. Its row is the group.
  SituTile weights_{-1, 0, 0, 0};
};

}  // namespace dequant_situ
}  // namespace k3
