// SiTU on a tile, in A5's registers. The formula is that of situ_arguments.h.
//
// One loop takes 64 results from the UB to the UB in 23 instructions, two of them for the maxima that a
// quantisation needs. Nothing in it branches or waits, so the core overlaps its rounds.
#pragma once

#include "common/registers.h"
#include "common/situ_tile.h"

namespace k3 {

// The maxima of |v| that come with the values: none, those of each row, or those of each block of 8.
enum class Peaks { kNone, kOfRows, kOfBlocks };

namespace situ_registers {

__simd_callee__ inline void Clamp(Vector& x, float low, float high, MaskReg& all) {
  Reg::Mins(x, x, high, all);
  Reg::Maxs(x, x, low, all);
}

// Multiplies `top` by P, and turns x into Q.
__simd_callee__ inline void Fraction(Vector& top, Vector& x, Vector& shift, Vector& offset, float intercept,
                                     float slope, MaskReg& all) {
  Vector p;
  Reg::MulDstAdd(x, x, shift, all);
  Reg::Adds(p, x, intercept, all);
  Reg::MulDstAdd(x, x, offset, all);
  Reg::Axpy(p, x, slope, all);
  Reg::Mul(top, top, p, all);
}

// The numbers are the gate's SoftClip and up's, field by field, since a vector function takes no struct.
template <typename T, Peaks Kind, bool ClipsUp>
__simd_vf__ inline void Activate(__ubuf__ float* values, __ubuf__ float* peaks, __ubuf__ T* gate,
                                 __ubuf__ T* up, uint16_t rows, uint16_t vectors, float gLow, float gHigh,
                                 float gShift, float gOffset, float gIntercept, float gSlope, float uLow,
                                 float uHigh, float uShift, float uOffset, float uIntercept, float uSlope) {
  MaskReg all = Reg::CreateMask<float>(), eight = Reg::CreateMask<float, Reg::MaskPattern::VL8>();
  Vector zero, gShifts, gOffsets, uShifts, uOffsets, g, u, e, v, peak;
  Reg::Duplicate(zero, 0.0f);
  Reg::Duplicate(gShifts, gShift);
  Reg::Duplicate(gOffsets, gOffset);
  Reg::Duplicate(uShifts, uShift);
  Reg::Duplicate(uOffsets, uOffset);
  for (uint16_t r = 0; r < rows; ++r) {
    if constexpr (Kind == Peaks::kOfRows) Reg::Duplicate(peak, 0.0f);
    for (uint16_t i = 0; i < vectors; ++i) {
      const uint32_t n = r * vectors + i;
      LoadFloats(g, gate + n * kRepeatFloats, all);
      LoadFloats(u, up + n * kRepeatFloats, all);
      Reg::ExpSub(e, zero, g, all);
      Clamp(g, gLow, gHigh, all);
      if constexpr (ClipsUp) Clamp(u, uLow, uHigh, all);
      Reg::Mul(v, g, u, all);
      Fraction(v, g, gShifts, gOffsets, gIntercept, gSlope, all);
      if constexpr (ClipsUp) {
        Fraction(v, u, uShifts, uOffsets, uIntercept, uSlope, all);
        Reg::Mul(g, g, u, all);
      }
      Reg::MulDstAdd(g, e, g, all);
      Reg::Div(v, v, g, all);
      Reg::StoreAlign(values + n * kRepeatFloats, v, all);

      if constexpr (Kind != Peaks::kNone) Reg::Abs(v, v, all);
      if constexpr (Kind == Peaks::kOfRows) {
        Reg::Max(peak, peak, v, all);
      } else if constexpr (Kind == Peaks::kOfBlocks) {
        Reg::ReduceDataBlock<Reg::ReduceType::MAX>(peak, v, all);
        Reg::StoreAlign(peaks + n * kBlockFloats, peak, eight);
      }
    }
    if constexpr (Kind == Peaks::kOfRows) {
      Reg::Reduce<Reg::ReduceType::MAX>(peak, peak, all);
      Reg::StoreAlign<float, StoreDist::DIST_FIRST_ELEMENT_B32>(peaks + r, peak, all);
    }
  }
}

// Zeros the first `count` words of each row.
__simd_vf__ inline void Clear(__ubuf__ float* first, uint16_t rows, uint32_t pitch, uint32_t count) {
  MaskReg mask = Reg::UpdateMask<float>(count);
  Vector zero;
  Reg::Duplicate(zero, 0.0f);
  for (uint16_t r = 0; r < rows; ++r) Reg::StoreAlign(first + r * pitch, zero, mask);
}

template <typename T, typename Y>
struct Plan {
  static constexpr uint32_t kElements = 24 * kKiB / sizeof(T);
  // The gate's tile, then up's.
  using In = InUb<0, 2 * kElements * sizeof(T), 2>;
  using Values = InUb<In::kEnd, kElements * sizeof(float)>;
  using Out = InUb<Values::kEnd, kElements * sizeof(Y), 2>;
};

}  // namespace situ_registers

// Loads tiles from an input of type `T`, and activates them. A tile takes Load and Activate. Between the two,
// an input of int32 must be turned into floats.
template <typename T, typename Y = uint8_t, typename Plan = situ_registers::Plan<T, Y>>
class Situ : public SituTiles<T, Y, typename Plan::Out> {
 public:
  // The UB from here on is the kernel's own.
  static constexpr uint32_t kFreeStart = Plan::Out::kEnd;
  static constexpr int32_t kNextInEvent = Plan::In::kSlots;

