// Flags that go wrong in some order of the cores, though not in the one that the twin runs: the cube core as
// far as it can, and then each vector core. Each kernel runs on one block.
#include "rig.h"

// the counter of flag 0 can pass 15
//   CrossCoreSetFlag on cube core 0 at #1
__global__ __aicore__ void the_answer_comes_before_the_wait(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC {
    for (int i = 0; i < 15; ++i) CrossCoreSetFlag<2, PIPE_FIX>(0);
    CrossCoreWaitFlag(1);
    CrossCoreSetFlag<2, PIPE_FIX>(0);  // #1
  } else {
    if (mended) CrossCoreWaitFlag(0);
    CrossCoreSetFlag<2, PIPE_MTE3>(1);
    for (int i = mended; i < 16; ++i) CrossCoreWaitFlag(0);
  }
}

// the counter of flag 0 can pass 15
//   CrossCoreSetFlag on cube core 0 at #1
// the counter of flag 1 can pass 15
//   CrossCoreSetFlag on vector core 0 at #2
__global__ __aicore__ void another_pipe_awaits_the_answer_a5(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  for (int i = 0; i < 16; ++i) {
    if ASCEND_IS_AIC {
      CrossCoreSetFlag<2, PIPE_FIX>(0);  // #1
      mended ? CrossCoreWaitFlag<2, PIPE_FIX>(1) : CrossCoreWaitFlag<2, PIPE_MTE2>(1);
    } else {
      CrossCoreWaitFlag<2, PIPE_V>(0);
      CrossCoreSetFlag<2, PIPE_V>(1);  // #2
    }
  }
}

// the counter of flag 0 can pass 15
//   CrossCoreSetFlag on vector core 0 at #1
__global__ __aicore__ void one_pipe_runs_ahead_of_its_barriers_a5(ARGUMENTS) {
  RIG(MIX_AIV_1_0);
  for (int i = 0; i < (mended ? 15 : 16); ++i) {
    CrossCoreSetFlag<0, PIPE_MTE3>(0);  // #1
    CrossCoreWaitFlag<0, PIPE_MTE2>(0);
  }
}

// reused flag: flag 0 is set in mode 1 while its use in mode 0 may not be over
//   CrossCoreSetFlag on vector core 0 at #1
//   CrossCoreSetFlag on vector core 0 at #2
__global__ __aicore__ void two_modes_at_once(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC
    return;
  CrossCoreSetFlag<0, PIPE_MTE3>(0);  // #1
  if (mended) CrossCoreWaitFlag(0);
  CrossCoreSetFlag<1, PIPE_MTE3>(0);  // #2
  if (!mended) CrossCoreWaitFlag(0);
  CrossCoreWaitFlag(0);
}

// reused flag: flag 0 is set in mode 2 while its use in mode 0 may not be over
//   CrossCoreSetFlag on cube core 0 at #1
//   CrossCoreSetFlag on vector core 1 at #2
__global__ __aicore__ void another_mode_arrives_during_a_barrier(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC {
    CrossCoreSetFlag<0, PIPE_FIX>(0);  // #1
    CrossCoreWaitFlag(0);
    if (mended) CrossCoreSetFlag<2, PIPE_FIX>(1);
    CrossCoreWaitFlag(0);
  } else {
    if (mended) CrossCoreWaitFlag(1);
    CrossCoreSetFlag<2, PIPE_MTE3>(0);  // #2
  }
}

// reused flag: flag 0 is set in mode 0 while its use in mode 2 may not be over
//   CrossCoreSetFlag on cube core 0 at #1
//   CrossCoreSetFlag on cube core 0 at #2
__global__ __aicore__ void a_new_mode_before_the_receivers_have_waited(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC {
    CrossCoreSetFlag<2, PIPE_FIX>(0);  // #1
    CrossCoreWaitFlag(1);
    CrossCoreSetFlag<0, PIPE_FIX>(0);  // #2
    CrossCoreWaitFlag(0);
  } else {
    if (mended) CrossCoreWaitFlag(0);
    CrossCoreSetFlag<2, PIPE_MTE3>(1);
    if (!mended) CrossCoreWaitFlag(0);
  }
}

// reused flag: a set of flag 0 on pipe V can overtake the last one, on pipe MTE3
//   CrossCoreSetFlag on vector core 0 at #1
//   CrossCoreSetFlag on vector core 0 at #2
__global__ __aicore__ void one_flag_from_two_pipes(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIV {
    Fill(a);
    DataCopy(scratch[8 * GetBlockIdx()], a, 8);
    CrossCoreSetFlag<2, PIPE_MTE3>(0);  // #1
    if (mended) Order<MTE3_V>();
    CrossCoreSetFlag<2, PIPE_V>(0);  // #2
  } else {
    CrossCoreWaitFlag(0);
    DataCopy(LocalTensor<float>(TPosition::A1, 0, 16), scratch, 16);
    CrossCoreWaitFlag(0);
  }
}

// reused flag: a wait for flag 0 on pipe V can overtake the last one, on pipe MTE2
//   CrossCoreWaitFlag on vector core 0 at #1
//   CrossCoreWaitFlag on vector core 0 at #2
__global__ __aicore__ void one_flag_for_two_pipes_a5(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC {
    for (int i = 0; i < 2; ++i) CrossCoreSetFlag<2, PIPE_FIX>(0);
  } else {
    CrossCoreWaitFlag<2, PIPE_MTE2>(0);  // #1
    if (mended) Order<MTE2_V>();
    CrossCoreWaitFlag<2, PIPE_V>(0);  // #2
  }
}
