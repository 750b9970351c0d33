// The scan, on the cube alone. The state S is a float32 sum in L0C.
//
// Nothing scales a sum in place. So each step takes S apart into two bfloat16 matrices, and multiplies them
// by the decay, whose eight diagonal blocks each act on one column of fractals.
//
// A step waits for its own results three times, so every factor has a fixed place in L0, and loads while the
// cube waits for something else:
//
//   L1 to L0   -I V K    high    high      Z     R^T      low    R P Q
//   cube                     -high  -V +KS   S*D     +R^T Z   +low*D   PR +QS
//   from L0C                      low     R                        high       O
#pragma once

#include "common/kda_inputs.h"
#include "cube_memory.h"
#include "schedule.h"

namespace k3 {
namespace chunk {

// A step takes up to this many value channels. A wider unit has two slices, which share their packs.
constexpr uint32_t kSlice = 64;

template <uint32_t Start, uint32_t Bytes>
using InL0A = Region<TPosition::A2, kL0ABytes, Start, Bytes, 1>;
template <uint32_t Start, uint32_t Bytes>
using InL0B = Region<TPosition::B2, kL0BBytes, Start, Bytes, 1>;

class Scan {
 public:
  __aicore__ inline Scan(CubePorts& ports, const Workspace& workspace, const Window& window,
                         const SlotTable& table, const KdaAddresses& at, const KdaArguments& kda,
                         int32_t core)
      : ports_(ports),
        workspace_(workspace),
        table_(table),
        values_(at.v, kda.v),
        out_(at.out, kda.out),
        window_(window.index),
        at_(window, kda.valueDim, core),
        ahead_(at_),
        width_(Lesser(at_.width, kSlice)),
        slices_(at_.width / width_),
        stepsLeft_(at_.StepsLeft()) {}

  __aicore__ inline int32_t StepsLeft() const { return stepsLeft_; }

  // Runs that many steps, and leaves the next ones' packs loading.
  __aicore__ inline void Run(int32_t steps) {
    // The preparation divides L0 in another way.
    if (steps > 0) AwaitProducts();
    for (const int32_t last = stepsLeft_ - steps;; --requested_) {
      for (; requested_ < ports_.packSlots && ahead_.Active(); ++requested_) Request();
      if (stepsLeft_ == last) break;
      const Halves slot = ports_.packs.Receive<bfloat16_t>();
      hasState_ ? Step(slot) : LoadState(at_, slot);
      ports_.packs.Release();
    }
    if (steps > 0) AwaitProducts();
  }

 private:
  using High = InL1<Kept::kEnd, kSlice * kWideRow, 2>;
  using Low = InL1<High::kEnd, kSlice * kWideRow>;
  using Residual = InL1<Packs::kEnd, kSlice * kNarrowRow>;
  using States = InL0C<2 * kSumBytes, kSlice * kKeyDim * sizeof(float), 2>;

  using LeftK = InL0A<0, kChunk * kWideRow>;
  using LeftQ = InL0A<LeftK::kEnd, kChunk * kWideRow>;
  using LeftP = InL0A<LeftQ::kEnd, kChunk * kNarrowRow>;
  using LeftR = InL0A<LeftP::kEnd, Residual::kBytes>;  // V before R^T
  using LeftS = InL0A<LeftR::kEnd, High::kBytes>;
  using RightZ = InL0B<0, 2 * kChunk * kWideRow>;
  using RightDecay = InL0B<RightZ::kEnd, 2 * kBlock * kWideRow>;
  using RightS = InL0B<RightDecay::kEnd, High::kBytes>;
  using RightR = InL0B<RightS::kEnd, Residual::kBytes>;  // -I before R

  static constexpr uint32_t kColumns = kKeyDim / kFractalSide;
  // In elements of a loaded pack, whose matrices follow each other.
  static constexpr uint32_t kDecay = kPackDecay / 2, kValues = kPackBytes / 2;
  // The channels have the events before these. Each slice's high part has its own.
  static constexpr int32_t kEvent = 2, kLowKept = kEvent + 1, kHighKept = kEvent + 1;

  template <typename Place>
  __aicore__ static inline Halves At(uint32_t slot = 0) {
    return Place::template Get<bfloat16_t>(slot);
  }
  __aicore__ static inline L1Matrix OfPack(const Halves& pack, uint32_t first, uint32_t columns = kKeyDim) {
    return L1Matrix::Nz(pack[first / 2 * kChunk], kChunk, columns);
  }

  // The cube may be three of these behind, so they take turns among four events.
  __aicore__ inline void AwaitLoads() { Order<HardEvent::MTE1_M>(kEvent + loads_++ % 4); }
  __aicore__ static inline void AwaitProducts() { Order<HardEvent::M_MTE1>(kEvent); }

  // A lone slice alternates between the two sums, so the new one can begin while the old one is still read.
  __aicore__ inline LocalTensor<float> State(uint32_t slice) const { return States::Get(slice ^ turn_); }

  __aicore__ inline void Step(const Halves& pack) {
    for (uint32_t slice = 0; slice < slices_; ++slice) StepSlice(at_, pack, slice);
    SaveState(at_);
    hasState_ = !at_.AtLastChunk();
    at_.Next();
    --stepsLeft_;
  }

