// One instruction on a whole tensor, and one product. The tiling is the instruction's number and the sizes.
#include "faults/rig.h"

struct Job {
  int32_t instruction, count, n, k;
};

template <typename To, typename From, typename Compute>
__aicore__ inline void Map(GM_ADDR x, GM_ADDR y, GM_ADDR out, uint32_t count, Compute compute) {
  const LocalTensor<From> a(TPosition::VECCALC, 0, count), b(TPosition::VECCALC, 32768, count);
  const LocalTensor<To> c(TPosition::VECCALC, 65536, count);
  const uint32_t first = GetBlockIdx() * count;
  DataCopy(a, Global<From>(x)[first], count);
  DataCopy(b, Global<From>(y)[first], count);
  Order<MTE2_V>();
  compute(c, a, b);
  Order<V_MTE3>();
  DataCopy(Global<To>(out)[first], c, count);
}

#define ELEMENTWISE GM_ADDR x, GM_ADDR y, GM_ADDR out, GM_ADDR, GM_ADDR tiling
#define JOB          \
  const Scope scope; \
  GET_TILING_DATA_WITH_STRUCT(Job, job, tiling)

template <typename To, typename From, RoundMode Mode>
__aicore__ inline void Convert(ELEMENTWISE) {
  JOB;
  Map<To, From>(x, y, out, job.count, [&](auto c, auto a, auto) { Cast(c, a, Mode, job.count); });
}

template <typename T>
__aicore__ inline void Compute(ELEMENTWISE) {
  JOB;
  Map<T, T>(x, y, out, job.count, [&](auto c, auto a, auto b) {
    const int32_t count = job.count;
    if (job.instruction == 0) Add(c, a, b, count);
    if (job.instruction == 1) Sub(c, a, b, count);
    if (job.instruction == 2) Mul(c, a, b, count);
    if (job.instruction == 3) Max(c, a, b, count);
    if (job.instruction == 4) Min(c, a, b, count);
    if (job.instruction == 5) Div(c, a, b, count);
    if (job.instruction == 6) Sqrt(c, a, count);
    if (job.instruction == 7) Exp(c, a, count);
    if (job.instruction == 8) Ln(c, a, count);
    if (job.instruction == 9) Rsqrt(c, a, count);
    if (job.instruction == 10) Reciprocal(c, a, count);
  });
}

__global__ __aicore__ void float_to_half(ELEMENTWISE) {
  Convert<half, float, RoundMode::CAST_RINT>(x, y, out, 0, tiling);
}
__global__ __aicore__ void float_to_bfloat16(ELEMENTWISE) {
  Convert<bfloat16_t, float, RoundMode::CAST_RINT>(x, y, out, 0, tiling);
}
__global__ __aicore__ void half_to_float(ELEMENTWISE) {
  Convert<float, half, RoundMode::CAST_NONE>(x, y, out, 0, tiling);
}
__global__ __aicore__ void bfloat16_to_float(ELEMENTWISE) {
  Convert<float, bfloat16_t, RoundMode::CAST_NONE>(x, y, out, 0, tiling);
}
__global__ __aicore__ void in_float(ELEMENTWISE) { Compute<float>(x, y, out, 0, tiling); }
__global__ __aicore__ void in_half(ELEMENTWISE) { Compute<half>(x, y, out, 0, tiling); }
__global__ __aicore__ void in_bfloat16(ELEMENTWISE) { Compute<bfloat16_t>(x, y, out, 0, tiling); }

// Masks and strides, on 512 floats whose result starts as zeros.
__global__ __aicore__ void strided(ELEMENTWISE) {
  JOB;
  Map<float, float>(x, y, out, 512, [&](auto c, auto a, auto b) {
    Duplicate(c, 0.0f, 512);
    PipeBarrier<PIPE_V>();
    uint64_t oddLanes[] = {0xAAAAAAAAAAAAAAAA, 0};
    if (job.instruction == 0) Add(c, a, b, 20, 4, {2, 1, 0, 16, 8, 1});
    if (job.instruction == 1) Add(c, a, b, oddLanes, 8, {});
    if (job.instruction == 2) Brcb(c, a, 8, {1, 8});
    if (job.instruction == 3) WholeReduceSum(c, a, 50, 8, 2, 1, 8);
    if (job.instruction == 4) BlockReduceSum(c, a, 8, 64, 1, 1, 8);
    if (job.instruction == 5) BlockReduceMax(c, a, 1, 16, 1, 1, 8);
  });
}

// The operands come as L0A and L0B hold them, and the sums leave row by row or as L0C holds them.
// Factors of int4 move as int8, and k then counts their bytes.
template <typename T, typename Sum, typename Factor = T>
__aicore__ inline void Multiply(ELEMENTWISE) {
  JOB;
  const uint32_t m = job.count, n = job.n, k = job.k;
  const LocalTensor<T> l1(TPosition::A1, 0, (m + n) * k), a(TPosition::A2, 0, m * k),
      b(TPosition::B2, 0, n * k);
  const LocalTensor<Sum> sum(TPosition::CO1, 0, m * n);
  DataCopy(l1, Global<T>(x), m * k);
  DataCopy(l1[m * k], Global<T>(y), n * k);
  Order<MTE2_MTE1>();
  LoadData(a, l1, LoadData2DParams(0, m * k * sizeof(T) / 512, 1, 0, 0, false, 0));
  LoadData(b, l1[m * k], LoadData2DParams(0, n * k * sizeof(T) / 512, 1, 0, 0, false, 0));
  Order<MTE1_M>();
  SetHF32Mode(job.instruction == 2);
  Mmad(sum, a.template ReinterpretCast<Factor>(), b.template ReinterpretCast<Factor>(),
       MmadParams(m, n, std::is_same_v<Factor, int4b_t> ? 2 * k : k, 0, false, true));
  SetHF32Mode(false);
  Order<M_FIX>();
  if (job.instruction != 1) {
    Fixpipe(Global<Sum>(out), sum, FixpipeParamsV220(n, m, m, n, false));
  } else {
    const uint32_t column = __NPU_ARCH__ == 3510 ? 16 * m : 2 * m;  // in elements, or in blocks
    Fixpipe<Sum, Sum, CFG_NZ>(Global<Sum>(out), sum, FixpipeParamsV220(n, m, m, column, false));
  }
}

