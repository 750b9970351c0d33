// Quantises a tile of SiTU's values to int8, with a scale for each row, in calls of the basic API.
#pragma once

#include "common/situ_tile.h"

namespace k3 {

// The strides of an operand that a tile's rows or columns share, in blocks.
struct Spread {
  uint8_t block, repeat, row;
};
constexpr Spread kRow{1, kRepeatBlocks, 0};
constexpr Spread kColumn{0, 0, 1};

// x *= other, or x += other. An instruction runs along the tile's longer side.
template <bool Adds = false>
__aicore__ inline void Combine(const Floats& x, const Floats& other, Spread spread, const SituTile& tile) {
  const uint32_t repeats = tile.Pitch() / kRepeatFloats;
  const bool alongRows = tile.rows <= repeats;
  const uint8_t stride = alongRows ? kRepeatBlocks : repeats * kRepeatBlocks;
  const BinaryRepeatParams strides(1, 1, spread.block, stride, stride,
                                   alongRows ? spread.repeat : spread.row);
  for (uint32_t i = 0; i < Lesser(tile.rows, repeats); ++i) {
    const Floats a = x[i * (alongRows ? tile.Pitch() : kRepeatFloats)];
    const Floats b = other[i * (alongRows ? spread.row : spread.repeat) * kBlockFloats];
    if constexpr (Adds) {
      Add(a, a, b, kRepeatFloats, Greater(tile.rows, repeats), strides);
    } else {
      Mul(a, a, b, kRepeatFloats, Greater(tile.rows, repeats), strides);
    }
  }
}

// Works on the tiles of a SituActivation, and keeps three vectors of `MaxRows` floats from `Start` on.
template <typename Activation, uint32_t Start, uint32_t MaxRows>
class SituQuantizer {
  using Maxima = InUb<Start, MaxRows * sizeof(float)>;
  using Multipliers = InUb<Maxima::kEnd, Maxima::kBytes>;
  using Gains = InUb<Multipliers::kEnd, Maxima::kBytes>;

 public:
  static constexpr uint32_t kEnd = Gains::kEnd;

  __aicore__ inline explicit SituQuantizer(const SituArguments& arguments) : gain_(arguments.gain) {
    Duplicate(Gains::Get(), gain_, MaxRows);
    // Brcb reads whole blocks.
    Duplicate(Multipliers::Get(), 0.0f, MaxRows);
  }

  __aicore__ static inline void FindMaxima(const SituTile& tile) {
    uint32_t side = 0, length = tile.Pitch();
    Abs(Activation::Scratch(side), Activation::Values(), tile.Count());
    Barrier();
    // A block's maximum takes a seventh of the cycles of a repeat's.
    for (; length > kRepeatFloats && length % kRepeatFloats == 0; length /= kBlockFloats, side ^= 1) {
      BlockReduceMax(Activation::Scratch(side ^ 1), Activation::Scratch(side),
                     tile.rows * length / kRepeatFloats, kRepeatFloats, 1, 1, kRepeatBlocks);
      Barrier();
    }
    const Floats rest = Activation::Scratch(side), maxima = Maxima::Get();
    const uint8_t stride = length / kBlockFloats;
    for (uint32_t first = kRepeatFloats; first < length; first += kRepeatFloats) {
      Max(rest, rest, rest[first], Lesser(kRepeatFloats, length - first), tile.rows,
          BinaryRepeatParams(1, 1, 1, stride, stride, stride));
      Barrier();
    }
    const Floats ofTile = tile.column == 0 ? maxima : Activation::Scratch(side ^ 1);
    WholeReduceMax(ofTile, rest, Lesser(kRepeatFloats, length), tile.rows, 1, 1, stride,
                   ReduceOrder::ORDER_ONLY_VALUE);
    Barrier();
    if (tile.column == 0) return;
    Max(maxima, maxima, ofTile, 1);
    Barrier();
  }

  __aicore__ inline void FindScales(const Floats& scales, const SituTile& tile) const {
    const Floats floor = Activation::Scratch(0);
    Muls(scales, Maxima::Get(), gain_ / kLargestInt8, tile.rows);
    Barrier();
    // Zeros get the scale 1. For any normal number this floor is negative.
    Muls(floor, scales, -0x1p127f, tile.rows);
    Barrier();
    Adds(floor, floor, 1.0f, tile.rows);
    Barrier();
    Max(scales, scales, floor, tile.rows);
    Barrier();
    Div(Multipliers::Get(), Gains::Get(), scales, tile.rows);
    Barrier();
  }

  // There is no cast from float32 to int8. Rounding to odd on the way keeps the second rounding exact.
  __aicore__ static inline void Round(const LocalTensor<int8_t>& target, const SituTile& tile) {
    const LocalTensor<half> halves = Activation::Scratch(0).template ReinterpretCast<half>();
    ToColumn(Activation::Scratch(0), Multipliers::Get(), tile.rows);
    Barrier();
    Combine(Activation::Values(), Activation::Scratch(0), kColumn, tile);
    Barrier();
    Cast(halves, Activation::Values(), RoundMode::CAST_ODD, tile.Count());
    Barrier();
    Cast(target, halves, RoundMode::CAST_RINT, tile.Count());
  }

 private:
  const float gain_;
};

}  // namespace k3
