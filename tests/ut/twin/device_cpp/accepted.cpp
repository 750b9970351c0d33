// What lies close to a rule, and passes on both chips. Most of it is seen in the vendor's own kernels.
#include <cassert>
#include <cmath>
#include <cstdio>
#include <limits>
#include <utility>
#include <vector>

#include "kernel_operator.h"
#include "lib/matmul_intf.h"

using namespace AscendC;

// Host code may share the file.
double OnHost(std::vector<double> x) { return x.empty() ? 0 : OnHost({}) + std::log(x[0]); }

__host_aicore__ inline int32_t ForBoth(double x) { return OnHost({x}); }

constexpr float kThird = 1.0 / 3;
const int32_t kFour = 4;
constexpr uint32_t kBitsOfTwo = 0x40000000;
const float kTwo = *(float*)&kBitsOfTwo;
constexpr uint32_t kTable[] = {1, 2, 4, 8};
struct Limits {
  int32_t least, most;
};
const Limits kLimits{1, 9};
__gm__ int32_t launches = 0;

constexpr int32_t Doubled(int32_t x) { return 2.0 * x; }
__aicore__ constexpr int32_t Factorial(int32_t n) { return n ? n * Factorial(n - 1) : 1; }

template <int32_t N>
__aicore__ inline int32_t Unrolled(int32_t x) {
  if constexpr (N > 0) return x + Unrolled<N - 1>(x);
  return 0;
}

template <typename T>
struct Sum {
  Sum() = default;
  __aicore__ inline void Add(T x);
  T total = 0.0;
};
template <typename T>
__aicore__ inline void Sum<T>::Add(T x) {
  if constexpr (sizeof(T) == 8) total += std::log(x * 1.0);
  total += x;
}

struct Counter {
  __aicore__ inline explicit Counter(int32_t first) : next(first) {}
  int32_t next;
};
struct Inheriting : Counter {
  using Counter::Counter;
};
__aicore__ inline float Chosen(int32_t x) { return Inheriting(std::move(x)).next ? 1.0 : 0.0; }

template <typename T>
__aicore__ inline float Widened(T x) {
  if (std::is_same<T, float>()) return static_cast<float>(x);
  return ToFloat(x);
}

struct Row {
  float values[5000];
};
__aicore__ inline Row Filled(float x) {
  Row row;
  row.values[0] = x;
  return row;
}
__aicore__ inline float First(float x) {
  const Row row = Filled(x);
  return row.values[0];
}

__callee__ inline uint16_t Next(uint16_t i) { return i + 1; }
__simd_callee__ inline uint16_t Second() { return Next(1); }
__simd_vf__ inline void Vector(__ubuf__ float* x, uint16_t count) {
  static const int32_t kStep = 2;
  x[Second()] = Factorial(kStep) * count;
}

__global__ __aicore__ void mixed(GM_ADDR) { KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2); }

__global__ __aicore__ void full_stack(GM_ADDR data) {
  uint8_t bytes[32768];
  bytes[data[0]] = 1;
  data[1] = bytes[data[2]];
}

__global__ __aicore__ void accepted(GM_ADDR input, GM_ADDR output) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  InitSocState();
  __gm__ float* x = reinterpret_cast<__gm__ float*>(input);
  __gm__ float* y = (__gm__ float*)(uint64_t)output;
  const uint32_t count = 4 * GetBlockNum();
  assert(count > 0);
  if (x[0] < 0) printf("%f\n", x[0]);

  y[0] = (float)1.0 / count + static_cast<float>(sizeof(double)) + static_cast<float>(2u);
  y[1] = static_cast<float>(static_cast<int32_t>(count)) * static_cast<float>(1.5 * kFour);
  y[2] = sqrt(x[0]) / kTwo + abs(-int32_t(count));
  y[3] = x[0] > std::numeric_limits<float>::lowest() ? Doubled(kFour) + Factorial(3) : kThird;
  y[4] = kTable[count - 1] + kLimits.most + Unrolled<3>(count) + launches;

  Sum<float> sum, copy = sum;
  static constexpr float kSteps[] = {1.0, 2.0};
  for (float step : kSteps) copy.Add(step);
  const auto [least, most] = kLimits;
  const auto scaled = [&](auto value) { return value * most; };
  y[5] = scaled(copy.total);

  __gm__ half* halves = reinterpret_cast<__gm__ half*>(y + 6);
  halves[0] = x[0];
  halves[1] = halves[0];
  y[6] = static_cast<float>(halves[1]) + Widened(ToBfloat16(float{x[0]})) + ToFloat(bfloat16_t(0.5f));

  // A table is not on the stack, and what is not alive at the same time shares its place.
  const float table[9000] = {1, 2};
  y[7] = First(x[0]) + First(table[count - 3]);
  {
    float one[5000];
    y[7] += one[count] = 1;
  }
  float other[5000];
  y[7] += other[count] = 1;
  PipeBarrier<PIPE_ALL>();
}