  __aicore__ inline Situ(GM_ADDR x, GM_ADDR y, const SituArguments& arguments)
      : SituTiles<T, Y, typename Plan::Out>(y, arguments), arguments_(arguments), x_(Global(x)) {}

  // What Activate leaves: SiTU over the arguments' gain.
  __aicore__ static inline Floats Values() { return Plan::Values::Get(); }

  // Returns the gate's tile, which up's follows.
  __aicore__ inline LocalTensor<T> Load(const SituTile& tile) {
    CopyHalves(inQueue_.template Acquire<T>(), x_, tile);
    inQueue_.Publish();
    const LocalTensor<T> halves = inQueue_.template Receive<T>();
    ClearPadding(halves, tile);
    return halves;
  }

  // From any matrix with the columns of x. ClearPadding must follow.
  template <typename U>
  __aicore__ inline void CopyHalves(const LocalTensor<U>& target, const Bytes& matrix,
                                    const SituTile& tile) const {
    for (uint32_t half = 0; half < 2; ++half) {
      CopyIn(target[half * tile.Count()].template ReinterpretCast<uint8_t>(),
             this->template HalfOf<U>(matrix, half, tile), PaddingBlocks<U>(tile));
    }
  }

  template <typename U>
  __aicore__ static inline void ClearPadding(const LocalTensor<U>& halves, const SituTile& tile) {
    const uint32_t pitch = tile.Pitch() * sizeof(U) / sizeof(float),
                   count = PaddingBlocks<U>(tile) * kBlockFloats;
    if (count == 0) return;
    const Floats first = halves.template ReinterpretCast<float>()[pitch - count];
    asc_vf_call<situ_registers::Clear>(Address(first), static_cast<uint16_t>(2 * tile.rows), pitch, count);
  }

  // `halves` is what Load returned, as bfloat16 or as floats.
  template <Peaks Kind, typename U>
  __aicore__ inline void Activate(const Floats& peaks, const LocalTensor<U>& halves, const SituTile& tile) {
    if (arguments_.clipsUp) {
      Call<Kind, true>(peaks, Address(halves), tile);
    } else {
      Call<Kind, false>(peaks, Address(halves), tile);
    }
    inQueue_.Release();
  }

  // Without maxima.
  __aicore__ inline void LoadAndActivate(const SituTile& tile) {
    Activate<Peaks::kNone>(Values(), Load(tile), tile);
  }

 private:
  // In a row, after the last block that a copy writes.
  template <typename U>
  __aicore__ static inline uint32_t PaddingBlocks(const SituTile& tile) {
    return (tile.Pitch() - tile.columns) * sizeof(U) / kBlockBytes;
  }

  template <Peaks Kind, bool ClipsUp, typename U>
  __aicore__ inline void Call(const Floats& peaks, __ubuf__ U* gate, const SituTile& tile) const {
    const SoftClip &g = arguments_.gate, &u = arguments_.up;
    asc_vf_call<situ_registers::Activate<U, Kind, ClipsUp>>(
        Address(Values()), Address(peaks), gate, gate + tile.Count(), tile.Rows(), tile.Vectors(), -g.limit,
        g.limit, g.shift, g.offset, g.intercept, g.slope, -u.limit, u.limit, u.shift, u.offset, u.intercept,
        u.slope);
  }

  const SituArguments& arguments_;
  Bytes x_;
  InQueue<typename Plan::In> inQueue_;
};

}  // namespace k3
