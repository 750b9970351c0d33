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
#include "meetings.h"
#include "schedule.h"

namespace k3 {
namespace chunk {

// A step takes up to this many value channels. A wider unit has two slices, which share their packs.
constexpr uint32_t kSlice = 64;

class Scan {
 public:
  __aicore__ inline Scan(CubePorts& ports, const Workspace& workspace, const Cursor& first,
                         const Items& items, const SlotTable& table, const KdaAddresses& at,
                         const ChunkKdaFwdTiling& tiling, int32_t core)
      : ports_(ports),
        workspace_(workspace),
        items_(items),
        table_(table),
        out_(at.out, tiling.kda.out),
        values_(tiling.convPool.slots > 0 ? out_ : TokenTensor(at.v, tiling.kda.v)),
        share_((tiling.convPool.slots > 0 ? 3 : 2) * tiling.kda.valueDim),
        folded_(!UsesRegisters(tiling.kda.gate)),
        at_(first, items, tiling.kda.valueDim, core),
        ahead_(at_) {}

  // Fills the free slots with packs of the steps that this core has ended.
  __aicore__ inline void Prefetch(Meetings& meetings) {
    const int32_t prepared = meetings.Arrived() * items_.inStep;
    for (; requested_ < ports_.packSlots && ahead_.item < prepared; ++requested_) Request(meetings);
  }

  // Scans what is due. Beyond that it stops at this core's share, since the other cores wait for its next
  // packs. It also leaves the last packs, for the next call to start on before the meeting is over.
  __aicore__ inline void Run(Meetings& meetings) {
    const int32_t prepared = meetings.Arrived() * items_.inStep;
    const int32_t due = meetings.StepsDue(meetings.Arrived()) * items_.inStep;
    int32_t channels = share_;
    // The preparation divides L0 in another way.
    ports_.AwaitProducts();
    for (bool first = true;; --requested_, first = false) {
      if ((channels <= 0 || ahead_.item >= prepared - ahead_.Heads()) && at_.item >= due) break;
      if (hasState_) channels -= at_.width;
      // The first new pack waits for the meeting, so a step goes before it.
      if (!first || requested_ == 0) Prefetch(meetings);
      const Halves slot = ports_.packs.Receive<bfloat16_t>();
      hasState_ ? Step(slot) : LoadState(at_, slot);
      ports_.packs.Release();
    }
    ports_.AwaitProducts();
  }

 private:
  using High = InL1<Kept::kEnd, kSlice * kWideRow, 2>;
  using States = InL0C<Sums::kEnd, kSlice * kKeyDim * sizeof(float), 2>;

  using LeftK = InL0A<0, kChunk * kWideRow>;
  using LeftQ = InL0A<LeftK::kEnd, kChunk * kWideRow>;
  using LeftP = InL0A<LeftQ::kEnd, kChunk * kNarrowRow>;
  using LeftR = InL0A<LeftP::kEnd, kSlice * kNarrowRow>;  // V before R^T
  using LeftS = InL0A<LeftR::kEnd, High::kBytes>;
  using RightZ = InL0B<0, 2 * kChunk * kWideRow>;
  using RightDecay = InL0B<RightZ::kEnd, 2 * kBlock * kWideRow>;
  using RightS = InL0B<RightDecay::kEnd, High::kBytes>;
  using RightR = InL0B<RightS::kEnd, kSlice * kNarrowRow>;  // -I before R

  static constexpr uint32_t kColumns = kKeyDim / kFractalSide;
  // In elements of a loaded pack, whose matrices follow each other.
  static constexpr uint32_t kDecay = kPackDecay / 2, kValues = kPackBytes / 2;
  // Events. Each slice's high part has its own.
  static constexpr int32_t kLowKept = kEvent + 1, kHighKept = kEvent + 1;

  template <typename Place>
  __aicore__ static inline Halves At(uint32_t slot = 0) {
    return Place::template Get<bfloat16_t>(slot);
  }
  __aicore__ static inline L1Matrix OfPack(const Halves& pack, uint32_t first, uint32_t columns = kKeyDim) {
    return L1Matrix::Nz(pack[first / 2], kChunk, columns);
  }

  // A lone slice alternates between the two sums, so the new one can begin while the old one is still read.
  __aicore__ inline LocalTensor<float> State(uint32_t slice) const { return States::Get(slice ^ turn_); }