  __aicore__ inline void StepSlice(const ScanCursor& at, const Halves& pack, uint32_t slice) {
    auto& cube = ports_.cube;
    const L1Matrix high = Wide(At<High>(slice), 0, width_), low = Wide(At<Low>(), 0, width_);
    const L1Matrix r = L1Matrix::Nz(At<Residual>(), kChunk, width_);
    LoadRight(At<RightR>(), ports_.MinusIdentity());
    LoadLeft(At<LeftR>(), Stacked(L1Matrix::Nz(pack[kValues + slice * r.Size()], kChunk, width_)));
    if (slice == 0) LoadLeft(At<LeftK>(), OfPack(pack, kPackKeys));

    // 1. low = S - high
    WaitFlag<HardEvent::FIX_MTE1>(kHighKept + slice);
    LoadLeft(At<LeftS>(), Stacked(high));
    AwaitLoads();
    AwaitProducts();
    AddStacked(State(slice), At<LeftS>(), At<RightR>(), high.Size(), false);
    Order<HardEvent::M_FIX>(kEvent);
    KeepSum(low, State(slice), width_, kKeyDim);
    if (slices_ == 1) turn_ ^= 1;
    if (slices_ == 2) SetFlag<HardEvent::FIX_M>(kLowKept);

    // 2. R = K S^T - V
    cube.Begin(kChunk, width_);
    AddStacked(cube.sum, At<LeftR>(), At<RightR>(), r.Size(), true);
    LoadRight(At<RightS>(), high.T());
    AwaitLoads();
    OrderTerms(kChunk, width_);
    Mmad(cube.sum, At<LeftK>(), At<RightS>(), MmadParams(kChunk, width_, kKeyDim, 0, false, false));
    cube.Keep(r);
    cube.Finish();

    // 3. S = S * decay + R^T Z
    if (slice == 0) LoadRight(At<RightDecay>(), L1Matrix::Nz(pack[kDecay], kFractalSide, 2 * kKeyDim));
    AwaitLoads();
    if (slices_ == 2) WaitFlag<HardEvent::FIX_M>(kLowKept);
    AddDecayed(State(slice), 1, true);
    PipeBarrier<PIPE_M>();
    AddDecayed(State(slice), 0, false);
    PipeBarrier<PIPE_M>();
    if (slice == 0)
      LoadRight(At<RightZ>(), L1Matrix::Nz(OfPack(pack, kPackZ).data, kChunk, kKeyDim, 2, kTileFloats));
    Order<HardEvent::FIX_MTE1>(kEvent);
    LoadLeft(At<LeftR>(), r.T());
    AwaitLoads();
    AwaitProducts();
    for (uint32_t part = 0; part < 2 * kTileFloats; part += kTileFloats)
      Mmad(State(slice), At<LeftR>(), At<RightZ>()[part],
           MmadParams(width_, kKeyDim, kChunk, 0, false, false));
    LoadLeft(At<LeftS>(), Stacked(low));
    AwaitLoads();
    PipeBarrier<PIPE_M>();
    AddDecayed(State(slice), 0, false);
    if (!at.AtLastChunk()) KeepHigh(slice);

    // 4. O = P R + Q S^T with the old state, while the new one travels to L1
    LoadRight(At<RightR>(), r);
    if (slice == 0) LoadLeft(At<LeftP>(), OfPack(pack, kPackP, kChunk).T());
    AwaitLoads();
    cube.Begin(kChunk, width_);
    Mmad(cube.sum, At<LeftP>(), At<RightR>(), MmadParams(kChunk, width_, kChunk, 0, false, true));
    if (slice == 0) LoadLeft(At<LeftQ>(), OfPack(pack, kPackQueries));
    AwaitLoads();
    AwaitProducts();
    OrderTerms(kChunk, width_);
    Mmad(cube.sum, At<LeftQ>(), At<RightS>(), MmadParams(kChunk, width_, kKeyDim, 0, false, false));
    cube.Store<bfloat16_t>(out_.Rows(at.Tokens(), width_, at.FirstChannel() + slice * width_));
    cube.Finish();
  }

  // Multiplies the state's part in L0A by a part of the decay.
  __aicore__ inline void AddDecayed(const LocalTensor<float>& sum, uint32_t part, bool first) const {
    for (uint32_t column = 0; column < kColumns; ++column) {
      const uint32_t at = column * width_ * kFractalSide;
      Mmad(sum[at], At<LeftS>()[at], At<RightDecay>()[(part * kColumns + column) * kFractalSize],
           MmadParams(width_, kFractalSide, kFractalSide, 0, false, first));
    }
  }

  __aicore__ inline void KeepHigh(uint32_t slice) const {
    Order<HardEvent::M_FIX>(kHighKept + slice);
    KeepSum(Wide(At<High>(slice), 0, width_), State(slice), width_, kKeyDim);
    SetFlag<HardEvent::FIX_MTE1>(kHighKept + slice);
  }

