// TQue and TQueBind: buffers that pass from one pipe to the next, with an event each way.
#pragma once

#include "others/pipe.h"

namespace twin {

struct Passage {
  AscendC::HardEvent filled, freed;
};

template <AscendC::TPosition Source, AscendC::TPosition Target>
constexpr Passage PassageOf() {
  using enum AscendC::HardEvent;
  using enum Space;
  constexpr Space kFrom = SpaceOf(Source), kTo = SpaceOf(Target);
  if constexpr (kFrom == kGm && kTo == kUb) {
    return {MTE2_V, V_MTE2};
  } else if constexpr (kFrom == kUb && kTo == kGm) {
    return {V_MTE3, MTE3_V};
  } else if constexpr (kFrom == kUb && kTo == kUb) {
    return {MTE2_MTE3, MTE3_MTE2};
  } else if constexpr (kFrom == kGm && kTo == kL1) {
    return {MTE2_MTE1, MTE1_MTE2};
  } else if constexpr (kFrom == kL1 && (kTo == kL0A || kTo == kL0B)) {
    return {MTE1_M, M_MTE1};
  } else {
    static_assert(kFrom == kL0C && kTo == kGm, "the twin has no queue between these positions");
    return {M_FIX, FIX_M};
  }
}

// The two ends of a TQue. VECCALC has none.
constexpr AscendC::TPosition EndOf(AscendC::TPosition position, bool source) {
  using enum AscendC::TPosition;
  if (position == VECCALC) return GM;
  if (position == VECOUT || position == CO1) return source ? position : GM;
  return !source ? position : position == A2 || position == B2 ? A1 : GM;
}

}  // namespace twin

namespace AscendC {

template <TPosition src, TPosition dst, int32_t depth, auto mask = 0>
class TQueBind {
  static_assert(depth > 0, "the twin has no in-place queues");
  static constexpr TPosition kPosition = twin::SpaceOf(dst) == twin::Space::kGm ? src : dst;

 public:
  static constexpr twin::Space kSpace = twin::SpaceOf(kPosition);

  template <typename T>
  LocalTensor<T> AllocTensor() {
    const twin::Call call("AllocTensor");
    for (uint32_t tried = 0; tried < count_; ++tried) {
      twin::Slot& slot = slots_[std::exchange(cursor_, (cursor_ + 1) % count_)];
      if (slot.state != twin::Slot::kFree) continue;
      slot.state = twin::Slot::kAllocated;
      slot.position = kPosition;
      twin::RequireRange(call, "the number of tensors held at this position",
                         GetTPipePtr()->TwinHeld(kPosition), 1, 8);
      GetTPipePtr()->TwinAwait(call, kPassage.freed, slot.freedId);
      return LocalTensor<T>(slot.view);
    }
    twin::Refuse(call, "deadlock: none of the queue's %u buffers is free", count_);
  }

  template <typename T>
  bool EnQue(const LocalTensor<T>& tensor) {
    const twin::Call call("EnQue");
    if (tail_ - head_ == depth) twin::Refuse(call, "overflow: the queue's depth is %d", depth);
    twin::Slot& slot = *(queued_[tail_++ % depth] = &Held(call, tensor.TwinView()));
    slot.state = twin::Slot::kQueued;
    slot.filledId = Raise<kPassage.filled>(call);
    return true;
  }

  template <typename T>
  LocalTensor<T> DeQue() {
    const twin::Call call("DeQue");
    if (head_ == tail_) twin::Refuse(call, "the queue is empty");
    twin::Slot& slot = *queued_[head_++ % depth];
    slot.state = twin::Slot::kAllocated;
    GetTPipePtr()->TwinAwait(call, kPassage.filled, slot.filledId);
    return LocalTensor<T>(slot.view);
  }

  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor) {
    const twin::Call call("FreeTensor");
    twin::Slot& slot = Held(call, tensor.TwinView());
    slot.state = twin::Slot::kFree;
    slot.freed = kPassage.freed;
    slot.freedId = Raise<kPassage.freed>(call);
  }

  void FreeAllEvent() {
    for (uint32_t i = 0; i < count_; ++i)
      GetTPipePtr()->TwinAwait("FreeAllEvent", kPassage.freed, slots_[i].freedId);
  }

  int32_t GetTensorCountInQue() const { return tail_ - head_; }
  bool HasTensorInQue() const { return tail_ != head_; }
  bool VacantInQue() const { return tail_ - head_ < depth; }
  bool HasIdleBuffer() const {
    for (uint32_t i = 0; i < count_; ++i) {
      if (slots_[i].state == twin::Slot::kFree) return true;
    }
    return false;
  }

  void TwinAttach(twin::Slot* slots, uint32_t count) { slots_ = slots, count_ = count, cursor_ = 0; }

 private:
  static constexpr twin::Passage kPassage = twin::PassageOf<src, dst>();

  template <HardEvent event>
  static TEventID Raise(const twin::Call& call) {
    const TEventID id = GetTPipePtr()->AllocEventID<event>();
    twin::SetEvent(call, twin::From(event), twin::To(event), id);
    return id;
  }

  twin::Slot& Held(const twin::Call& call, const twin::View& view) {
    for (twin::Slot* slot = slots_; slot != slots_ + count_; ++slot) {
      if (view.space == kSpace && view.begin == slot->view.begin && slot->state == twin::Slot::kAllocated)
        return *slot;
    }
    twin::Refuse(call, "the tensor is not one that this queue has handed out");
  }

  twin::Slot* slots_ = nullptr;
  twin::Slot* queued_[depth];
  uint32_t count_ = 0, cursor_ = 0;
  int64_t head_ = 0, tail_ = 0;
};

template <TPosition pos, int32_t depth, auto mask = 0>
class TQue : public TQueBind<twin::EndOf(pos, true), twin::EndOf(pos, false), depth, mask> {};

}  // namespace AscendC
