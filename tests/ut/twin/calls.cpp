// One use of a vector call for each STEP, which the tiling selects. a, b and c hold 4 KiB each, and c is the
// result.
#include "faults/rig.h"

template <typename T, typename U>
__aicore__ inline LocalTensor<T> As(const LocalTensor<U>& tensor) {
  return tensor.template ReinterpretCast<T>();
}

// An assertion may stand in a constant expression.
static_assert([] { return ascendc_assert(true), true; }());

#define STEP(name, ...)  \
  if (index++ == step) { \
    __VA_ARGS__;         \
  }

template <typename To, typename From>
__aicore__ inline void CastAll(const LocalTensor<float>& c, const LocalTensor<float>& a, int32_t mode) {
  Cast(As<To>(c), As<From>(a), static_cast<RoundMode>(mode), 512);
}

__global__ __vector__ void calls(__gm__ float* x, __gm__ float* y, GM_ADDR, GM_ADDR out, GM_ADDR,
                                 GM_ADDR tiling) {
  using enum ReduceType;
  using enum ReduceOrder;
  const Scope scope;
  struct Job {
    int32_t step, n;
  };
  GET_TILING_DATA_WITH_STRUCT(Job, job, tiling);
  const auto [step, n] = job;
  LocalMemAllocator ub;
  const auto a = ub.Alloc<float, 1024>(), b = ub.Alloc<float>(1024),
             c = ub.Alloc<TPosition::VECOUT, float, 1024>();
  const auto scratch = ub.Alloc<float>(2048);
  const auto ah = As<half>(a), ch = As<half>(c);
  const auto ai = As<int16_t>(a), bi = As<int16_t>(b), ci = As<int16_t>(c);
  const auto bits = As<uint8_t>(b), scratchBytes = As<uint8_t>(scratch);
  const auto offsets = As<uint32_t>(b);
  DataCopy(a, Global((GM_ADDR)x), 1024);
  DataCopy(b, Global((GM_ADDR)y), 1024);
  DataCopy(c, Global(out), 1024);
  PipeBarrier<PIPE_ALL>();
  uint64_t kept = 0, evenBlocks[] = {0x00FF00FF00FF00FF, 0};
  int32_t index = 0;

  STEP(relu, Relu(c, a, 1024))
  STEP(leaky_relu, LeakyRelu(c, a, 0.25f, 1024))
  STEP(add_relu, AddRelu(c, a, b, 1024))
  STEP(sub_relu, SubRelu(c, a, b, 1024))
  STEP(and, And(ci, ai, bi, 2048))
  STEP(or, Or(ci, ai, bi, 2048))
  STEP(not, Not(ci, ai, 2048))
  STEP(shift_left, ShiftLeft(ci, ai, int16_t(n), 2048))
  STEP(index, CreateVecIndex(c, -3.0f, n))
  STEP(copy, Copy(c, a, 64, 4, {1, 2, 8, 16}))
  STEP(copy_rows, SetMaskCount(), SetVectorMask<float, MaskMode::COUNTER>(100),
       Copy<float, false>(c, a, MASK_PLACEHOLDER, 3, {1, 1, 16, 32}), SetMaskNorm())
  STEP(counted, SetMaskCount(), SetVectorMask<float, MaskMode::COUNTER>(n),
       Mul<float, false>(c, a, b, MASK_PLACEHOLDER, 1, {1, 1, 0, 8, 8, 0}), SetMaskNorm())
  STEP(held_mask, SetVectorMask<float>(n), Abs<float, false>(c, a, MASK_PLACEHOLDER, 2, {}))
  STEP(inherited_mask, Abs(scratch, a, n, 1, {}), Abs<float, false>(c, a, MASK_PLACEHOLDER, 2, {}))
  STEP(reset_mask, SetVectorMask<float>(n), Abs(scratch, a, 8),
       Abs<float, false>(c, a, MASK_PLACEHOLDER, 2, {}))

  STEP(float_to_int32, CastAll<int32_t, float>(c, a, n))
  STEP(float_to_float, CastAll<float, float>(c, a, n))
  STEP(float_to_half, CastAll<half, float>(c, a, n))
  STEP(float_to_int64, CastAll<int64_t, float>(c, a, n))
  STEP(half_to_int8, CastAll<int8_t, half>(c, a, n))
  STEP(int8_to_half, CastAll<half, int8_t>(c, a, 0))
  STEP(int32_to_half, SetDeqScale(half(0.5f)), CastAll<half, int32_t>(c, a, 0))

  STEP(sum, ReduceSum(c, a, scratch, n), PipeBarrier<PIPE_ALL>(),
       c.SetValue(1, GetReduceRepeatSumSpr<float>()))
  STEP(strided_sum, ReduceSum(c, a, scratch, 40, 8, 16))
  STEP(max, ReduceMax(c, a, scratch, n, true))
  STEP(strided_min, ReduceMin(c, a, scratch, 40, 8, 16, true))
  STEP(repeat_min, ReduceRepeat<MIN>(c, a, 64, 16, 1, 1, 8, static_cast<ReduceOrder>(n)))
  STEP(block_min, ReduceDataBlock<MIN>(c, a, evenBlocks, 16, 1, 1, 8))
  STEP(pairs, ReducePairElem<SUM>(c, a, 64, 16, 1, 1, 8))

  STEP(compare, Compare(As<uint8_t>(c), a, b, static_cast<CMPMODE>(n), 1024))
  STEP(compare_scalar, CompareScalar(As<uint8_t>(c), a, 0.0f, static_cast<CMPMODE>(n), 1024))
  STEP(compare_in_register, Compare(a, b, CMPMODE::LT, 64, {}), GetCmpMask(c))
  STEP(select, Select(c, bits, a, c, static_cast<SELMODE>(n), 1000))
  STEP(select_scalar, Select(c, bits, a, 7.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, 1000))
  STEP(odd_elements, GatherMask(c, a, 2, false, 0, {2, 4, 16, 0}, kept))
  STEP(by_pattern, GatherMask(c, a, offsets, true, 100, {1, 2, 16, 1}, kept), c.SetValue(1023, int32_t(kept)))
  STEP(gather, Gather(c, a, offsets, 16, n))
  STEP(gather_blocks, Gatherb(As<uint32_t>(c), As<uint32_t>(a), offsets, 16, {}))

  STEP(transpose, Transpose(ch, ah))
  STEP(channels, Transpose(c, a, scratchBytes, {2, 5, 4, 6, static_cast<TransposeType>(n)}))
  STEP(blocks, uint64_t to[16], from[16];
       for (int i = 0; i < 16; ++i) to[i] = c.GetPhyAddr(8 * i), from[i] = a.GetPhyAddr(64 * i);
       TransDataTo5HD<float>(to, from, {false, false, 8, 16, 1}))

  STEP(tanh, Tanh(c, a, As<uint8_t>(scratch[2048 - 320]), 1000))
  STEP(tanh_of_halves, Tanh(ch, ah, scratchBytes, 2048))
  STEP(sigmoid, Sigmoid(c, a, scratchBytes, 1000))
  STEP(silu, Silu(c, a, 1000))

  STEP(padding, SetPadValue(5.0f), DataCopyPad(c, Global((GM_ADDR)x), {1, 12, 0, 0, 0}, {false, 2, 3, 0}))
  STEP(print, AscendC::printf("%d %.1f %s\n", block_idx, ah.GetValue(0), "text"), DumpTensor(ah, 7, 3))

  PipeBarrier<PIPE_ALL>();
  DataCopy(Global(out), c, 1024);
}

// Each core passes its row of x through one buffer, and combines it with `out`.
__global__ __vector__ void atomics(GM_ADDR x, GM_ADDR, GM_ADDR out, GM_ADDR, GM_ADDR tiling) {
  GET_TILING_DATA_WITH_STRUCT(int32_t, op, tiling);
  TPipe pipe;
  TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> queue;
  for (int32_t half = 0; half < 2; ++half) {
    pipe.InitBuffer(queue, 1, 128 * 4);
    DataCopy(queue.AllocTensor<float>(), Global(x)[block_idx * 256 + half * 128], 128);
    queue.EnQue(LocalTensor<float>(TPosition::VECIN, 0, 128));
    LocalTensor<float> row = queue.DeQue<float>();
    op == 0 ? SetAtomicAdd<float>() : op == 1 ? SetAtomicMax<float>() : SetAtomicMin<float>();
    DataCopy(Global(out)[half * 128], row, 128);
    DisableDmaAtomic();
    queue.FreeTensor(row);
    pipe.Reset();
  }
}
