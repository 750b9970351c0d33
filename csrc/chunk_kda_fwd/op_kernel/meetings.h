// The cube cores' barrier, in two halves, so that a core waits only once it has run out of packs.
#pragma once

#include "workspace.h"

namespace k3 {
namespace chunk {

// A core arrives at meeting n once its packs of step n are complete, and it has scanned the steps that are
// due.
class Meetings {
 public:
  __aicore__ inline Meetings(int32_t steps) : steps_(steps) {}

  // Two flags take turns, so that no core sets one again before all have set it.
  __aicore__ inline void Arrive() {
    AwaitAll(arrived_ - 1);
    CrossCoreSetFlag<kAllOfAKind, PIPE_FIX>(kCubesMeet + arrived_++ % 2);
  }

  // Waits for the first `count` meetings, and tells the vector cores of each step that is scanned.
  __aicore__ inline void AwaitAll(int32_t count) {
    for (; over_ < count; ++over_) {
      CrossCoreWaitFlag<kAllOfAKind, PIPE_S>(kCubesMeet + over_ % 2);
      for (; announced_ < StepsDue(over_); ++announced_) SignalVectors(kStepScanned);
    }
  }

  __aicore__ inline int32_t Arrived() const { return arrived_; }

  // Towards the end the lag shrinks to two steps, so that few norms are left after the scan.
  __aicore__ inline int32_t StepsDue(int32_t meeting) const {
    return Greater(meeting + 1 - kScanLag, Lesser(meeting - 1, 2 * meeting - steps_));
  }

 private:
  const int32_t steps_;
  int32_t arrived_ = 0;
  int32_t over_ = 0;
  int32_t announced_ = 0;
};

}  // namespace chunk
}  // namespace k3
