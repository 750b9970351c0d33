// Accesses of one core that nothing orders, and events that are misused.
#include "rig.h"

// missing event MTE2_V: nothing orders two accesses to UB+0
//   written by DataCopy on vector core 0 at #1
//   read by Abs on vector core 0 at #2
__global__ __aicore__ void read_before_the_copy_ends(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, x, 64);  // #1
  if (mended) Order<MTE2_V>();
  Abs(b, a, 64);  // #2
}

// missing event MTE3_V: nothing orders two accesses to UB+224
//   read by DataCopy on vector core 0 at #1
//   written by Duplicate on vector core 0 at #2
__global__ __aicore__ void overwrite_what_is_leaving(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  DataCopy(y, a, 64);                       // #1
  Duplicate(a[mended ? 64 : 56], 0.0f, 8);  // #2
}

// missing event MTE2_V: nothing orders two accesses to UB+0
//   written by DataCopy on vector core 0 at #1
//   read by Abs on vector core 0 at #2
__global__ __aicore__ void set_before_the_copy(ARGUMENTS) {
  RIG(AIV_ONLY);
  if (!mended) SetFlag<MTE2_V>(0);
  DataCopy(a, x, 64);  // #1
  if (mended) SetFlag<MTE2_V>(0);
  WaitFlag<MTE2_V>(0);
  Abs(b, a, 64);  // #2
}

// missing event MTE2_MTE3: nothing orders two accesses to UB+0
//   written by DataCopy on vector core 0 at #1
//   read by DataCopy on vector core 0 at #2
__global__ __aicore__ void chain_of_events_with_a_gap(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, x, 64);  // #1
  Order<MTE2_V>();
  if (mended) Order<V_MTE3>();
  DataCopy(y, a, 64);  // #2
}

// missing event MTE3_MTE2: nothing orders two accesses to workspace+0
//   written by DataCopy on vector core 0 at #1
//   read by DataCopy on vector core 0 at #2
__global__ __aicore__ void round_trip_through_global_memory(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  DataCopy(scratch, a, 64);  // #1
  if (mended) Order<MTE3_MTE2>();
  DataCopy(b, scratch, 64);  // #2
}

// missing event MTE3_MTE2: nothing orders two accesses to y+0
//   written by DataCopy on vector core 0 at #1
//   read by DataCopy on vector core 0 at #2
__global__ __aicore__ void read_during_an_atomic_sum(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  SetAtomicAdd<float>();
  DataCopy(y, a, 8);  // #1
  DisableDmaAtomic();
  if (mended) Order<MTE3_MTE2>();
  DataCopy(b, y, 8);  // #2
}

// missing event MTE2_MTE3: nothing orders two accesses to y+0
//   read by DataCopy on vector core 0 at #1
//   written by DataCopy on vector core 0 at #2
__global__ __aicore__ void atomic_sum_during_a_read(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  DataCopy(b, y, 8);  // #1
  if (mended) Order<MTE2_MTE3>();
  SetAtomicAdd<float>();
  DataCopy(y, a, 8);  // #2
  DisableDmaAtomic();
}

// missing barrier on pipe V: nothing orders two accesses to UB+0
//   written by Duplicate on vector core 0 at #1
//   read by Gather on vector core 0 at #2
__global__ __aicore__ void gather_what_is_being_written(ARGUMENTS) {
  RIG(AIV_ONLY);
  const auto offsets = b[8].ReinterpretCast<uint32_t>();
  Fill(a);
  Duplicate(offsets, mended ? 32u : 0u, 8);
  PipeBarrier<PIPE_V>();
  Duplicate(a, 0.0f, 8);        // #1
  Gather(b, a, offsets, 0, 8);  // #2
}

// missing event MTE2_S: nothing orders two accesses to UB+0
//   written by DataCopy on vector core 0 at #1
//   read by GetValue on vector core 0 at #2
__global__ __aicore__ void scalar_reads_a_copy(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, x, 8);  // #1
  if (mended) Order<MTE2_S>();
  a.GetValue(0);  // #2
}

// missing event MTE2_S: nothing orders two accesses to y+0
//   read by DataCopy on vector core 0 at #1
//   written by SetValue on vector core 0 at #2
__global__ __aicore__ void scalar_store_to_global_memory(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, y, 8);  // #1
  if (mended) Order<MTE2_S>();
  y.SetValue(0, 2.0f);  // #2
}

// missing event MTE3_S: nothing orders two accesses to UB+4096
//   read by DataCopy on vector core 0 at #1
//   written by ReduceSum on vector core 0 at #2
__global__ __aicore__ void sum_lands_during_a_copy_a3(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  Fill(b);
  DataCopy(y, b, 8);  // #1
  if (mended) Order<MTE3_V>();
  ReduceSum(b, a, a, 64);  // #2
}

