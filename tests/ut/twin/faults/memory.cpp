// Bad addresses, types and parameters, and memory that was never written.
#include "rig.h"

// uninitialised: UB+252 was never written
//   read by Abs on vector core 0 at #1
__global__ __aicore__ void read_past_what_was_written(ARGUMENTS) {
  RIG(AIV_ONLY);
  Duplicate(a, 1.0f, mended ? 64 : 63);
  PipeBarrier<PIPE_V>();
  Abs(b, a, 64);  // #1
}

// uninitialised: workspace+0 was never written
//   read by DataCopy on vector core 0 at #1
__global__ __aicore__ void read_fresh_workspace(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, mended ? y : scratch, 8);  // #1
}

// uninitialised: L1+512 was never written
//   read by LoadData on cube core 0 at #1
__global__ __aicore__ void load_a_fractal_too_many(ARGUMENTS) {
  RIG(AIC_ONLY);
  const LocalTensor<half> l1(TPosition::A1, 0, 512), left(TPosition::A2, 0, 512);
  DataCopy(l1, Global<half>(input), 16);
  Order<MTE2_MTE1>();
  LoadData(left, l1, LoadData2DParams(0, mended ? 1 : 2, 1, 0, 0, false, 0));  // #1
}

// uninitialised: L0A+96 holds no defined value
//   left so by LoadData on cube core 0 at #1
//   read by Mmad on cube core 0 at #2
__global__ __aicore__ void multiply_the_padding_rows(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  const LocalTensor<half> rows(TPosition::A1, 2048, 256);
  DataCopy(rows, Global<half>(input), 3 * 16);
  PipeBarrier<PIPE_ALL>();
  LoadData(cube.left, rows, LoadData2DParams(0, 1, 1, 0, 0, false, 0));  // #1
  Order<MTE1_M>();
  Mmad(cube.sum, cube.left, cube.right, MmadParams(mended ? 3 : 4, 16, 16, 0, false, true));  // #2
}

// uninitialised: L0B+6 holds no defined value
//   left so by LoadData on cube core 0 at #1
//   read by Mmad on cube core 0 at #2
__global__ __aicore__ void multiply_the_transposed_padding(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  const LocalTensor<half> rows(TPosition::A1, 2048, 256);
  DataCopy(rows, Global<half>(input), 3 * 16);
  PipeBarrier<PIPE_ALL>();
  LoadData(cube.right, rows, LoadData2DParams(0, 1, 1, 0, 0, true, 0));  // #1
  Order<MTE1_M>();
  Mmad(cube.sum, cube.left, cube.right, MmadParams(16, 16, mended ? 3 : 4, 0, false, true));  // #2
}

// uninitialised: L0C+192 holds no defined value
//   left so by Mmad on cube core 0 at #1
//   read by Fixpipe on cube core 0 at #2
__global__ __aicore__ void store_the_padding_rows(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, MmadParams(3, 16, 16, 0, false, true));  // #1
  Order<M_FIX>();
  Fixpipe(y, cube.sum, FixpipeParamsV220(16, mended ? 3 : 4, 16, 16, false));  // #2
}

// uninitialised: UB+0 holds no defined value
//   left so by GET_TILING_DATA on vector core 0 at #1
//   read by Abs on vector core 0 at #2
__global__ __aicore__ void the_tiling_passes_through_a_buffer(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  GET_TILING_DATA_WITH_STRUCT(bool, again, tiling);  // #1
  Abs(b, a[again ? 8 : 0], 8);                       // #2
}

// uninitialised: L0C+0 was never written
//   read by Mmad on cube core 0 at #1
__global__ __aicore__ void sum_never_started(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, {16, 16, 16, 0, false, mended});  // #1
}

// out of bounds: it writes bytes 0 to 4100 of the 4096 at UB+0
//   Duplicate on vector core 0 at #1
__global__ __aicore__ void into_the_next_buffer(ARGUMENTS) {
  RIG(AIV_ONLY);
  Duplicate(a, 1.0f, mended ? 1024 : 1025);  // #1
}

// overflow: the buffer ends at *, and UB holds * bytes
//   LocalTensor on vector core 0 at #1
__global__ __aicore__ void past_the_ub(ARGUMENTS) {
  RIG(AIV_ONLY);
  const uint32_t bytes = __NPU_ARCH__ == 2201 ? 192 * 1024 : 248 * 1024;
  Fill(LocalTensor<float>(TPosition::VECCALC, bytes - 32, mended ? 8 : 16));  // #1
}

// overflow: it reaches byte 196608, and UB holds 196352 bytes
//   Duplicate on vector core 0 at #1
__global__ __aicore__ void into_the_last_bytes_of_the_ub_a3(ARGUMENTS) {
  // Only a kernel with both kinds of core loses them.
  RIG(MIX_AIC_1_1);
  if ASCEND_IS_AIC
    return;
  TPipe pipe;
  TBuf<TPosition::VECCALC> all;
  pipe.InitBuffer(all, 192 * 1024);
  Duplicate(all.Get<float>(), 1.0f, 48 * 1024 - (mended ? 64 : 0));  // #1
}

