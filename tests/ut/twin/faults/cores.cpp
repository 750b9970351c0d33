// Faults between cores. Each kernel runs on one block, of a cube core and two vector cores.
#include "rig.h"

// race between cores: nothing orders two accesses to y+28
//   written by DataCopyPad on vector core 0 at #1
//   written by DataCopyPad on vector core 1 at #1
__global__ __aicore__ void slices_that_overlap(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC
    return;
  Fill(a);
  DataCopyPad(y[7 * GetBlockIdx()], a, DataCopyExtParams(1, mended ? 28 : 32, 0, 0, 0));  // #1
}

// race between cores: nothing orders two accesses to y+0
//   read by DataCopy on vector core 0 at #1
//   written by DataCopy on vector core 1 at #2
__global__ __aicore__ void write_what_another_reads(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC
    return;
  Fill(a);
  if (GetBlockIdx() == 0) DataCopy(a, y, 8);  // #1
  mended ? SyncAll() : PipeBarrier<PIPE_ALL>();
  if (GetBlockIdx() == 1) DataCopy(y, a, 8);  // #2
}

// race between cores: nothing orders two accesses to workspace+0
//   written by DataCopy on vector core 1 at #1
//   read by DataCopy on cube core 0 at #2
__global__ __aicore__ void flag_on_the_wrong_pipe(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIV {
    Fill(a);
    if (GetBlockIdx() == 1) DataCopy(scratch, a, 8);  // #1
    mended ? CrossCoreSetFlag<2, PIPE_MTE3>(0) : CrossCoreSetFlag<2, PIPE_V>(0);
  } else {
    CrossCoreWaitFlag(0);
    DataCopy(LocalTensor<float>(TPosition::A1, 0, 8), scratch, 8);  // #2
  }
}

// race between cores: nothing orders two accesses to workspace+0
//   written by DataCopy on vector core 1 at #1
//   read by DataCopy on cube core 0 at #2
__global__ __aicore__ void wait_on_the_wrong_pipe_a5(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIV {
    Fill(a);
    if (GetBlockIdx() == 1) DataCopy(scratch, a, 8);  // #1
    CrossCoreSetFlag<2, PIPE_MTE3>(0);
  } else {
    mended ? CrossCoreWaitFlag<2, PIPE_MTE2>(0) : CrossCoreWaitFlag<2, PIPE_FIX>(0);
    DataCopy(LocalTensor<float>(TPosition::A1, 0, 8), scratch, 8);  // #2
  }
}

// race between cores: nothing orders two accesses to UB+0
//   written by Fixpipe on cube core 0 at #1
//   read by Abs on vector core 0 at #2
__global__ __aicore__ void read_before_the_shared_sum_arrives_a5(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
#if __NPU_ARCH__ == 3510
  if ASCEND_IS_AIC {
    static constexpr FixpipeConfig kToUb{CO2Layout::ROW_MAJOR, true};
    const Cube cube(input);
    Mmad(cube.sum, cube.left, cube.right, MmadParams(16, 16, 16, 0, false, true));
    Order<M_FIX>();
    FixpipeParamsArch3510<> parameters(16, 16, 16, 16);
    parameters.dualDstCtl = 1;
    Fixpipe<float, float, kToUb>(a, cube.sum, parameters);  // #1
    CrossCoreSetFlag<2, PIPE_FIX>(0);
  } else {
    mended ? CrossCoreWaitFlag<2, PIPE_V>(0) : CrossCoreWaitFlag<2, PIPE_MTE2>(0);
    Abs(b, a, 128);  // #2
  }
#endif
}

// race between cores: nothing orders two accesses to L1+0
//   written by DataCopy on vector core 0 at #1
//   read by LoadData on cube core 0 at #2
__global__ __aicore__ void load_before_the_vector_core_has_written_l1_a5(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  const LocalTensor<half> l1(TPosition::A1, 0, 256), left(TPosition::A2, 0, 256);
  if ASCEND_IS_AIC {
    mended ? CrossCoreWaitFlag<2, PIPE_MTE1>(0) : CrossCoreWaitFlag<2, PIPE_MTE2>(0);
    LoadData(left, l1, LoadData2DParams(0, 1, 1, 0, 0, false, 0));  // #2
  } else {
    Fill(a);
    Order<V_MTE3>();
    if (GetBlockIdx() == 0) DataCopy(l1, a.ReinterpretCast<half>(), 256);  // #1
    CrossCoreSetFlag<2, PIPE_MTE3>(0);
  }
}

