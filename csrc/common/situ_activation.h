// SiTU on a tile in the UB, in calls of the basic API, for A3. The formula is that of situ_arguments.h.
#pragma once

#include "common/rows.h"
#include "common/situ_arguments.h"

namespace k3 {

// Fill Half(0) and call ActivateGate, then fill Half(1) and call Activate. Counts are whole repeats.
//
// The plan has three tiles in Low, two in High, and two small Addends. On A3 an instruction's tiles avoid
// each other's banks if those from Low and High lie a repeat out of step, in different thirds of the UB. No
// instruction below has two sources from one of them.
template <typename Plan>
class SituActivation {
  using Low = typename Plan::Low;
  using Addends = typename Plan::Addends;
  using High = typename Plan::High;

 public:
  __aicore__ inline explicit SituActivation(const SituArguments& arguments) : arguments_(arguments) {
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
};

}  // namespace k3