// uninitialised: UB+188416 holds no defined value
//   left so by Select on vector core 0 at #1
//   read by DataCopy on vector core 0 at #2
__global__ __aicore__ void data_where_select_keeps_its_scalar_a3(ARGUMENTS) {
  RIG(AIV_ONLY);
  const LocalTensor<float> high(TPosition::VECCALC, 184 * 1024 - (mended ? 32 : 0), 8);
  Fill(a);
  Fill(high);
  Select(b, a.ReinterpretCast<uint8_t>(), a, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 8);  // #1
  Order<V_MTE3>();
  DataCopy(y, high, 8);  // #2
}

// uninitialised: UB+4096 holds no defined value
//   left so by ReduceMax on vector core 0 at #1
//   read by DataCopy on vector core 0 at #2
__global__ __aicore__ void data_in_the_scratch_of_a_reduction_a3(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  Fill(b);
  ReduceMax(a, a, b[mended ? 8 : 0], 256);  // #1
  DataCopy(y, b, 8);                        // #2
}

// uninitialised: workspace+0 was never written
//   read by DataCopy on vector core 0 at #1
__global__ __aicore__ void atomic_sum_that_never_began(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  SetAtomicAdd<float>();
  DataCopy(mended ? y : scratch, a, 8);  // #1
  DisableDmaAtomic();
}

// uninitialised: L0C+0 was never written
//   read by Mmad on cube core 0 at #1
__global__ __aicore__ void bias_that_was_never_written(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  MmadParams product(16, 16, 16, 0, false, true);
  product.isBias = !mended;
  Mmad(cube.sum, cube.left, cube.right, product);  // #1
}

// overflow: the buffers end at 262144, and their memory holds * bytes
//   InitBuffer on vector core 0 at #1
__global__ __aicore__ void queue_too_large(ARGUMENTS) {
  RIG(AIV_ONLY);
  TPipe pipe;
  TQue<TPosition::VECIN, 1> queue;
  pipe.InitBuffer(queue, mended ? 1 : 2, 128 * 1024);  // #1
}

// deadlock: the core has one already
//   TPipe on vector core 0 at #1
__global__ __aicore__ void two_pipes_at_once(ARGUMENTS) {
  RIG(AIV_ONLY);
  TPipe first;
  if (mended) first.Destroy();
  TPipe second;  // #1
}

// overflow: the buffer ends at 132096, and L0C holds 131072 bytes
//   LocalTensor on cube core 0 at #1
__global__ __aicore__ void past_l0c_a3(ARGUMENTS) {
  RIG(AIC_ONLY);
  const LocalTensor<float> sum(TPosition::CO1, 127 * 1024, mended ? 256 : 512);  // #1
}

// out of bounds: it writes bytes 0 to 288 of the 256 at workspace+0
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void past_the_workspace(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  DataCopy(scratch, a, mended ? 64 : 72);  // #1
}

// out of bounds: it reads bytes 4068 to 4100 of the 4096 at x+0
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void past_an_input(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, x[mended ? 1016 : 1017], 8);  // #1
}

// out of bounds: it reads bytes -4 to 0 of the 4096 at x+0
//   GetValue on vector core 0 at #1
__global__ __aicore__ void before_an_input(ARGUMENTS) {
  RIG(AIV_ONLY);
  x.GetValue(mended ? 0 : -1);  // #1
}

// out of bounds: it reads bytes 0 to 32 of the 0 at an address outside every tensor
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void absent_input(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, Global(mended ? input : nullptr), 8);  // #1
}

// it writes x+0, which is only an input
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void write_an_input(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  DataCopy(mended ? y : x, a, 8);  // #1
}

// dst at UB+16 is not aligned to 32 bytes
//   Duplicate on vector core 0 at #1
__global__ __aicore__ void half_a_block_in(ARGUMENTS) {
  RIG(AIV_ONLY);
  Duplicate(a[mended ? 8 : 4], 1.0f, 8);  // #1
}

// dst at L0A+32 is not aligned to 512 bytes
//   LoadData on cube core 0 at #1
__global__ __aicore__ void fractal_off_its_place(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  PipeBarrier<PIPE_ALL>();
  LoadData(cube.left[mended ? 256 : 16], cube.l1, {0, 1, 1, 0, 0, false, 0});  // #1
}

// 36 bytes are not whole blocks of 32, and the device would drop the rest
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void copy_with_a_tail(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, x, mended ? 8 : 9);  // #1
}

// overlap: the target covers a part of a source in repeat 0
//   Abs on vector core 0 at #1
__global__ __aicore__ void shifted_onto_its_source(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  Abs(a[mended ? 0 : 8], a, 64);  // #1
}

// overlap: repeat 1 reads what an earlier repeat wrote
//   Add on vector core 0 at #1
__global__ __aicore__ void each_repeat_feeds_the_next(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  Add(a[mended ? 128 : 64], a, a, 64, 2, BinaryRepeatParams(1, 1, 1, 8, 8, 8));  // #1
}

