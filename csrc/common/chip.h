// All that differs between A3 (architecture 2201) and A5 (3510).
#pragma once

#include "kernel_operator.h"

namespace k3 {

using namespace AscendC;

constexpr uint32_t kKiB = 1024;

#if __NPU_ARCH__ == 3510
// Whether the vector unit has registers. A macro, since A3's headers lack their API.
#define K3_VECTOR_REGISTERS 1
constexpr uint32_t kUbBytes = 248 * kKiB;
constexpr uint32_t kL0CBytes = 256 * kKiB;
// The order of the fractals in L0A: down the columns (NZ), or along the rows (ZZ).
constexpr bool kL0AIsNz = true;
// The unit of Fixpipe's target stride when it writes NZ: an element, or a block.
constexpr bool kNzStrideInElements = true;
// Whether one load takes m x k fractals from L1. A5 imitates A3's load with it, at worst one fractal at a
// time.
constexpr bool kLoadsTiles = true;
__aicore__ inline void LoadTile(const LocalTensor<bfloat16_t>& target, const LocalTensor<bfloat16_t>& source,
                                uint16_t m, uint16_t k, int32_t sourceStride, uint16_t targetStride,
                                bool transpose) {
  LoadData(target, source, LoadData2DParamsV2(0, 0, m, k, sourceStride, targetStride, transpose, 0));
}
#else
#define K3_VECTOR_REGISTERS 0
// Some of the vendor's calls use the top 8 KiB as scratch.
constexpr uint32_t kUbBytes = 184 * kKiB;
constexpr uint32_t kL0CBytes = 128 * kKiB;
constexpr bool kL0AIsNz = false;
constexpr bool kNzStrideInElements = false;
constexpr bool kLoadsTiles = false;
__aicore__ void LoadTile(const LocalTensor<bfloat16_t>& target, const LocalTensor<bfloat16_t>& source,
                         uint16_t m, uint16_t k, int32_t sourceStride, uint16_t targetStride, bool transpose);
#endif

constexpr uint32_t kL1Bytes = 512 * kKiB;
constexpr uint32_t kL0ABytes = 64 * kKiB;
constexpr uint32_t kL0BBytes = 64 * kKiB;
// Events 6 and 7 are reserved.
constexpr int32_t kEvents = 6;

constexpr uint32_t kBlockBytes = 32;
constexpr uint32_t kBlockFloats = 8;
constexpr uint32_t kRepeatFloats = 64;
// The UB's banks repeat every two repeats. Two sources that lie one repeat out of step never collide.
constexpr uint32_t kBankSkew = 256;

// A kernel without a TPipe must reset the core's registers first and drain every pipe last.
struct KernelScope {
  __aicore__ inline KernelScope() { InitSocState(); }
  __aicore__ inline ~KernelScope() { PipeBarrier<PIPE_ALL>(); }
};

template <typename T>
__aicore__ inline T Lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
__aicore__ inline T Greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
__aicore__ inline T DivideUp(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace k3