// missing event V_S: nothing orders two accesses to UB+12
//   written by Duplicate on vector core 0 at #1
//   read by GetValue on vector core 0 at #2
__global__ __aicore__ void scalar_reads_a_vector_result(ARGUMENTS) {
  RIG(AIV_ONLY);
  Duplicate(a, 1.0f, 8);  // #1
  if (mended) Order<V_S>();
  Duplicate(b, a.GetValue(3), 8);  // #2
}

// missing event S_V: nothing orders two accesses to UB+0
//   written by SetValue on vector core 0 at #1
//   read by Abs on vector core 0 at #2
__global__ __aicore__ void vector_reads_a_scalar_store(ARGUMENTS) {
  RIG(AIV_ONLY);
  a.SetValue(0, 1.0f);  // #1
  if (mended) Order<S_V>();
  Abs(b, a, 1);  // #2
}

// missing barrier on pipe V: nothing orders two accesses to UB+0
//   written by Duplicate on vector core 0 at #1
//   read by Exp on vector core 0 at #2
__global__ __aicore__ void no_vector_barrier(ARGUMENTS) {
  RIG(AIV_ONLY);
  Duplicate(a, 1.0f, 64);  // #1
  mended ? PipeBarrier<PIPE_V>() : Order<V_MTE3>();
  Exp(b, a, 64);  // #2
}

// missing barrier on pipe V: nothing orders two accesses to UB+0
//   read by Abs on vector core 0 at #1
//   written by Exp on vector core 0 at #2
__global__ __aicore__ void in_place_after_a_read(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  Abs(b, a, 64);  // #1
  if (mended) PipeBarrier<PIPE_V>();
  Exp(a, a, 64);  // #2
}

// missing barrier on pipe V: nothing orders two accesses to UB+64
//   written by Duplicate on vector core 0 at #1
//   written by Duplicate on vector core 0 at #2
__global__ __aicore__ void strided_writes_that_meet(ARGUMENTS) {
  RIG(AIV_ONLY);
  Duplicate(a, 1.0f, 64, 1, 2, 16);                   // #1
  Duplicate(a[mended ? 8 : 16], 2.0f, 64, 1, 2, 16);  // #2
}

// missing barrier on pipe MTE3: nothing orders two accesses to y+0
//   written by DataCopy on vector core 0 at #1
//   written by DataCopy on vector core 0 at #2
__global__ __aicore__ void two_copies_to_one_place(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  DataCopy(y, a, 8);  // #1
  if (mended) PipeBarrier<PIPE_MTE3>();
  DataCopy(y, a[8], 8);  // #2
}

// missing barrier on pipe M: nothing orders two accesses to L0C+0
//   written by Mmad on cube core 0 at #1
//   read by Mmad on cube core 0 at #2
__global__ __aicore__ void small_sum_without_a_barrier(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  const uint16_t n = mended ? 64 : 48;
  Mmad(cube.sum, cube.left, cube.right, {48, n, 16, 0, false, true});   // #1
  Mmad(cube.sum, cube.left, cube.right, {48, n, 16, 0, false, false});  // #2
}

// missing barrier on pipe M: nothing orders two accesses to L0C+0
//   written by Mmad on cube core 0 at #1
//   written by Mmad on cube core 0 at #2
__global__ __aicore__ void large_product_after_a_small_one(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, 0, false, true});  // #1
  if (mended) PipeBarrier<PIPE_M>();
  Mmad(cube.sum, cube.left, cube.right, {64, 64, 16, 0, false, true});  // #2
}

// missing barrier on pipe M: nothing orders two accesses to L0C+0
//   written by Mmad on cube core 0 at #1
//   read by Mmad on cube core 0 at #2
__global__ __aicore__ void small_product_after_a_large_one(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, {64, 64, 16, 0, false, true});  // #1
  if (mended) PipeBarrier<PIPE_M>();
  Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, 0, false, false});  // #2
}

// missing event M_FIX: nothing orders two accesses to L0C+0
//   written by Mmad on cube core 0 at #1
//   read by Fixpipe on cube core 0 at #2
__global__ __aicore__ void drain_before_the_product_ends(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, 0, false, true});  // #1
  if (mended) Order<M_FIX>();
  Fixpipe(y, cube.sum, {16, 16, 16, 16, false});  // #2
}

// missing event M_FIX: nothing orders two accesses to L0C+0
//   written by Mmad on cube core 0 at #1
//   read by Fixpipe on cube core 0 at #2
// unpaired unit flag: no Fixpipe with unitFlag 3 takes all of
//   Mmad on cube core 0 at #1
__global__ __aicore__ void unit_flag_on_the_product_alone(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, 3, false, true});  // #1
  Fixpipe(y, cube.sum, Rows(16, mended ? 3 : 0));                       // #2
}