// no path: the UB reaches L1 directly only in a kernel of type MIX_AIC_1_2
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void ub_to_l1_with_one_vector_core_a5(ARGUMENTS) {
  RIG(MIX_AIC_1_1);
  if ASCEND_IS_AIC
    return;
  Fill(a);
  Order<V_MTE3>();
  if (!mended) DataCopy(LocalTensor<float>(TPosition::A1, 0, 128), a, 128);  // #1
}

// race between cores: scalar stores share the cache line of y+60
//   written by SetValue on vector core 0 at #1
//   written by SetValue on vector core 1 at #1
__global__ __aicore__ void scalar_stores_to_one_line(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIV
    y.SetValue(GetBlockIdx() * (mended ? 16 : 15), 1.0f);  // #1
}

// stale cache: the reader needs DataCacheCleanAndInvalid between two accesses to y+0
//   written by DataCopy on vector core 0 at #1
//   read by GetValue on vector core 1 at #2
__global__ __aicore__ void scalar_reads_what_another_wrote(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC
    return;
  Fill(a);
  if (GetBlockIdx() == 0) DataCopy(y, a, 8);                         // #1
  DataCacheCleanAndInvalid<float, CacheLine::ENTIRE_DATA_CACHE>(y);  // too early
  SyncAll();
  DataCacheCleanAndInvalid<float, CacheLine::SINGLE_CACHE_LINE>(y[mended ? 0 : 16]);
  if (GetBlockIdx() == 1) y.GetValue(0);  // #2
}

// stale cache: the reader needs DataCacheCleanAndInvalid between two accesses to y+0
//   written by DataCopy on vector core 0 at #1
//   read by GetValue on vector core 0 at #2
__global__ __aicore__ void scalar_rereads_a_line(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  y.GetValue(mended ? 16 : 15);
  DataCopy(y, a, 8);  // #1
  Order<MTE3_S>();
  y.GetValue(0);  // #2
}

// stale cache: the writer needs DataCacheCleanAndInvalid between two accesses to y+0
//   written by SetValue on vector core 0 at #1
//   read by DataCopy on vector core 1 at #2
__global__ __aicore__ void scalar_store_stays_in_the_cache(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC
    return;
  if (GetBlockIdx() == 0) y.SetValue(0, 1.0f);  // #1
  if (mended) DataCacheCleanAndInvalid<float, CacheLine::ENTIRE_DATA_CACHE>(y);
  SyncAll();
  DataCacheCleanAndInvalid<float, CacheLine::ENTIRE_DATA_CACHE>(y);  // too late
  if (GetBlockIdx() == 1) DataCopy(a, y, 8);                         // #2
}

// deadlock: the twin cannot run a core that polls global memory; wait for a flag instead
//   DataCacheCleanAndInvalid on vector core 0 at #1
__global__ __aicore__ void polling(ARGUMENTS) {
  RIG(AIV_ONLY);
  do {
    DataCacheCleanAndInvalid<float, CacheLine::SINGLE_CACHE_LINE>(y);  // #1
  } while (y.GetValue(0) != (mended ? 1.0f : 2.0f));
}

// deadlock: no core will complete flag 3 for
//   CrossCoreWaitFlag on cube core 0 at #1
__global__ __aicore__ void one_vector_core_never_answers(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC {
    CrossCoreWaitFlag(3);  // #1
  } else if (mended || GetSubBlockIdx() == 0) {
    CrossCoreSetFlag<2, PIPE_MTE3>(3);
  }
}

// deadlock: no core will complete flag 0 for
//   CrossCoreWaitFlag on cube core 0 at #1
// deadlock: no core will complete flag 1 for
//   CrossCoreWaitFlag on vector core 0 at #2
__global__ __aicore__ void each_waits_for_the_other(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC {
    CrossCoreWaitFlag(0);  // #1
    CrossCoreSetFlag<2, PIPE_FIX>(1);
  } else {
    if (mended) CrossCoreSetFlag<2, PIPE_MTE3>(0);
    CrossCoreWaitFlag(1);  // #2
    if (!mended) CrossCoreSetFlag<2, PIPE_MTE3>(0);
  }
}

// unpaired flag: vector core 1 never waits for flag 2 of
//   CrossCoreSetFlag on cube core 0 at #1
__global__ __aicore__ void flag_left_raised(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC {
    CrossCoreSetFlag<2, PIPE_FIX>(2);  // #1
  } else if (mended || GetSubBlockIdx() == 0) {
    CrossCoreWaitFlag(2);
  }
}

