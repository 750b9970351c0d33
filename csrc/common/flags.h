// Flags between the cores of a mixed kernel.
#pragma once

#include "common/chip.h"
// On A3, the code that CANN generates around a mixed kernel calls matmul::clearWorkspace.
#include "lib/matmul_intf.h"

namespace k3 {

// A cube core's flag reaches both of its vector cores, and theirs reaches it once both have set it.
constexpr uint8_t kWithinCore = 2;
// A flag that reaches all cores of a kind once all have set it. It needs the batch schedule mode.
constexpr uint8_t kAllOfAKind = 0;

template <pipe_t Last = PIPE_MTE3>
__aicore__ inline void SignalCube(uint16_t flag) {
  CrossCoreSetFlag<kWithinCore, Last>(flag);
}
template <pipe_t Last = PIPE_FIX>
__aicore__ inline void SignalVectors(uint16_t flag) {
  CrossCoreSetFlag<kWithinCore, Last>(flag);
}
// A3 holds up the whole core, and A5 only pipe `Next`.
template <pipe_t Next = PIPE_MTE2>
__aicore__ inline void Await(uint16_t flag) {
  CrossCoreWaitFlag<kWithinCore, Next>(flag);
}

// Holds up pipe `Next` until pipe `Last` has come this far on all cores of this kind.
template <pipe_t Last, pipe_t Next>
__aicore__ inline void Meet(uint16_t flag) {
  CrossCoreSetFlag<kAllOfAKind, Last>(flag);
  CrossCoreWaitFlag<kAllOfAKind, Next>(flag);
}

// Neither kind of core can reach all of the other kind. So the vector cores meet, after their own cube's
// signal or before theirs to it, and no cube stops for another.
__aicore__ inline void AwaitAllCubes(uint16_t flag, uint16_t meeting) {
  Await<PIPE_MTE3>(flag);
  Meet<PIPE_MTE3, PIPE_MTE2>(meeting);
}
__aicore__ inline void PassToCubes(uint16_t meeting, uint16_t flag) {
  Meet<PIPE_MTE3, PIPE_MTE3>(meeting);
  SignalCube(flag);
}

}  // namespace k3
