// The form with a slot for each token: the delta rule token by token.
//
// The time goes to storing the states. The rows of S do not depend on each other, so one half of it takes a
// token while the other is being stored.
//
// UB, in KiB: halves of states 3 x 32.
#pragma once

#include "state_ring.h"
#include "tokens.h"

namespace k3 {
namespace decode {

class Recurrence {
 public:
  __aicore__ inline Recurrence(const Addresses&, const KdaDecodeTiling&, const Share&, const Tasks& tasks)
      : tasks_(tasks), states_(tasks.Pool().ElementBytes()) {}

  __aicore__ static inline Share TurnOf(const Share& share) { return share; }

  __aicore__ inline void Prefetch(const Task& task) {
    if (task.live) states_.Request(tasks_.State(task.source, task));
  }

  // Each token's output takes the place of its value.
  __aicore__ inline Outputs Run(const Task& task, const Task& next, TokenStage&) {
    Prefetch(next);
    const uint32_t count = task.live ? task.tokens.count : 0;
    const Floats kq = Qkv::Get(), values = kq[2 * count * kKeyDim];
    uint32_t halves[2] = {};
    for (uint32_t t = 0; t < count; ++t) {
      const int64_t slot = tasks_.Slot(task.sequence, t);
      for (uint32_t row = 0; row < kKeyDim; row += kHalfRows) {
        uint32_t& half = halves[row / kHalfRows];
        if (t == 0) {
          half = states_.Receive();
        } else {
          states_.Reclaim(half);
        }
        const Floats v = values[t * kKeyDim + row];
        const Token token{kq[2 * t * kKeyDim], kq[(2 * t + 1) * kKeyDim], Decays::Get()[t * kKeyDim], v,
                          Betas::Get()[t * kBlockFloats]};
        StartDeltaStep(States::Get(half), v, token, kHalfRows, Scratch::Get());
        if (tasks_.Pool().Holds(slot)) states_.Store(tasks_.State(slot, task).Slice(row, kHalfRows), half);
        FinishDeltaStep(States::Get(half), v, token, kHalfRows, Scratch::Get());
        if (t + 1 < count) {
          states_.Keep(half);
        } else {
          states_.Release();
        }
      }
    }
    return {values, kKeyDim};
  }

 private:
  using States = StateRing<kKeyDim>;
  static_assert(States::Slots::kEnd <= kFormBytes);

  const Tasks& tasks_;
  States states_;
};

}  // namespace decode
}  // namespace k3
