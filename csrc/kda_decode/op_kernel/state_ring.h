// Halves of states on their way through the UB. Each is loaded, updated and stored in the same slot, as
// float32.
#pragma once

#include "ub_plan.h"

namespace k3 {
namespace decode {

// Rows are `Pitch` floats apart. With bfloat16 states the ring has only two slots, and the third serves the
// casts.
template <uint32_t Pitch>
class StateRing {
 public:
  using Slots = InUb<0, kHalfRows * Pitch * sizeof(float), 3>;
  static_assert(Slots::kSlots <= kOutEvent);

  __aicore__ inline explicit StateRing(uint32_t elementBytes)
      : narrow_(elementBytes != sizeof(float)), size_(narrow_ ? kSpare : Slots::kSlots) {
    for (uint32_t slot = 0; slot < size_; ++slot) Free(slot);
    if (narrow_) SetFlag<HardEvent::MTE3_V>(kSpare);
  }
  __aicore__ inline ~StateRing() {
    for (uint32_t slot = 0; slot < size_; ++slot) AwaitFree(slot);
    if (narrow_) WaitFlag<HardEvent::MTE3_V>(kSpare);
  }

  __aicore__ static inline Floats Get(uint32_t slot) { return Slots::Get(slot); }

  // Each half starts to load once a slot is free. The last request must have started in full before the next.
  __aicore__ inline void Request(const GmRows& state) {
    wanted_ = state;
    Load();
  }

  // The slot of the oldest half that has been requested.
  __aicore__ inline uint32_t Receive() {
    const uint32_t slot = received_++ % size_;
    WaitFlag<HardEvent::MTE2_V>(slot);
    if (narrow_) Widen(slot);
    return slot;
  }

  __aicore__ inline void Store(const GmRows& target, uint32_t slot) {
    if (!narrow_) {
      Order<HardEvent::V_MTE3>(slot);
      return CopyOut(target, Slots::template Get<uint8_t>(slot), kGap);
    }
    const Narrow half = Slots::template Get<bfloat16_t>(kSpare);
    WaitFlag<HardEvent::MTE3_V>(kSpare);
    for (uint32_t c = 0; c < kKeyDim; c += kRepeatFloats) {
      Cast(half[c], Get(slot)[c], RoundMode::CAST_RINT, kRepeatFloats, kHalfRows,
           UnaryRepeatParams(1, 1, kNarrowBlocks, kPitchBlocks));
    }
    Order<HardEvent::V_MTE3>(kSpare);
    CopyOut(target, half.ReinterpretCast<uint8_t>());
    SetFlag<HardEvent::MTE3_V>(kSpare);
  }

  // For a half that changes again: Keep after its store, and Reclaim before the change.
  __aicore__ static inline void Keep(uint32_t slot) { SetFlag<HardEvent::MTE3_V>(slot); }
  __aicore__ static inline void Reclaim(uint32_t slot) { WaitFlag<HardEvent::MTE3_V>(slot); }

  // Of the oldest half.
  __aicore__ inline void Release() {
    Free(released_++ % size_);
    Load();
  }

 private:
  using Narrow = LocalTensor<bfloat16_t>;
  static constexpr uint32_t kSpare = Slots::kSlots - 1;
  static constexpr uint32_t kPitchBlocks = Pitch / kBlockFloats, kGap = kPitchBlocks - kRowBlocks;
  static constexpr uint32_t kNarrowBlocks = kBfloat16Row / kBlockBytes;

  __aicore__ static inline void Free(uint32_t slot) {
    SetFlag<HardEvent::V_MTE2>(slot);
    SetFlag<HardEvent::MTE3_MTE2>(slot);
  }
  __aicore__ static inline void AwaitFree(uint32_t slot) {
    WaitFlag<HardEvent::V_MTE2>(slot);
    WaitFlag<HardEvent::MTE3_MTE2>(slot);
  }

  __aicore__ inline void Load() {
    while (wanted_.count > 0 && loaded_ - released_ < size_) {
      const uint32_t slot = loaded_++ % size_;
      AwaitFree(slot);
      CopyIn(Slots::template Get<uint8_t>(slot), wanted_.Slice(0, kHalfRows), narrow_ ? 0 : kGap);
      SetFlag<HardEvent::MTE2_V>(slot);
      wanted_ = wanted_.Slice(wanted_.count > kHalfRows ? kHalfRows : 0, wanted_.count - kHalfRows);
    }
  }

  __aicore__ static inline void Widen(uint32_t slot) {
    constexpr uint32_t kCount = kHalfRows * kKeyDim;
    const Narrow half = Slots::template Get<bfloat16_t>(kSpare)[kCount];
    DataCopy(half, Slots::template Get<bfloat16_t>(slot), kCount);
    Barrier();
    for (uint32_t c = 0; c < kKeyDim; c += kRepeatFloats) {
      Cast(Get(slot)[c], half[c], RoundMode::CAST_NONE, kRepeatFloats, kHalfRows,
           UnaryRepeatParams(1, 1, kPitchBlocks, kNarrowBlocks));
    }
    Barrier();
  }

  const bool narrow_;
  const uint32_t size_;
  GmRows wanted_{};
  uint64_t loaded_ = 0, received_ = 0, released_ = 0;
};

}  // namespace decode
}  // namespace k3