  // To a checkpoint's slot, and at the end of a unit to the pool or the next window.
  __aicore__ inline void SaveState(const ScanCursor& at) const {
    const int64_t checkpoint = table_.CheckpointSlot(at.Sequence());
    if (table_.pool.Holds(checkpoint) && table_.Checkpoint(at.Sequence()) == at.Progress())
      StoreState(Pooled(at, checkpoint));
    if (!at.AtLastChunk()) return;
    StoreState(at.EndsSequence() ? Pooled(at, table_.Slot(at.Sequence()))
                                 : workspace_.Carry(window_ + 1, at.FirstRow(), at.width));
  }

  __aicore__ inline void StoreState(const GmRows& target) const {
    for (uint32_t slice = 0; slice < slices_; ++slice) {
      const GmRows rows = target.Slice(slice * width_, width_);
      rows.bytes == kWideRow ? StoreSum<bfloat16_t>(rows, State(slice), width_, kKeyDim)
                             : StoreSum<float>(rows, State(slice), width_, kKeyDim);
    }
    Order<HardEvent::FIX_M>(kEvent);
  }

  __aicore__ inline GmRows Pooled(const ScanCursor& at, int64_t slot) const {
    return table_.pool.Rows(slot, at.Tokens().head, at.FirstChannel(), at.width);
  }

  // A sequence that starts from zeros has no rows.
  __aicore__ inline GmRows FirstState(const ScanCursor& at) const {
    if (!at.StartsSequence()) return workspace_.Carry(window_, at.FirstRow(), at.width);
    const GmRows rows = Pooled(at, table_.Slot(at.Sequence()));
    return table_.Resumes(at.Sequence()) ? rows : Matrix(rows.data, 0, kWideRow);
  }

  // A unit's first state, and then its packs.
  __aicore__ inline void Request() {
    const Halves slot = ports_.packs.Acquire<bfloat16_t>();
    if (hasRequestedState_) {
      const Bytes pack = workspace_.Pack(ahead_.Item());
      LoadPadded(slot[kValues], values_.Rows(ahead_.Tokens(), ahead_.width, ahead_.FirstChannel()), kChunk);
      LoadMatrices(slot, InPack(pack, 0, kPackRow));
      LoadMatrices(slot[kDecay], DecayOf(pack));
      hasRequestedState_ = !ahead_.AtLastChunk();
      ahead_.Next();
    } else {
      const GmRows state = FirstState(ahead_);
      for (uint32_t slice = 0; slice < slices_; ++slice)
        LoadPadded(slot[slice * 2 * kTileFloats], state.Slice(slice * width_, state.count / slices_), width_);
      hasRequestedState_ = true;
    }
    ports_.packs.Publish();
  }

  // A product with the identity is the way into L0C, and is exact.
  __aicore__ inline void LoadState(const ScanCursor& at, const Halves& slot) {
    const uint32_t elementBytes = FirstState(at).bytes / kKeyDim;
    const Halves left = InL0A<0, kL0ABytes>::Get<bfloat16_t>(), right = At<RightZ>();
    const L1Matrix identity = L1Matrix::Nz(At<FloatIdentity>(), kFractalSide, 2 * kFractalSide).T();
    AwaitProducts();
    LoadRight(right, elementBytes == sizeof(float) ? identity : ports_.Identity());
    for (uint32_t slice = 0; slice < slices_; ++slice) {
      const uint32_t first = slice * 2 * kTileFloats;
      LoadLeft(left[first], Stacked(Wide(slot[first], 0, width_ * elementBytes / 2)));
      AwaitLoads();
      elementBytes == sizeof(float)
          ? SetFloats(State(slice), left[first].ReinterpretCast<float>(), right.ReinterpretCast<float>())
          : AddStacked(State(slice), left[first], right, width_ * kKeyDim, true);
      KeepHigh(slice);
    }
    AwaitProducts();
    hasState_ = true;
  }

  // A fractal of floats has 8 columns, so two of them make one of the sum.
  __aicore__ inline void SetFloats(const LocalTensor<float>& sum, const LocalTensor<float>& x,
                                   const LocalTensor<float>& identity) const {
    constexpr uint32_t kDepth = kFractalSide / 2;
    for (uint32_t odd = 0; odd < 2; ++odd) {
      if (odd) PipeBarrier<PIPE_M>();
      for (uint32_t at = 0; at < width_ * kKeyDim; at += width_ * kFractalSide) {
        Mmad(sum[at], x[at + odd * width_ * kDepth], identity[odd * kFractalSide * kDepth],
             MmadParams(width_, kFractalSide, kDepth, 0, false, !odd));
      }
    }
  }

  CubePorts& ports_;
  const Workspace& workspace_;
  const SlotTable& table_;
  const TokenTensor values_, out_;
  const int32_t window_;
  ScanCursor at_;
  ScanCursor ahead_;  // at the next request
  const uint32_t width_;
  const uint32_t slices_;
  uint32_t turn_ = 0;
  uint32_t loads_ = 0;
  int32_t stepsLeft_;
  int32_t requested_ = 0;
  bool hasState_ = false;
  bool hasRequestedState_ = false;
};

}  // namespace chunk
}  // namespace k3
