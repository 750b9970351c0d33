// g++ compiles all of this for the twin. A comment at the end of a line names the rule that the line breaks
// on the device, and the chip if it is only one.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <tuple>
#include <typeinfo>
#include <vector>

#include "kernel_operator.h"

using namespace AscendC;

template <typename T>
__aicore__ inline T Halved(T x) {
  return x * 0.5;  // double
}

struct Scaled {
  int32_t count = GetBlockNum();
  float scale = 1.0 / count;  // double
};

__global__ __aicore__ void numbers(GM_ADDR data) {
  __gm__ float* x = reinterpret_cast<__gm__ float*>(data);
  const uint32_t count = GetBlockNum();
  double sum = x[0];                // double
  sum += 1;                         // double
  x[1] = static_cast<float>(sum);   // double
  x[2] = x[0] > 0.1 ? 1.0f : 0.0f;  // double
  x[3] = Halved(x[0]) + Scaled().scale;
  x[4] = static_cast<float>(count);      // unsigned cast, a3
  x[5] = float(uint64_t{count});         // unsigned cast, a3
  data[0] = (uint8_t)x[0];               // unsigned cast, a3
  x[6] = static_cast<float>(count > 1);  // unsigned cast, a3
  const half h = x[0];
  x[7] = h * h;                                  // half, a3
  x[8] = h != h ? 1.0f : 0.0f;                   // half, a3
  const auto b = static_cast<bfloat16_t>(x[0]);  // bfloat16
  x[9] = b;                                      // bfloat16
}

__aicore__ inline float NeverCalled(float x) { return x / 3.0; }  // double

__host__ int32_t Twice(int32_t x) { return 2 * x; }
constexpr int32_t Thrice(int32_t x) { return 3 * x; }

struct Unqualified {
  Unqualified() {}
  int32_t Get() const { return 1; }
  static int32_t Make() { return 1; }
  int32_t operator+(int32_t x) const { return x; }
  operator int32_t() const { return 1; }
};
struct Closing {
  ~Closing() {}
};
struct Copying {
  Copying() = default;
  Copying(const Copying&) {}
};
template <typename T>
struct Holder {  // host function
  T held;
};
struct Derived : Unqualified {
  __aicore__ inline Derived() {}  // host function
};
struct Counter {
  explicit Counter(int32_t) {}
};
struct Inheriting : Counter {
  using Counter::Counter;  // host function
};
struct Owner {  // host function
  Closing members[2];
};
struct Copied {  // host function
  Copying member;
};
__aicore__ inline int32_t WithDefault(int32_t x = Twice(1)) { return x; }  // host function

__host_aicore__ inline int32_t ForBoth(int32_t x) { return Twice(x); }  // host function

template <typename T>
__aicore__ inline int32_t Ask(const T& object) {
  return object.Get();  // host function
}

__global__ __aicore__ void calls(GM_ADDR data) {
  const int32_t i = GetBlockIdx();
  data[0] = Twice(i);                   // host function
  data[1] = Thrice(i);                  // host function
  int32_t (*pointer)(int32_t) = Twice;  // host function
  Unqualified object;                   // host function
  data[2] = object.Get();               // host function
  data[3] = Unqualified::Make();        // host function
  data[4] = object + i;                 // host function
  const int32_t converted = object;     // host function
  Closing closing;                      // host function
  Holder<Unqualified> holder;
  Derived derived;
  Inheriting inheriting(i);
  Owner owner;
  Copied first, second = first;
  data[5] = Ask(object) + WithDefault() + ForBoth(i) + pointer(converted);
  const auto lambda = [&]() __aicore__ {
    return Twice(i);  // host function
  };
  data[6] = lambda();
  numbers(data);  // kernel
}

__global__ __aicore__ void standard_library(GM_ADDR data) {
  const int32_t i = GetBlockIdx();
  const float x = i;
  data[0] = std::min(i, 3);       // host function
  data[1] = std::sqrt(x) > 1;     // host function
  data[2] = expf(x) > 1;          // host function
  std::vector<int32_t> grown(i);  // host function
  std::array<int32_t, 2> pair{i, i};
  data[3] = pair[i];                                // host function
  data[4] = std::get<0>(std::make_tuple(i, x));     // host function
  for (int32_t each : {i, 2 * i}) data[5] += each;  // host function
  free(malloc(i));                                  // host function
  fclose(fopen("file", "r"));                       // host function
}