// unpaired unit flag: no Fixpipe with unitFlag 3 takes all of
//   Mmad on cube core 0 at #1
__global__ __aicore__ void unit_flags_left_on_half_of_the_sum(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, {32, 16, 16, 3, false, true});  // #1
  Fixpipe(y, cube.sum, Rows(16, 3));
  if (mended) Fixpipe(y[256], cube.sum[256], Rows(16, 3));
}

// deadlock: no earlier Mmad with unitFlag 3 has set the unit flag of L0C+0
//   Fixpipe on cube core 0 at #1
__global__ __aicore__ void last_product_keeps_the_unit_flag(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, 2, false, true});
  PipeBarrier<PIPE_M>();
  Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, mended ? 3u : 2u, false, false});
  Fixpipe(y, cube.sum, Rows(16, 3));  // #1
}

// deadlock: no earlier Fixpipe with unitFlag 3 has cleared the unit flag of L0C+0
//   Mmad on cube core 0 at #1
__global__ __aicore__ void drain_keeps_the_unit_flag(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  for (int i = 0; i < 2; ++i) {
    Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, 3, false, true});  // #1
    PipeBarrier<PIPE_M>();
    Fixpipe(y[256 * i], cube.sum, Rows(16, mended ? 3 : 2));
  }
}

// missing barrier on pipe FIX: nothing orders two accesses to y+0
//   written by Fixpipe on cube core 0 at #1
//   written by Fixpipe on cube core 0 at #1
__global__ __aicore__ void unit_flags_order_only_l0c(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  for (int i = 0; i < 2; ++i) {
    Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, 3, false, true});
    PipeBarrier<PIPE_M>();
    Fixpipe(y, cube.sum, Rows(16, 3));  // #1
    if (mended) PipeBarrier<PIPE_FIX>();
  }
}

// uninitialised: UB+0 was never written
//   read by Abs on vector core 0 at #1
__global__ __aicore__ void pointer_stores_elsewhere(ARGUMENTS) {
  RIG(AIV_ONLY);
  __ubuf__ float* pointer = reinterpret_cast<__ubuf__ float*>(a.GetPhyAddr());
  for (int i = 0; i < 8; ++i) pointer[mended ? i : 8 + i] = 1.0f;
  Order<S_V>();
  Abs(b, a, 8);  // #1
}

// unpaired mode: nothing disables HF32 after
//   SetHF32Mode on cube core 0 at #1
__global__ __aicore__ void hf32_left_on(ARGUMENTS) {
  RIG(AIC_ONLY);
  SetHF32Mode(HF32Mode::ENABLE);  // #1
  if (mended) SetHF32Mode(HF32Mode::DISABLE);
}

// missing event MTE2_MTE1: nothing orders two accesses to L1+0
//   written by Fill on cube core 0 at #1
//   read by LoadData on cube core 0 at #2
__global__ __aicore__ void load_before_the_constant_is_there_a3(ARGUMENTS) {
  RIG(AIC_ONLY);
  const LocalTensor<float> l1(TPosition::A1, 0, 256), right(TPosition::B2, 0, 256);
  InitConstValue(l1, {1, 32, 0, 1.0f});  // #1
  if (mended) Order<MTE2_MTE1>();
  LoadData(right, l1, Matrix<float>(16, 16));  // #2
}

// missing event M_MTE1: nothing orders two accesses to L0B+0
//   read by Mmad on cube core 0 at #1
//   written by LoadData on cube core 0 at #2
__global__ __aicore__ void load_over_an_operand_in_use(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, 0, false, true});  // #1
  mended ? Order<M_MTE1>() : PipeBarrier<PIPE_MTE1>();
  LoadData(cube.right, cube.l1, {0, 1, 1, 0, 0, false, 0});  // #2
}

// unpaired event: nothing waits for V_MTE2 1 of
//   SetFlag on vector core 0 at #1
__global__ __aicore__ void set_without_a_wait(ARGUMENTS) {
  RIG(AIV_ONLY);
  SetFlag<V_MTE2>(1);  // #1
  if (mended) WaitFlag<V_MTE2>(1);
}

// unpaired event: nothing has set V_MTE2 1, so the core would hang
//   WaitFlag on vector core 0 at #1
__global__ __aicore__ void wait_for_another_id(ARGUMENTS) {
  RIG(AIV_ONLY);
  SetFlag<V_MTE2>(0);
  WaitFlag<V_MTE2>(mended ? 0 : 1);  // #1
}

