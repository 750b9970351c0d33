// TPipe, which hands out a core's memory and events, and TBuf. They issue the flags that the vendor's do.
#pragma once

#include "ascendc/sync.h"
#include "ascendc/system.h"
#include "others/units.h"

namespace twin {

// One buffer of a queue.
struct Slot {
  enum State : uint8_t { kFree, kAllocated, kQueued };

  View view;
  State state = kFree;
  AscendC::TPosition position = {};
  AscendC::HardEvent freed = {};  // what its last user raises
  int8_t freedId = -1, filledId = -1;
};

}  // namespace twin

namespace AscendC {

using TEventID = int8_t;
using QuePosition = TPosition;

template <TPosition pos = TPosition::LCM>
class TBuf {
 public:
  template <typename T>
  LocalTensor<T> Get() const {
    return LocalTensor<T>(view_);
  }
  template <typename T>
  LocalTensor<T> Get(uint32_t len) const {
    return GetWithOffset<T>(len, 0);
  }
  template <typename T>
  LocalTensor<T> GetWithOffset(uint32_t size, uint32_t bufOffset) const {
    const uint64_t begin = view_.begin + bufOffset, end = begin + uint64_t{size} * sizeof(T);
    if (bufOffset % 32 || end > view_.end) {
      twin::Refuse("GetWithOffset", "out of bounds, or not aligned: bytes %u to %lu of a TBuf of %lu",
                   bufOffset, end - view_.begin, view_.end - view_.begin);
    }
    return LocalTensor<T>({view_.space, view_.type, begin, begin, end});
  }

 private:
  friend class TPipe;

  twin::View view_;
};

class TPipe {
 public:
  TPipe() {
    if (std::exchange(twin::CoreAllocator(), this)) {
#ifdef TWIN_NESTED_PIPES
      for (int id = 0; id < HeldEvents(); ++id) twin::CountEventTwice(twin::Pipe::kM, twin::Pipe::kMte1, id);
#else
      twin::Refuse("TPipe", "deadlock: the core has one already");
#endif
    }
#ifdef TWIN_RESERVED_EVENTS
    twin::AllowReservedEvents();
#endif
    InitSocState();
    for (int i = 0; i < HeldEvents(); ++i) SetFlag<HardEvent::M_MTE1>(AllocEventID<HardEvent::M_MTE1>());
  }
  TPipe(const TPipe&) = delete;
  ~TPipe() {
    if (!destroyed_) Destroy();
  }

  void Destroy() {
    destroyed_ = true;
    twin::CoreAllocator() = nullptr;
    AwaitFreeSlots("Destroy");
    for (int8_t i = 0; i < HeldEvents(); ++i) {
      int8_t id = i;
      TwinAwait("Destroy", HardEvent::M_MTE1, id);
    }
    PipeBarrier<PIPE_ALL>();
  }

  // The next buffers start at 0 again. There is no barrier in it.
  void Reset() {
    AwaitFreeSlots("Reset");
    InitSocState();
    slotCount_ = 0;
    std::memset(ends_, 0, sizeof(ends_));
    std::memset(taken_, 0, sizeof(taken_));
    TakenOf(HardEvent::M_MTE1) = (1 << HeldEvents()) - 1;
  }

  template <TPosition pos>
  bool InitBuffer(TBuf<pos>& buf, uint32_t len) {
    buf.view_ = Place("InitBuffer", twin::SpaceOf(pos), len).view;
    return true;
  }
  template <typename Queue>
  bool InitBuffer(Queue& que, uint8_t num, uint32_t len) {
    const twin::Call call("InitBuffer");
    twin::RequireRange(call, "num", num, 1, kMaxSlots);
    que.TwinAttach(slots_ + slotCount_, num);
    for (uint8_t i = 0; i < num; ++i) Place(call, Queue::kSpace, len);
    return true;
  }

  TEventID FetchEventID(HardEvent evt) {
    const int id = __builtin_ctz(~uint32_t{TakenOf(evt)});
    if (id == 8) twin::Refuse("TPipe", "all eight events between these two pipes are in use");
    if (id >= 6) twin::AllowReservedEvents();
    return id;
  }
  template <HardEvent evt>
  TEventID FetchEventID() {
    return FetchEventID(evt);
  }
  template <HardEvent evt>
  TEventID AllocEventID() {
    const TEventID id = FetchEventID(evt);
    TakenOf(evt) |= 1 << id;
    return id;
  }
  template <HardEvent evt>
  void ReleaseEventID(TEventID id) {
    TakenOf(evt) &= ~(1 << id);
  }

  // Waits for an event that a queue has raised, if any, and gives it back.
  void TwinAwait(const twin::Call& call, HardEvent event, int8_t& id) {
    if (id < 0) return;
    twin::WaitEvent(call, twin::From(event), twin::To(event), id);
    TakenOf(event) &= ~(1 << id);
    id = -1;
  }
  // The tensors that the queues at a position have handed out, and not had back.
  uint32_t TwinHeld(TPosition position) const {
    uint32_t held = 0;
    for (uint32_t i = 0; i < slotCount_; ++i)
      held += slots_[i].state != twin::Slot::kFree && slots_[i].position == position;
    return held;
  }
  // The part of the UB that no buffer has, where high-level calls keep their intermediates.
  twin::View TwinStack() const {
    const uint64_t begin = ends_[static_cast<int>(twin::Space::kUb)];
    const uint64_t end = twin::Capacity(twin::Space::kUb);
    return {twin::Space::kUb, {}, begin, begin, begin < end ? end : begin};
  }

 private:
  static constexpr uint32_t kMaxSlots = 64;

  // On A3's cube core a TPipe keeps three events raised, for the Matmul API.
  static int HeldEvents() { return __NPU_ARCH__ == 2201 && twin::OnCube() ? 3 : 0; }

  uint8_t& TakenOf(HardEvent event) { return taken_[static_cast<uint8_t>(event)]; }

  void AwaitFreeSlots(const char* name) {
    for (uint32_t i = 0; i < slotCount_; ++i) {
      if (slots_[i].state == twin::Slot::kFree) TwinAwait(name, slots_[i].freed, slots_[i].freedId);
    }
  }

  twin::Slot& Place(const twin::Call& call, twin::Space space, uint64_t bytes) {
    twin::RequireRange(call, "the number of buffers", slotCount_ + 1, 1, kMaxSlots);
    uint64_t& end = ends_[static_cast<int>(space)];
    const uint64_t begin = std::exchange(end, end + (bytes + 31) / 32 * 32);
    // A buffer may cover the UB's last 256 bytes, as long as nothing touches them.
    if (space != twin::Space::kNone && end > (twin::Capacity(space) + 1023) / 1024 * 1024) {
      twin::Refuse(call, "overflow: the buffers end at %lu, and their memory holds %u bytes", end,
                   twin::Capacity(space));
    }
    return slots_[slotCount_++] = {{space, {}, begin, begin, end}};
  }

  twin::Slot slots_[kMaxSlots];
  uint32_t slotCount_ = 0;
  uint64_t ends_[static_cast<int>(twin::Space::kNone) + 1] = {};
  uint8_t taken_[128] = {};
  bool destroyed_ = false;
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() {
  if (!twin::CoreAllocator()) twin::Refuse("GetTPipePtr", "the kernel has made no TPipe");
  return static_cast<AscendC::TPipe*>(twin::CoreAllocator());
}
