// Replay on A5, whose registers multiply float32 almost as fast as its cube does, without a hand-over.
//
// UB, in KiB: halves of states 3 x 34, old records 24, decayed [k; q] 16, their products 16, scores 2.
#pragma once

#include "chunk_registers.h"
#include "records.h"
#include "state_ring.h"

namespace k3 {
namespace decode {

class Replay {
 public:
  __aicore__ inline Replay(const Addresses& at, const KdaDecodeTiling& tiling, const Share&,
                           const Tasks& tasks)
      : tasks_(tasks), states_(tasks.Pool().ElementBytes()), records_(at.records, tiling.records) {}

  __aicore__ static inline Share TurnOf(const Share& share) { return share; }

  __aicore__ inline void Prefetch(const Task& task) {
    records_.Prefetch(task);
    if (task.live) states_.Request(tasks_.State(task.source, task));
  }

  __aicore__ inline Outputs Run(const Task& task, const Task& next, TokenStage&) {
    const Floats products = Products::Get();
    if (next.live) states_.Request(tasks_.State(next.source, next));
    if (task.live) FoldAndMultiply(task);
    records_.Prefetch(next);
    if (const uint16_t count = task.live ? task.tokens.count : 0) {
      // u = beta (v - k S^T - Akk u);  o = q S^T + Aqk u
      asc_vf_call<reg::Score>(Address(Scores::Get()), Address(Qkv::Get()), Address(Decays::Get()), count);
      asc_vf_call<reg::Solve>(Address(products), Address(Scores::Get()),
                              Address(Qkv::Get()[2 * count * kKeyDim]), Address(Betas::Get()), count);
      records_.StoreUpdates(task, products);
      records_.AwaitKeysAndDecays();
    }
    return {products[kKeyDim], 2 * kKeyDim};
  }

 private:
  using States = StateRing<reg::kStatePitch>;
  using OldRecords = InUb<States::Slots::kEnd, Accepted::kBytes>;
  using Decayed = InUb<OldRecords::kEnd, 2 * kTokens * kRowBytes>;
  using Products = InUb<Decayed::kEnd, 2 * kTokens * kRowBytes>;
  using Scores = InUb<Products::kEnd, kTokens * reg::kScorePitch * sizeof(float)>;
  static_assert(Scores::kEnd <= kFormBytes);

  __aicore__ inline void FoldAndMultiply(const Task& task) {
    const Accepted old = records_.Receive(task);
    const uint16_t accepted = old.count, count = task.tokens.count, eights = DivideUp(2 * count, 8);
    if (accepted > 0)
      asc_vf_call<reg::DecayToEnd>(Address(old.Decay()), Address(old.Key()), Address(old.Decay()), accepted);
    if (count > 0) {
      records_.StoreKeysAndDecays(task);
      asc_vf_call<reg::DecayFromStart>(Address(Decayed::Get()), Address(Qkv::Get()), Address(Decays::Get()),
                                       count, static_cast<uint16_t>(4 * eights - count));
      records_.AwaitUpdates();
    }
    for (uint32_t row = 0; row < kKeyDim; row += kHalfRows) {
      const uint32_t half = states_.Receive();
      const Floats state = States::Get(half);
      // S = S * decay + the sum of u k^T over the accepted tokens
      if (accepted > 0) {
        asc_vf_call<reg::Fold>(Address(state), Address(old.Decay()), Address(old.Update()[row]),
                               Address(old.Key()), accepted, uint16_t{kHalfRows / 8});
        states_.Store(tasks_.State(task.source, task).Slice(row, kHalfRows), half);
      }
      // [k; q] S^T
      if (count > 0) {
        asc_vf_call<reg::Multiply>(Address(Products::Get()[row]), Address(Decayed::Get()), Address(state),
                                   eights, uint16_t{kHalfRows / 16});
      }
      states_.Release();
    }
    records_.Release(old);
  }

  const Tasks& tasks_;
  States states_;
  Records<OldRecords> records_;
};

}  // namespace decode
}  // namespace k3