// no path from L1 to GM runs on A5 here
//   DataCopy on cube core 0 at #1
__global__ __aicore__ void l1_to_global_memory_a5(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  PipeBarrier<PIPE_ALL>();
  if (!mended) DataCopy(Global<half>(output), cube.l1, 16);  // #1
}

// dtype bfloat16_t: on A3 this takes half, float, int16_t, int32_t
//   Adds on vector core 0 at #1
__global__ __aicore__ void bfloat16_arithmetic_a3(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  if (!mended)
    Adds(b.ReinterpretCast<bfloat16_t>(), a.ReinterpretCast<bfloat16_t>(), bfloat16_t(1), 16);  // #1
}

// dtype int32_t: on * this takes half, float
//   Exp on vector core 0 at #1
__global__ __aicore__ void exp_of_integers(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  mended ? Exp(b, a, 8) : Exp(b.ReinterpretCast<int32_t>(), a.ReinterpretCast<int32_t>(), 8);  // #1
}

// dtype: no cast from float to bfloat16_t in this rounding mode runs here
//   Cast on vector core 0 at #1
__global__ __aicore__ void narrowing_without_a_rounding_mode(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  Cast(b.ReinterpretCast<bfloat16_t>(), a, mended ? RoundMode::CAST_RINT : RoundMode::CAST_NONE, 8);  // #1
}

// dtype: no cast from int32_t to float in this rounding mode runs here
//   Cast on vector core 0 at #1
__global__ __aicore__ void integers_without_a_rounding_mode_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  Cast(b, a.ReinterpretCast<int32_t>(), mended ? RoundMode::CAST_RINT : RoundMode::CAST_NONE, 8);  // #1
}

// count is 0, outside 1 to *
//   Duplicate on vector core 0 at #1
__global__ __aicore__ void no_elements_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  Duplicate(a, 1.0f, mended ? 1 : 0);  // #1
}

// not aligned: an address lies inside an element
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void copy_from_inside_an_element(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, Global(input + (mended ? 4 : 2)), 8);  // #1
}

// repeatTime is 256, outside ? to 255
//   Duplicate on vector core 0 at #1
__global__ __aicore__ void too_many_repeats(ARGUMENTS) {
  RIG(AIV_ONLY);
  Duplicate(a, 1.0f, 64, mended ? 255 : 256, 1, 0);  // #1
}

// the mask's length is 65, outside ? to 64
//   Duplicate on vector core 0 at #1
__global__ __aicore__ void mask_too_long(ARGUMENTS) {
  RIG(AIV_ONLY);
  Duplicate(a, 1.0f, mended ? 64 : 65, 1, 1, 8);  // #1
}

// a repeat stride is 256, outside 0 to 255
//   Add on vector core 0 at #1
__global__ __aicore__ void stride_past_eight_bits(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  BinaryRepeatParams strides;
  strides.src1RepStride = mended ? 255 : 256;
  Add(b, a, a, 64, 1, strides);  // #1
}

// srcStride is 65536, outside 0 to 65535
//   DataCopy on vector core 0 at #1
__global__ __aicore__ void gap_past_sixteen_bits(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, x, DataCopyParams(1, 1, mended ? 65535 : 65536, 0));  // #1
}

// srcStride is -4, outside 0 to 4294967295
//   DataCopyPad on vector core 0 at #1
__global__ __aicore__ void negative_gap(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopyPad(a, x, DataCopyExtParams(2, 8, mended ? 0 : -4, 0, 0), {});  // #1
}

// blockCount is 4096, outside 0 to 4095
//   DataCopyPad on vector core 0 at #1
__global__ __aicore__ void too_many_bursts(ARGUMENTS) {
  RIG(AIV_ONLY);
  const LocalTensor<uint8_t> wide(TPosition::VECCALC, 0, 4096 * 32);
  DataCopyPad(wide, Global<uint8_t>(input), DataCopyExtParams(mended ? 4095 : 4096, 1, 0, 0, 0), {});  // #1
}

// srcDValue is 65536, outside 1 to 65535
//   DataCopy on cube core 0 at #1
__global__ __aicore__ void matrix_rows_too_far_apart(ARGUMENTS) {
  RIG(AIC_ONLY);
  const LocalTensor<float> l1(TPosition::A1, 0, 128);
  DataCopy(l1, x, Nd2NzParams(1, 1, 8, 0, mended ? 65535 : 65536, 16, 1, 0));  // #1
}

// repeatTimes is 257, outside 0 to 255
//   LoadData on cube core 0 at #1
__global__ __aicore__ void fractal_count_past_eight_bits(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  PipeBarrier<PIPE_ALL>();
  LoadData(cube.left, cube.l1, LoadData2DParams(0, mended ? 1 : 257, 1, 0, 0, false, 0));  // #1
}

// the largest of m, n and k is 65552, outside 0 to 4095
//   Mmad on cube core 0 at #1
__global__ __aicore__ void product_too_deep(ARGUMENTS) {
  RIG(AIC_ONLY);
  const Cube cube(input);
  Mmad(cube.sum, cube.left, cube.right, MmadParams(16, 16, mended ? 16 : 65552, 0, false, true));  // #1
}
