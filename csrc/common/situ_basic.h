// SiTU on a tile, in calls of the basic API, for A3. The formula is that of situ_arguments.h.
#pragma once

#include "common/situ_tile.h"

namespace k3 {

// As many as the UB holds, since each instruction's start-up costs as much as 2,000 elements.
constexpr uint32_t kSituElements = 6 * kKiB;

// On A3 an instruction's tiles avoid each other's banks if those from Low and High lie a repeat out of step,
// in different thirds of the UB. No instruction below has two sources from one of them.
template <typename T>
struct SituPlan {
  using Low = InUb<0, kSituElements * sizeof(float), 3>;
  using In = InUb<Low::kEnd, kSituElements * sizeof(bfloat16_t), 8 / sizeof(T)>;
  using Addends = InUb<In::kEnd, kBankSkew, 2>;
  using Out = InUb<Addends::kEnd, kSituElements, 2>;
  using High = InUb<kUbBytes - 2 * Low::kBytes - kBankSkew, Low::kBytes, 2>;
  static_assert(kSituElements % kBankSkew == 0 && kSituElements / kRepeatFloats <= UINT8_MAX);
};

// Loads tiles from an input of type `T`, and activates them. A tile takes Load(0), ActivateGate, Load(1) and
// Activate, so that its second half has time to arrive.
template <typename T, typename Plan = SituPlan<T>>
class Situ : public SituTiles<T, typename Plan::Out> {
  using Low = typename Plan::Low;
  using In = typename Plan::In;
  using Addends = typename Plan::Addends;
  using High = typename Plan::High;

 public:
  // The UB between these is the kernel's own. It starts in step with Low.
  static constexpr uint32_t kFreeStart = Plan::Out::kEnd, kFreeEnd = High::kEnd - 2 * High::kBytes;
  static_assert(Situ::kMaxColumns * sizeof(T) <= In::kBytes);

  __aicore__ inline Situ(GM_ADDR x, GM_ADDR y, const SituArguments& arguments)
      : SituTiles<T, typename Plan::Out>(y, arguments), arguments_(arguments), x_(Global(x)) {
    Duplicate(Addends::Get(0), arguments.gate.offset, kBlockFloats);
    Duplicate(Addends::Get(1), arguments.up.offset, kBlockFloats);
    Duplicate(Addends::Get(1)[kBlockFloats], arguments.up.shift, kBlockFloats);
  }

  // Half 0 is the gate, and half 1 is up.
  __aicore__ static inline Floats Half(uint32_t half) { return half == 0 ? High::Get(0) : Low::Get(0); }
  // What Activate leaves: SiTU over the arguments' gain.
  __aicore__ static inline Floats Values() { return Low::Get(1); }
  // Two tiles that are free while the next tile is not being activated.
  __aicore__ static inline Floats Scratch(uint32_t i) { return i == 0 ? High::Get(1) : Low::Get(2); }

  // Ends with a barrier.
  __aicore__ inline void Load(const SituTile& tile, uint32_t half) {
    LoadHalf<T>(Half(half), x_, half, tile);
    Barrier();
  }

  // From any matrix with the columns of x.
  template <typename U>
  __aicore__ inline void LoadHalf(const Floats& target, const Bytes& matrix, uint32_t half,
                                  const SituTile& tile) {
    constexpr uint32_t kSize = sizeof(U);
    const GmRows source = this->template HalfOf<U>(matrix, half, tile);
    const uint32_t pitch = tile.Pitch(), step = In::kBytes / (pitch * kSize);
    const uint32_t loaded = DivideUp(source.bytes, kBlockBytes) * kBlockBytes / kSize;
    if (loaded < pitch) {
      Duplicate(target, 0.0f, tile.Count());
      Barrier();
    }
    for (uint32_t row = 0; row < tile.rows; row += step) {
      const uint32_t rows = Lesser(step, tile.rows - row), together = loaded < pitch ? 1 : rows;
      inQueue_.Request(source.Slice(row, rows));
      const LocalTensor<U> raw = inQueue_.template Receive<U>();
      for (uint32_t r = 0; r < rows; r += together)
        Widen(target[(row + r) * pitch], raw[r * loaded], together * loaded);
      inQueue_.Release();
    }
  }

  // Leaves g Pg in the gate's half, and its divisor in Scratch(0). Overwrites every other tile.
  __aicore__ inline void ActivateGate(uint32_t count) const {
    const Floats g = Half(0), square = Half(1), p = Values(), bottom = Scratch(0), e = Scratch(1);
    const SoftClip& clip = arguments_.gate;
    Muls(e, g, -1.0f, count);
    Barrier();
    Exp(e, e, count);
    Clamp(g, clip.limit, count);
    Mul(square, g, g, count);
    Barrier();
    Adds(bottom, square, clip.shift, count);
    Adds(p, square, clip.shift + clip.intercept, count);
    Fraction(p, bottom, clip, Addends::Get(0), count);
    Mul(g, g, p, count);
    FusedMulAdd(bottom, e, bottom, count);
  }

  // Ends with a barrier.
  __aicore__ inline void Activate(uint32_t count) const {
    const Floats p = Half(0), u = Half(1), top = Values(), bottom = Scratch(0);
    if (arguments_.clipsUp) Clamp(u, arguments_.up.limit, count);
    Mul(top, Half(0), u, count);
    Barrier();
    if (arguments_.clipsUp) {
      SquareAndAdd(u, Addends::Get(1)[kBlockFloats], count);
      Adds(p, u, arguments_.up.intercept, count);
      Fraction(p, u, arguments_.up, Addends::Get(1), count);
      Mul(top, top, p, count);
      Mul(bottom, bottom, u, count);
      Barrier();
    }
    Div(top, top, bottom, count);
    Barrier();
  }

 private:
  // Ends with a barrier.
  __aicore__ static inline void Clamp(const Floats& x, float limit, uint32_t count) {
    Mins(x, x, limit, count);
    Barrier();
    Maxs(x, x, -limit, count);
    Barrier();
  }

  __aicore__ static inline void Widen(const Floats& target, const Floats& source, uint32_t count) {
    DataCopy(target, source, count);
  }
  template <typename U>
  __aicore__ static inline void Widen(const Floats& target, const LocalTensor<U>& source, uint32_t count) {
    Cast(target, source, sizeof(U) == sizeof(float) ? RoundMode::CAST_RINT : RoundMode::CAST_NONE, count);
  }

  // A multiply-add runs at full speed where two of its operands coincide. Ends with a barrier.
  __aicore__ static inline void SquareAndAdd(const Floats& x, const Floats& addend, uint32_t count) {
    const BinaryRepeatParams strides(1, 1, 0, kRepeatBlocks, kRepeatBlocks, 0);
    FusedMulAdd(x, x, addend, kRepeatFloats, count / kRepeatFloats, strides);
    Barrier();
  }

  // Turns w + intercept into P, and w into Q. Starts and ends with a barrier.
  __aicore__ static inline void Fraction(const Floats& p, const Floats& q, const SoftClip& clip,
                                         const Floats& offset, uint32_t count) {
    Barrier();
    SquareAndAdd(q, offset, count);
    Axpy(p, q, clip.slope, count);
    Barrier();
  }

  const SituArguments& arguments_;
  Bytes x_;
  InQueue<In> inQueue_;
};

}  // namespace k3