  __aicore__ inline void Step(const Halves& pack) {
    for (uint32_t slice = 0; slice < slices_; ++slice) StepSlice(at_, pack, slice);
    SaveState(at_);
    hasState_ = !at_.AtLastChunk();
    at_.Next();
  }

  __aicore__ inline void StepSlice(const ScanCursor& at, const Halves& pack, uint32_t slice) {
    Sum &residual = ports_.sums[1], &out = ports_.sums[0];
    const L1Matrix high = Wide(At<High>(slice), 0, width_), low = Wide(At<Kept>(1), 0, width_);
    const L1Matrix r = L1Matrix::Nz(At<Kept>(0), kChunk, width_);
    LoadRight(At<RightR>(), ports_.MinusIdentity());
    LoadLeft(At<LeftR>(), Stacked(L1Matrix::Nz(pack[kValues + slice * r.Size()], kChunk, width_)));
    if (slice == 0) LoadLeft(At<LeftK>(), OfPack(pack, kPackKeys));

    // 1. low = S - high
    WaitFlag<HardEvent::FIX_MTE1>(kHighKept + slice);
    LoadLeft(At<LeftS>(), Stacked(high));
    ports_.AwaitLoads();
    ports_.AwaitProducts();
    AddStacked(State(slice), At<LeftS>(), At<RightR>(), high.Size(), false);
    Order<HardEvent::M_FIX>(kEvent);
    KeepSum(low, State(slice), width_, kKeyDim);
    if (slices_ == 1) turn_ ^= 1;
    if (slices_ == 2) SetFlag<HardEvent::FIX_M>(kLowKept);

    // 2. R = K S^T - V
    residual.Begin();
    AddStacked(residual.data, At<LeftR>(), At<RightR>(), r.Size(), true);
    LoadRight(At<RightS>(), high.T());
    ports_.AwaitLoads();
    OrderTerms(kChunk, width_);
    Mmad(residual.data, At<LeftK>(), At<RightS>(), MmadParams(kChunk, width_, kKeyDim, 0, false, false));
    residual.HandOver();
    KeepSum(r, residual.data, kChunk, width_);
    residual.Finish();

    // 3. S = S * decay + R^T Z
    if (slice == 0) LoadRight(At<RightDecay>(), L1Matrix::Nz(pack[kDecay], kFractalSide, 2 * kKeyDim));
    ports_.AwaitLoads();
    if (slices_ == 2) WaitFlag<HardEvent::FIX_M>(kLowKept);
    AddDecayed(State(slice), 1, true);
    PipeBarrier<PIPE_M>();
    AddDecayed(State(slice), 0, false);
    PipeBarrier<PIPE_M>();
    if (slice == 0)
      LoadRight(At<RightZ>(), L1Matrix::Nz(OfPack(pack, kPackZ).data, kChunk, kKeyDim, 2, kTileFloats));
    Order<HardEvent::FIX_MTE1>(kEvent);
    LoadLeft(At<LeftR>(), r.T());
    ports_.AwaitLoads();
    ports_.AwaitProducts();
    for (uint32_t part = 0; part < 2 * kTileFloats; part += kTileFloats)
      Mmad(State(slice), At<LeftR>(), At<RightZ>()[part],
           MmadParams(width_, kKeyDim, kChunk, 0, false, false));
    LoadLeft(At<LeftS>(), Stacked(low));
    ports_.AwaitLoads();
    PipeBarrier<PIPE_M>();
    AddDecayed(State(slice), 0, false);
    if (!at.AtLastChunk()) KeepHigh(slice);

    // 4. O = P R + Q S^T with the old state, while the new one travels to L1
    LoadRight(At<RightR>(), r);
    if (slice == 0) LoadLeft(At<LeftP>(), OfPack(pack, kPackP, kChunk).T());
    ports_.AwaitLoads();
    out.Begin();
    Mmad(out.data, At<LeftP>(), At<RightR>(), MmadParams(kChunk, width_, kChunk, 0, false, true));
    if (slice == 0) LoadLeft(At<LeftQ>(), OfPack(pack, kPackQueries));
    ports_.AwaitLoads();
    ports_.AwaitProducts();
    OrderTerms(kChunk, width_);
    Mmad(out.data, At<LeftQ>(), At<RightS>(), MmadParams(kChunk, width_, kKeyDim, 0, false, false));
    out.HandOver();
    StoreSum<bfloat16_t>(out_.Rows(at.Tokens(), width_, at.firstChannel + slice * width_), out.data, kChunk,
                         width_);
    out.Finish();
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

  // To a checkpoint's slot, and at the end of the sequence to its own.
  __aicore__ inline void SaveState(const ScanCursor& at) const {
    const int64_t checkpoint = table_.CheckpointSlot(at.Sequence());
    if (table_.pool.Holds(checkpoint) && table_.Checkpoint(at.Sequence()) == at.Progress())
      StoreState(Pooled(at, checkpoint));
    if (at.AtLastChunk()) StoreState(Pooled(at, table_.Slot(at.Sequence())));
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
    return table_.pool.Rows(slot, at.Tokens().head, at.firstChannel, at.width);
  }

  // A sequence that starts from zeros has no rows.
  __aicore__ inline GmRows FirstState(const ScanCursor& at) const {
    const GmRows rows = Pooled(at, table_.Slot(at.Sequence()));
    return table_.Resumes(at.Sequence()) ? rows : Matrix(rows.data, 0, kWideRow);
  }

  // A unit's first state, and then its packs.
  __aicore__ inline void Request(Meetings& meetings) {
    const Halves slot = ports_.packs.Acquire<bfloat16_t>();
    if (hasRequestedState_) {
      meetings.AwaitAll(ahead_.item / items_.inStep + 1);
      const Bytes pack = workspace_.Pack(ahead_.item);
      LoadPadded(slot[kValues], values_.Rows(ahead_.Tokens(), ahead_.width, ahead_.firstChannel), kChunk);
      LoadMatrices(slot, QueriesAndKeysOf(pack));
      if (folded_) {
        DataCopy(slot[kPackZ / 2], As<bfloat16_t>(pack[kPackZ]), (kPackBytes - kPackZ) / 2);
      } else {
        LoadMatrices(slot[kPackZ / 2], SolvedOf(pack));
        LoadMatrices(slot[kDecay], DecayOf(pack));
      }
      hasRequestedState_ = !ahead_.AtLastChunk();
      ahead_.Next();
    } else {
      const GmRows state = FirstState(ahead_);
      const uint32_t width = Lesser(ahead_.width, kSlice);
      for (uint32_t row = 0; row < ahead_.width; row += width)
        LoadPadded(slot[row * 2 * kKeyDim], state.Slice(row, Lesser(state.count, width)), width);
      hasRequestedState_ = true;
    }
    ports_.packs.Publish();
  }

  // A product with the identity is the way into L0C, and is exact.
  __aicore__ inline void LoadState(const ScanCursor& at, const Halves& slot) {
    width_ = Lesser(at.width, kSlice);
    slices_ = at.width / width_;
    const uint32_t elementBytes = FirstState(at).bytes / kKeyDim;
    const Halves left = InL0A<0, kL0ABytes>::Get<bfloat16_t>(), right = At<RightZ>();
    const L1Matrix identity = L1Matrix::Nz(At<FloatIdentity>(), kFractalSide, 2 * kFractalSide).T();
    ports_.AwaitProducts();
    LoadRight(right, elementBytes == sizeof(float) ? identity : ports_.Identity());
    for (uint32_t slice = 0; slice < slices_; ++slice) {
      const uint32_t first = slice * 2 * kTileFloats;
      LoadLeft(left[first], Stacked(Wide(slot[first], 0, width_ * elementBytes / 2)));
      ports_.AwaitLoads();
      elementBytes == sizeof(float)
          ? SetFloats(State(slice), left[first].ReinterpretCast<float>(), right.ReinterpretCast<float>())
          : AddStacked(State(slice), left[first], right, width_ * kKeyDim, true);
      KeepHigh(slice);
    }
    ports_.AwaitProducts();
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
  const Items& items_;
  const SlotTable& table_;
  const TokenTensor out_, values_;
  // The channels of a step's two items. The convolution gives the vector cores work for half as long again.
  const int32_t share_;
  const bool folded_;
  ScanCursor at_;
  ScanCursor ahead_;    // at the next request
  uint32_t width_ = 0;  // of a slice
  uint32_t slices_ = 0;
  uint32_t turn_ = 0;
  int32_t requested_ = 0;
  bool hasState_ = false;
  bool hasRequestedState_ = false;
};

}  // namespace chunk
}  // namespace k3
