// Kernels whose fault lies in how they are launched.
#include "rig.h"

__global__ __aicore__ void barrier(ARGUMENTS) {
  RIG(MIX_AIV_1_0);
  SyncAll();
}

__global__ __aicore__ void eight_for_each_core(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  DataCopy(y[8 * GetBlockIdx()], a, 8);
}

// Each core sends out its UB and the workspace as it finds them, and then dirties its UB.
__global__ __aicore__ void fresh_memory(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a[8], scratch, 8);
  PipeBarrier<PIPE_ALL>();
  DataCopy(y[16 * GetBlockIdx()], a, 16);
  PipeBarrier<PIPE_ALL>();
  Fill(a);
}

// The argument is what GetUserWorkspace gives.
__global__ __aicore__ void through_the_workspace(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  DataCopy(Global(workspace), a, 64);
  PipeBarrier<PIPE_ALL>();
  DataCopy(b, scratch, 64);
  PipeBarrier<PIPE_ALL>();
  DataCopy(y, b, 64);
}

__global__ __aicore__ void one_key_has_a_type(ARGUMENTS) {
  if (TILING_KEY_IS(1)) KERNEL_TASK_TYPE(1, KERNEL_TYPE_AIV_ONLY);
  if (TILING_KEY_IS(2)) return;
}

// Far more than 15 rounds, in which the cube core may lead by 15 and one id serves both directions.
__global__ __aicore__ void long_conversation(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  for (int i = 0; i < 40 + 15; ++i) {
    if ASCEND_IS_AIC {
      if (i >= 15) CrossCoreWaitFlag<2, PIPE_FIX>(0);
      if (i < 40) CrossCoreSetFlag<2, PIPE_FIX>(0);
    } else if (i < 40) {
      CrossCoreWaitFlag<2, PIPE_V>(0);
      CrossCoreSetFlag<2, PIPE_V>(0);
    }
  }
  for (int i = 0; i < 40; ++i) SyncAll<false>();
}

__global__ __aicore__ void running_total(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  Fill(b);
  Add(b, a, b, 64, 4, BinaryRepeatParams(1, 1, 1, 0, 8, 0));
}
