// Replay's records: the key, the update u and the decay of each token of a step.
#pragma once

#include "tokens.h"

namespace k3 {
namespace decode {

// Accepted records in the UB.
struct Accepted {
  static constexpr uint32_t kPartFloats = kTokens * kKeyDim, kBytes = 3 * kPartFloats * sizeof(float);

  Floats data;
  uint32_t count;

  __aicore__ inline Floats Key(uint32_t j = 0) const { return data[j * kKeyDim]; }
  __aicore__ inline Floats Update(uint32_t j = 0) const { return data[kPartFloats + j * kKeyDim]; }
  __aicore__ inline Floats Decay(uint32_t j = 0) const { return data[2 * kPartFloats + j * kKeyDim]; }
};

template <typename Slot>
class Records {
 public:
  __aicore__ inline Records(GM_ADDR records, const PoolArguments& arguments) : pool_(records, arguments) {}
  __aicore__ inline ~Records() { AwaitUpdates(); }

  __aicore__ inline void Prefetch(const Task& task) {
    if (!task.live || task.accepted == 0) return;
    CopyIn(
        queue_.template Acquire<uint8_t>(),
        Moved(pool_.Rows(task.records, task.tokens.head, 0, 3, task.accepted * kKeyDim), task.layer.records),
        (kTokens - task.accepted) * kRowBlocks);
    queue_.Publish();
  }

  __aicore__ inline Accepted Receive(const Task& task) {
    if (!task.live || task.accepted == 0) return {Slot::Get(), 0};
    return {queue_.template Receive<float>(), task.accepted};
  }

  __aicore__ inline void Release(const Accepted& accepted) {
    if (accepted.count > 0) queue_.Release();
  }

  // They overwrite the old records, so this comes after Receive. The next task's tokens need
  // AwaitKeysAndDecays.
  __aicore__ inline void StoreKeysAndDecays(const Task& task) {
    Order<HardEvent::V_MTE3>(kLateEvent);
    CopyOut(Part(task, kKeys), Qkv::Get<uint8_t>(), kRowBlocks);
    CopyOut(Part(task, kDecays), Decays::Get<uint8_t>());
    SetFlag<HardEvent::MTE3_V>(kLateEvent);
  }
  __aicore__ static inline void AwaitKeysAndDecays() { WaitFlag<HardEvent::MTE3_V>(kLateEvent); }

  // From every second row of `pairs`, which may change again after AwaitUpdates.
  __aicore__ inline void StoreUpdates(const Task& task, const Floats& pairs) {
    Order<HardEvent::V_MTE3>(kTokensEvent);
    CopyOut(Part(task, kUpdates), pairs.ReinterpretCast<uint8_t>(), kRowBlocks);
    SetFlag<HardEvent::MTE3_V>(kTokensEvent);
    storing_ = true;
  }
  __aicore__ inline void AwaitUpdates() {
    if (storing_) WaitFlag<HardEvent::MTE3_V>(kTokensEvent);
    storing_ = false;
  }

 private:
  enum Row : uint32_t { kKeys, kUpdates, kDecays };

  __aicore__ inline GmRows Part(const Task& task, Row row) const {
    return {pool_.Rows(task.records, task.tokens.head, row, 1).data, task.tokens.count, kRowBytes, kRowBytes};
  }

  const StatePool pool_;
  InQueue<Slot, kOutEvent> queue_;
  bool storing_ = false;
};

}  // namespace decode
}  // namespace k3
