// The device compiler's qualifiers. They mean nothing to the build that runs a kernel. A second reading by
// clang, with TWIN_DEVICE_CPP defined, keeps them and holds the kernel to docs/source/device-cpp.md.
#pragma once

#ifdef TWIN_DEVICE_CPP
#define TWIN_FUNCTION_QUALIFIER(name) __attribute__((annotate(name)))
#define TWIN_ADDRESS_SPACE(number) __attribute__((address_space(number)))
#else
#define TWIN_FUNCTION_QUALIFIER(name)
#define TWIN_ADDRESS_SPACE(number)
#endif

// As on the device, all of a kernel is inlined. So the address of a call tells every line that led to it.
// A very large kernel may do without that, since g++ would take minutes.
#ifdef TWIN_NO_FLATTEN
#define __global__ TWIN_FUNCTION_QUALIFIER("__global__")
#else
#define __global__ __attribute__((flatten)) TWIN_FUNCTION_QUALIFIER("__global__")
#endif
#define __aicore__ TWIN_FUNCTION_QUALIFIER("__aicore__")
#define __host__ TWIN_FUNCTION_QUALIFIER("__host__")
#define __host_aicore__ __host__ __aicore__
// A vector function stays a function, as on the device. Inlined, its registers would take g++ minutes.
#define __simd_vf__ __attribute__((noinline, flatten)) TWIN_FUNCTION_QUALIFIER("__simd_vf__")
#define __simd_callee__ TWIN_FUNCTION_QUALIFIER("__simd_callee__")
#define __callee__ TWIN_FUNCTION_QUALIFIER("__callee__")

// twin/sources.py reads a kernel's type and schedule from these.
#define __vector__
#define __cube__
#define __mix__(cubes, vectors)
#define __schedmode__(mode)

// twin/device_cpp/syntax.py has these numbers too.
#define __gm__ TWIN_ADDRESS_SPACE(1)
#define __ubuf__ TWIN_ADDRESS_SPACE(2)
#define GM_ADDR __gm__ uint8_t*