// The operands come row by row, as [m, k] and [k, n], but for a margin of 16 above and to the left.
template <typename T>
__aicore__ inline void MultiplyWindows(ELEMENTWISE) {
  JOB;
  const uint32_t m = job.count, n = job.n, k = job.k;
  const LocalTensor<T> a(TPosition::A2, 0, 8192), b(TPosition::B2, 0, 8192);
  const LocalTensor<float> sum(TPosition::CO1, 0, 8192);
  const auto load = [](const LocalTensor<T>& target, uint32_t at, GM_ADDR source, uint32_t rows,
                       uint32_t columns) {
    const LocalTensor<T> l1(TPosition::A1, at, (rows + 16) * (columns + 16));
    DataCopy(l1, Global<T>(source),
             Nd2NzParams(1, rows + 16, columns + 16, 0, columns + 16, rows + 16, 1, 0));
    Order<MTE2_MTE1>();
    LoadData3DParamsV2<T> window = Matrix<T>(rows + 16, columns + 16);
    window.mStartPt = window.kStartPt = 16;
    window.mExtension = rows;
    window.kExtension = columns;
    LoadData(target, l1, window);
  };
  load(a, 0, x, m, k);
  load(b, 65536, y, k, n);
  Order<MTE1_M>();
  Mmad(sum, a, b, MmadParams(m, n, k, 0, false, true));
  Order<M_FIX>();
  Fixpipe(Global<float>(out), sum, FixpipeParamsV220(n, m, (m + 15) / 16 * 16, n, false));
}

#if __NPU_ARCH__ == 3510
// Likewise.
__aicore__ inline void MultiplyTiles(ELEMENTWISE) {
  JOB;
  const uint32_t m = job.count, n = job.n, k = job.k;
  const LocalTensor<half> left(TPosition::A1, 0, (m + 16) * (k + 16)), a(TPosition::A2, 0, m * k);
  const LocalTensor<half> right(TPosition::A1, 65536, (k + 16) * (n + 16)), b(TPosition::B2, 0, n * k);
  const LocalTensor<float> sum(TPosition::CO1, 0, m * n);
  DataCopy(left, Global<half>(x), Nd2NzParams(1, m + 16, k + 16, 0, k + 16, m + 16, 1, 0));
  DataCopy(right, Global<half>(y), Nd2NzParams(1, k + 16, n + 16, 0, n + 16, k + 16, 1, 0));
  Order<MTE2_MTE1>();
  LoadData(a, left, LoadData2DParamsV2(1, 1, m / 16, k / 16, m / 16 + 1, m / 16, false, 0));
  LoadData(b, right, LoadData2DParamsV2(1, 1, k / 16, n / 16, k / 16 + 1, n / 16, true, 0));
  Order<MTE1_M>();
  Mmad(sum, a, b, MmadParams(m, n, k, 0, false, true));
  Order<M_FIX>();
  Fixpipe(Global<float>(out), sum, FixpipeParamsV220(n, m, m, n, false));
}
#endif

#define ON_THE_CUBE KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY)
__global__ __aicore__ void product_of_tiles(ELEMENTWISE) {
  ON_THE_CUBE;
#if __NPU_ARCH__ == 3510
  MultiplyTiles(x, y, out, 0, tiling);
#endif
}
__global__ __aicore__ void product_of_windows(ELEMENTWISE) {
  ON_THE_CUBE;
  if (TILING_KEY_IS(2)) MultiplyWindows<half>(x, y, out, 0, tiling);
  if (TILING_KEY_IS(4)) MultiplyWindows<float>(x, y, out, 0, tiling);
}
__global__ __aicore__ void product_of_float16(ELEMENTWISE) {
  ON_THE_CUBE;
  Multiply<half, float>(x, y, out, 0, tiling);
}
__global__ __aicore__ void product_of_bfloat16(ELEMENTWISE) {
  ON_THE_CUBE;
  Multiply<bfloat16_t, float>(x, y, out, 0, tiling);
}
__global__ __aicore__ void product_of_float32(ELEMENTWISE) {
  ON_THE_CUBE;
  Multiply<float, float>(x, y, out, 0, tiling);
}
__global__ __aicore__ void product_of_int8(ELEMENTWISE) {
  ON_THE_CUBE;
  Multiply<int8_t, int32_t>(x, y, out, 0, tiling);
}
__global__ __aicore__ void product_of_int4(ELEMENTWISE) {
  ON_THE_CUBE;
  Multiply<int8_t, int32_t, int4b_t>(x, y, out, 0, tiling);
}
