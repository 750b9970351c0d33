// On-chip buffers, placed at compile time, and the events that pass them from one pipe to another.
#pragma once

#include "common/chip.h"

namespace k3 {

// `Slots` buffers of `Bytes` each. A plan is a chain of regions, each starting at the last one's kEnd.
template <TPosition Position, uint32_t Capacity, uint32_t Start, uint32_t Bytes, uint32_t Slots>
struct Region {
  static constexpr uint32_t kBytes = Bytes;
  static constexpr uint32_t kSlots = Slots;
  static constexpr uint32_t kEnd = Start + Slots * Bytes;
  static_assert(kEnd <= Capacity, "the plan outgrows this memory");
  static_assert(Start % kBlockBytes == 0 && Bytes % kBlockBytes == 0, "buffers are whole blocks");

  template <typename T = float>
  __aicore__ static inline LocalTensor<T> Get(uint32_t slot = 0) {
    return LocalTensor<T>(Position, Start + slot * Bytes, Bytes / sizeof(T));
  }
};

template <uint32_t Start, uint32_t Bytes, uint32_t Slots = 1>
using InUb = Region<TPosition::VECCALC, kUbBytes, Start, Bytes, Slots>;
template <uint32_t Start, uint32_t Bytes, uint32_t Slots = 1>
using InL1 = Region<TPosition::A1, kL1Bytes, Start, Bytes, Slots>;

// Holds up the event's second pipe until its first has come this far.
template <HardEvent Event>
__aicore__ inline void Order(int32_t event) {
  SetFlag<Event>(event);
  WaitFlag<Event>(event);
}

// A ring of buffers between two pipes: the producer acquires and publishes, the consumer receives and
// releases. No call holds up the scalar unit, so the producer runs as many slots ahead as there are.
template <typename Slots, HardEvent Filled, HardEvent Drained, int32_t FirstEvent>
class Channel {
 public:
  static constexpr int32_t kNextEvent = FirstEvent + Slots::kSlots;
  static_assert(kNextEvent <= kEvents, "the channels of these two pipes need too many events");

  // It may use only the first `slots`.
  __aicore__ inline Channel(int32_t slots = Slots::kSlots) : slots_(slots) {
    for (int32_t event = FirstEvent; event < kNextEvent; ++event) SetFlag<Drained>(event);
  }
  __aicore__ inline ~Channel() {
    for (int32_t event = FirstEvent; event < kNextEvent; ++event) WaitFlag<Drained>(event);
  }

  template <typename T>
  __aicore__ inline LocalTensor<T> Acquire() {
    WaitFlag<Drained>(FirstEvent + head_);
    return Slots::template Get<T>(head_);
  }
  __aicore__ inline void Publish() {
    SetFlag<Filled>(FirstEvent + head_);
    head_ = head_ + 1 == slots_ ? 0 : head_ + 1;
  }
  template <typename T>
  __aicore__ inline LocalTensor<T> Receive() {
    WaitFlag<Filled>(FirstEvent + tail_);
    return Slots::template Get<T>(tail_);
  }
  // For a consumer that needs the next slot before it releases this one.
  template <typename T>
  __aicore__ inline LocalTensor<T> ReceiveNext() {
    const int32_t next = tail_ + 1 == slots_ ? 0 : tail_ + 1;
    WaitFlag<Filled>(FirstEvent + next);
    return Slots::template Get<T>(next);
  }
  __aicore__ inline void Release() {
    SetFlag<Drained>(FirstEvent + tail_);
    tail_ = tail_ + 1 == slots_ ? 0 : tail_ + 1;
  }

  // For a consumer that takes each slot at once: Acquire, HandOver after each write, and Recycle.
  __aicore__ inline void HandOver() {
    SetFlag<Filled>(FirstEvent + head_);
    WaitFlag<Filled>(FirstEvent + head_);
  }
  __aicore__ inline void Recycle() {
    Release();
    head_ = tail_;
  }

 private:
  int32_t slots_;
  int32_t head_ = 0;
  int32_t tail_ = 0;
};

}  // namespace k3