// unpaired flag: the other cores never set flag 2 to match
//   CrossCoreSetFlag on vector core 1 at #1
__global__ __aicore__ void flag_half_raised(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if (ASCEND_IS_AIV && !mended && GetSubBlockIdx() == 1) CrossCoreSetFlag<2, PIPE_V>(2);  // #1
}

// the counter of flag 0 can pass 15
//   CrossCoreSetFlag on cube core 0 at #1
__global__ __aicore__ void flag_counter_overflows(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  for (int i = 0; i < (mended ? 15 : 16); ++i) {
    if ASCEND_IS_AIC
      CrossCoreSetFlag<2, PIPE_FIX>(0);  // #1
    if ASCEND_IS_AIV
      CrossCoreWaitFlag(0);
  }
}

// flags of mode 0 need a MIX kernel type with those cores
//   SyncAll on vector core 0 at #1
__global__ __aicore__ void barrier_in_a_plain_kernel(ARGUMENTS) {
  RIG(AIV_ONLY);
  if (!mended) SyncAll();  // #1
}

// wrong kind of core: this one has no pipe V
//   Duplicate on cube core 0 at #1
__global__ __aicore__ void vector_work_on_the_cube(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if (ASCEND_IS_AIV || !mended) Duplicate(a, 1.0f, 8);  // #1
}

// wrong kind of core: this one has no L1
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void cube_memory_on_a_vector_core(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if (ASCEND_IS_AIC || !mended) DataCopy(LocalTensor<float>(TPosition::A1, 0, 8), x, 8);  // #1
}

// wrong kind of core: this one has no pipe M
//   SetFlag on vector core 0 at #1
__global__ __aicore__ void cube_event_on_a_vector_core(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if (ASCEND_IS_AIV && mended) return;
  SetFlag<M_FIX>(0);  // #1
  WaitFlag<M_FIX>(0);
}

// wrong kind of core: this one has no pipe MTE3
//   CrossCoreSetFlag on cube core 0 at #1
__global__ __aicore__ void flag_on_a_pipe_that_the_cube_lacks_a5(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIV
    return CrossCoreWaitFlag(0);
  mended ? CrossCoreSetFlag<2, PIPE_FIX>(0) : CrossCoreSetFlag<2, PIPE_MTE3>(0);  // #1
}

// reserved flag: CANN sets flag 15 around a mixed kernel
//   CrossCoreSetFlag on cube core 0 at #1
__global__ __aicore__ void the_wrappers_flag_a3(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIV
    return CrossCoreWaitFlag(14);
  CrossCoreSetFlag<2, PIPE_FIX>(mended ? 14 : 15);  // #1
}

// reserved flag: SyncAll takes flags 11 to 14
//   CrossCoreSetFlag on cube core 0 at #1
__global__ __aicore__ void a_flag_of_the_barrier(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  SyncAll<false>();
  if ASCEND_IS_AIV
    return CrossCoreWaitFlag(10);
  CrossCoreSetFlag<2, PIPE_FIX>(mended ? 10 : 11);  // #1
}

// there is no barrier on PIPE_S
//   PipeBarrier on vector core 0 at #1
__global__ __aicore__ void barrier_on_the_scalar_pipe(ARGUMENTS) {
  RIG(AIV_ONLY);
  if (!mended) PipeBarrier<PIPE_S>();  // #1
}

// wrong kind of core: a cube core has no events with pipe S
//   SetFlag on cube core 0 at #1
__global__ __aicore__ void scalar_event_on_the_cube(ARGUMENTS) {
  RIG(AIC_ONLY);
  if (!mended) SetFlag<MTE2_S>(0);  // #1
}

// wrong kind of core: mode 1 is for vector cores
//   CrossCoreSetFlag on cube core 0 at #1
__global__ __aicore__ void the_cube_joins_a_vector_pair(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC
    if (!mended) CrossCoreSetFlag<1, PIPE_FIX>(0);  // #1
}

// a flag cannot be set on PIPE_S
//   CrossCoreSetFlag on cube core 0 at #1
__global__ __aicore__ void flag_on_the_scalar_pipe(ARGUMENTS) {
  RIG(MIX_AIC_1_2);
  if ASCEND_IS_AIC
    if (!mended) CrossCoreSetFlag<2, PIPE_S>(0);  // #1
}
