// The steps of a tile on A5, each a vector function.
//
// UB, in KiB: in 2 x 48, values 48, out 2 x 12, small vectors 3. For int32, the values and the outputs take
// half of that, and the weight scales and biases 2 x 48.
#pragma once

#include "common/quantize_registers.h"
#include "common/situ_registers.h"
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
  // In whole registers.
  static constexpr uint32_t kVectorFloats =
      (Tiles::kMaxRows + kRepeatFloats - 1) / kRepeatFloats * kRepeatFloats;
  static constexpr uint32_t kVectorBytes = kVectorFloats * sizeof(float);
  // Both halves of the weight scales, and from here on those of the biases.
  static constexpr uint32_t kBiases = 2 * Tiles::kMaxColumns;
  using Weights = InUb<Tiles::kFreeStart, 2 * kBiases * sizeof(float), kDequantizes ? 2 : 0>;
  using ScalesIn = InUb<Weights::kEnd, kVectorBytes, kDequantizes ? 2 : 0>;
  using Maxima = InUb<ScalesIn::kEnd, kVectorBytes>;
  using Multipliers = InUb<Maxima::kEnd, kVectorBytes>;
  using WeightsQueue = InQueue<Weights, Tiles::kNextInEvent>;

 public:
  using ScalesOut = InUb<Multipliers::kEnd, kVectorBytes, 2>;

  __aicore__ inline Steps(const Addresses& at, const DequantSituQuantTiling& tiling, Tiles& tiles)
      : at_(at), tiling_(tiling), tiles_(tiles) {
    // FindInt8Scales reads whole registers.
    Duplicate(Maxima::Get(), 0.0f, kVectorFloats);
    if (kDequantizes && !tiling.hasBias) {
      for (uint32_t slot = 0; slot < Weights::kSlots; ++slot)
        Duplicate(Weights::Get(slot)[kBiases], 0.0f, kBiases);
    }
    Barrier();
  }

  __aicore__ inline ~Steps() {
    if constexpr (kDequantizes) ReleaseWeights();
  }

  __aicore__ inline void Activate(const SituTile& tile, int64_t group) {
    const Floats maxima = tile.column == 0 ? Maxima::Get() : OfPiece();
    if constexpr (kDequantizes) {
      tiles_.template Activate<Peaks::kOfRows>(maxima, LoadAndDequantize(tile, group), tile);
    } else {
      tiles_.template Activate<Peaks::kOfRows>(maxima, tiles_.Load(tile), tile);
    }
  }

  // Activate has left those of the tile.
  __aicore__ static inline void FindMaxima(const SituTile& tile) {
    if (tile.column == 0) return;
    Max(Maxima::Get(), Maxima::Get(), OfPiece(), 1);
    Barrier();
  }

  __aicore__ inline void FindScales(const Floats& scales, const SituTile& tile) const {
    const uint16_t vectors = DivideUp(tile.rows, kRepeatFloats);
    const float gain = tiling_.situ.gain;
    asc_vf_call<FindInt8Scales>(Address(scales), Address(Multipliers::Get()), Address(Maxima::Get()),
                                tile.rows, vectors, gain, gain / kLargestInt8);
  }

  __aicore__ inline void Round(const SituTile& tile) {
    asc_vf_call<RoundToInt8>(Address(tiles_.template Acquire<uint8_t>()), Address(Tiles::Values()),
                             Address(Multipliers::Get()), tile.Rows(), tile.Vectors());
    tiles_.Send(tile);
  }

 private:
  // The maximum of a later piece of a wide row, whose tiles have one row.
  __aicore__ static inline Floats OfPiece() { return Maxima::Get()[kBlockFloats]; }

  __aicore__ inline void ReleaseWeights() {
    if (held_.row >= 0) weightsIn_.Release();
  }

  __aicore__ inline void LoadWeights(const SituTile& tile, int64_t group) {
    if (held_.row == group && held_.column == tile.column) return;
    ReleaseWeights();
    held_ = {group, tile.column, 1, tile.columns};
    const Floats slot = weightsIn_.template Acquire<float>();
    tiles_.CopyHalves(slot, Global(at_.weightScale), held_);
    if (tiling_.hasBias) tiles_.CopyHalves(slot[kBiases], Global(at_.bias), held_);
    weightsIn_.Publish();
    weights_ = weightsIn_.template Receive<float>();
    Tiles::ClearPadding(weights_, held_);
    Tiles::ClearPadding(weights_[kBiases], held_);
  }

  __aicore__ inline Floats LoadAndDequantize(const SituTile& tile, int64_t group) {
    LoadWeights(tile, group);
    scalesIn_.Request(PerRow(at_.activationScale, tile));
    const LocalTensor<T> halves = tiles_.Load(tile);
    const Floats scales = scalesIn_.template Receive<float>();
    asc_vf_call<Dequantize>(Address(halves), Address(weights_), Address(scales), Address(weights_[kBiases]),
                            tile.Rows(), tile.Vectors());
    scalesIn_.Release();
    return halves.template ReinterpretCast<float>();
  }

  const Addresses& at_;
  const DequantSituQuantTiling& tiling_;
  Tiles& tiles_;
  WeightsQueue weightsIn_;
  InQueue<ScalesIn, WeightsQueue::kNextEvent> scalesIn_;
  // The part of the weights that the UB holds, and where. Its row is the group.
  SituTile held_{-1, 0, 0, 0};
  Floats weights_;
};

}  // namespace dequant_situ
}  // namespace k3