// reused event: V_MTE2 0 is set again before a wait
//   SetFlag on vector core 0 at #1
//   SetFlag on vector core 0 at #2
__global__ __aicore__ void set_twice(ARGUMENTS) {
  RIG(AIV_ONLY);
  SetFlag<V_MTE2>(0);       // #1
  SetFlag<V_MTE2>(mended);  // #2
  WaitFlag<V_MTE2>(0);
  WaitFlag<V_MTE2>(mended);
}

// reserved event: ids 6 and 7 belong to the system
//   SetFlag on vector core 0 at #1
__global__ __aicore__ void reserved_event(ARGUMENTS) {
  RIG(AIV_ONLY);
  SetFlag<V_MTE2>(mended ? 5 : 6);  // #1
  WaitFlag<V_MTE2>(mended ? 5 : 6);
}

// there is no barrier on PIPE_S
//   PipeBarrier on vector core 0 at #1
__global__ __aicore__ void scalar_barrier(ARGUMENTS) {
  RIG(AIV_ONLY);
  if (!mended) PipeBarrier<PIPE_S>();  // #1
}

// missing event MTE2_V: nothing orders two accesses to UB+0
//   written by DataCopy on vector core 0 at #1
//   read by Abs on vector core 0 at #2
__global__ __aicore__ void used_before_it_leaves_the_queue(ARGUMENTS) {
  RIG(AIV_ONLY);
  TPipe pipe;
  TQue<TPosition::VECIN, 1> queue;
  pipe.InitBuffer(queue, 2, 256);
  LocalTensor<float> tile = queue.AllocTensor<float>();
  DataCopy(tile, x, 64);  // #1
  queue.EnQue(tile);
  if (mended) tile = queue.DeQue<float>();
  Abs(b, tile, 64);  // #2
  if (!mended) tile = queue.DeQue<float>();
  queue.FreeTensor(tile);
}

// missing event V_MTE2: nothing orders two accesses to UB+0
//   read by Abs on vector core 0 at #2
//   written by DataCopy on vector core 0 at #1
__global__ __aicore__ void used_after_it_is_freed(ARGUMENTS) {
  RIG(AIV_ONLY);
  TPipe pipe;
  TQue<TPosition::VECIN, 1> queue;
  pipe.InitBuffer(queue, 2, 256);
  for (int i = 0; i < 3; ++i) {
    LocalTensor<float> tile = queue.AllocTensor<float>();
    DataCopy(tile, x, 64);  // #1
    queue.EnQue(tile);
    tile = queue.DeQue<float>();
    if (!mended && i == 0) queue.FreeTensor(tile);
    Abs(b[64 * i], tile, 64);  // #2
    if (mended || i > 0) queue.FreeTensor(tile);
  }
}

// deadlock: none of the queue's 1 buffers is free
//   AllocTensor on vector core 0 at #1
__global__ __aicore__ void queue_runs_dry(ARGUMENTS) {
  RIG(AIV_ONLY);
  TPipe pipe;
  TQue<TPosition::VECOUT, 1> queue;
  pipe.InitBuffer(queue, mended ? 2 : 1, 256);
  queue.AllocTensor<float>();
  queue.AllocTensor<float>();  // #1
}

// no InitSocState: without a TPipe, a kernel must call it before
//   Duplicate on vector core 0 at #1
__global__ __aicore__ void starts_in_the_last_kernels_state(ARGUMENTS) {
  GET_TILING_DATA_WITH_STRUCT(bool, mended, tiling);
  if (mended) InitSocState();
  Duplicate(LocalTensor<float>(TPosition::VECCALC, 0, 8), 1.0f, 8);  // #1
  const Scope tooLate;
}

// no InitSocState: without a TPipe, a kernel must call it before
//   DataCopy on cube core 0 at #1
__global__ __aicore__ void only_the_vector_cores_are_reset(ARGUMENTS) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  GET_TILING_DATA_WITH_STRUCT(bool, mended, tiling);
  if (ASCEND_IS_AIV || mended) TPipe().Destroy();
  if ASCEND_IS_AIC
    DataCopy(LocalTensor<float>(TPosition::A1, 0, 8), Global(input), 8);  // #1
  PipeBarrier<PIPE_ALL>();
}

// unfinished: the kernel ends without PipeBarrier<PIPE_ALL> after
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void ends_with_a_copy_under_way(ARGUMENTS) {
  GET_TILING_DATA_WITH_STRUCT(bool, mended, tiling);
  InitSocState();
  DataCopy(LocalTensor<float>(TPosition::VECCALC, 0, 8), Global(input), 8);  // #1
  mended ? PipeBarrier<PIPE_ALL>() : PipeBarrier<PIPE_MTE2>();
}