struct Shape {
  __aicore__ virtual int32_t Sides() const { return 0; }
};
struct Square : Shape {};
struct Plain {};
struct Shared : virtual Plain {};

__aicore__ inline int32_t Even(int32_t n);
__aicore__ inline int32_t Odd(int32_t n) {
  return n ? Even(n - 1) : 0;  // recursion
}
__aicore__ inline int32_t Even(int32_t n) { return n ? Odd(n - 1) : 1; }

__global__ __aicore__ void run_time_support(GM_ADDR data) {
  Square square;  // virtual
  Shared shared;  // virtual
  Shape* shape = &square;
  data[0] = dynamic_cast<Square*>(shape) != nullptr;  // RTTI
  const std::type_info& type = typeid(*shape);        // RTTI
  int32_t* cell = new int32_t;                        // heap
  delete cell;                                        // heap
  data[1] = Even(data[0]);
}

int32_t counter = 0;
const int32_t kFromHost = Twice(1);
extern const int32_t kElsewhere;
struct Counted {
  static inline int32_t count = 0;
};

__global__ __aicore__ void variables(GM_ADDR data) {
  data[0] = counter;                // host variable
  data[1] = kFromHost;              // host variable
  data[2] = Counted::count;         // host variable
  if (false) data[2] = kElsewhere;  // host variable
  static int32_t first = data[3];   // static
  thread_local int32_t mine = 0;    // thread_local
}

__aicore__ inline __gm__ int32_t Qualified() { return 0; }  // address space

__global__ __aicore__ void pointers(GM_ADDR data) {
  ((float*)data)[0] = 1;           // address space
  ((__ubuf__ float*)data)[0] = 1;  // address space
}

__aicore__ inline void Inner(GM_ADDR data) {
  float inner[5000];  // stack
  inner[data[0]] = 1;
  data[1] = inner[data[2]] > 0;
}
__global__ __aicore__ void two_frames(GM_ADDR data) {
  float outer[3193];
  outer[data[0]] = 1;
  Inner(data);
  data[1] = outer[data[2]] > 0;
}

template <int32_t Count>
struct Large {
  __aicore__ inline Large() {}
  __aicore__ inline void Run(GM_ADDR data) { data[0] = rows[data[1]]; }
  uint8_t rows[Count];
};
__global__ __aicore__ void temporary(GM_ADDR data) {
  Large<32769>().Run(data);  // stack
}

__global__ __aicore__ void mixed_1_2(GM_ADDR) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);  // mixed kernel, a3
}
__global__ __aicore__ void mixed_for_one_key(GM_ADDR) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  KERNEL_TASK_TYPE(1, KERNEL_TYPE_MIX_AIC_1_1);  // mixed kernel, a3
}

__global__ __aicore__ int32_t returning(GM_ADDR) { return 0; }  // kernel

__aicore__ inline int32_t Scalar(int32_t x) { return x; }
__aicore__ constexpr int32_t Constant(int32_t x) {
  return x ? Scalar(x) : 0;  // constexpr, a5
}
__aicore__ inline void NoVectorFunction(__ubuf__ float*) {}
__simd_callee__ inline void Helper() {}
__simd_vf__ inline void TakesStack(float*) {}            // vector function
__simd_vf__ inline void TakesReference(const float&) {}  // vector function
__simd_vf__ inline int32_t Returns() { return 0; }       // vector function
__simd_vf__ inline void CallsOut(__ubuf__ int32_t* x) {
  x[0] = Scalar(1);          // vector function
  static int32_t calls = 0;  // static
}

__global__ __aicore__ void vector_functions(GM_ADDR data) {
  data[0] = Constant(data[1]);
  Helper();                                                 // vector function
  asc_vf_call<NoVectorFunction>((__ubuf__ float*)nullptr);  // vector function
}
