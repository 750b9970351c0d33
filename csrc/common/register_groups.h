// Arithmetic on groups of A5's registers.
//
// The core looks only about fifty instructions ahead, so one chain of dependent ones leaves its ports idle. A
// call on a group issues one instruction for each register, which interleaves as many chains. An operand that
// is no group of the result's size goes to both of its halves.
#pragma once

#include "common/registers.h"

namespace k3 {
namespace reg {

template <typename T>
struct Pair {
  T first, second;
};
using Two = Pair<Vector>;
using Four = Pair<Two>;
using Eight = Pair<Four>;

template <typename T>
constexpr uint32_t kVectors = 1;
template <typename T>
constexpr uint32_t kVectors<Pair<T>> = 2 * kVectors<T>;

#define K3_UNARY(Name, Call)                                                                \
  __simd_callee__ inline void Name(Vector& y, Vector& x, MaskReg& all) { Call(y, x, all); } \
  template <typename T>                                                                     \
  __simd_callee__ inline void Name(Pair<T>& y, Pair<T>& x, MaskReg& all) {                  \
    Name(y.first, x.first, all);                                                            \
    Name(y.second, x.second, all);                                                          \
  }

#define K3_WITH_SCALAR(Name)                                                             \
  __simd_callee__ inline void Name(Vector& y, Vector& x, float scalar, MaskReg& all) {   \
    Reg::Name(y, x, scalar, all);                                                        \
  }                                                                                      \
  template <typename T>                                                                  \
  __simd_callee__ inline void Name(Pair<T>& y, Pair<T>& x, float scalar, MaskReg& all) { \
    Name(y.first, x.first, scalar, all);                                                 \
    Name(y.second, x.second, scalar, all);                                               \
  }

#define K3_BINARY(Name)                                                                \
  __simd_callee__ inline void Name(Vector& y, Vector& a, Vector& b, MaskReg& all) {    \
    Reg::Name(y, a, b, all);                                                           \
  }                                                                                    \
  template <typename T>                                                                \
  __simd_callee__ inline void Name(Pair<T>& y, Pair<T>& a, Pair<T>& b, MaskReg& all) { \
    Name(y.first, a.first, b.first, all);                                              \
    Name(y.second, a.second, b.second, all);                                           \
  }                                                                                    \
  template <typename T, typename Smaller>                                              \
  __simd_callee__ inline void Name(Pair<T>& y, Pair<T>& a, Smaller& b, MaskReg& all) { \
    Name(y.first, a.first, b, all);                                                    \
    Name(y.second, a.second, b, all);                                                  \
  }                                                                                    \
  template <typename T, typename Smaller>                                              \
  __simd_callee__ inline void Name(Pair<T>& y, Smaller& a, Pair<T>& b, MaskReg& all) { \
    Name(y.first, a, b.first, all);                                                    \
    Name(y.second, a, b.second, all);                                                  \
  }

K3_UNARY(Abs, Reg::Abs)
K3_UNARY(Exp, Reg::Exp)
K3_UNARY(Ln, Reg::Ln)
K3_UNARY(Sqrt, Reg::Sqrt)
// The sum of all lanes goes to the first, and those of the blocks to the first eight.
K3_UNARY(SumLanes, Reg::Reduce<Reg::ReduceType::SUM>)
K3_UNARY(SumBlocks, Reg::ReduceDataBlock<Reg::ReduceType::SUM>)
// The first lane goes to all.
K3_UNARY(Spread, Reg::Duplicate)
K3_WITH_SCALAR(Adds)
K3_WITH_SCALAR(Muls)
K3_WITH_SCALAR(Maxs)
K3_BINARY(Add)
K3_BINARY(Sub)
K3_BINARY(Mul)
K3_BINARY(Div)
K3_BINARY(MulAddDst)
K3_BINARY(ExpSub)

#undef K3_UNARY
#undef K3_WITH_SCALAR
#undef K3_BINARY

__simd_callee__ inline void Fill(Vector& x, float value) { Reg::Duplicate(x, value); }
template <typename T>
__simd_callee__ inline void Fill(Pair<T>& x, float value) {
  Fill(x.first, value);
  Fill(x.second, value);
}

// How much of a register lies in the UB: all lanes, one block or one value. A load repeats it.
enum class Span { kLanes, kBlock, kValue };

// Register i is at `at + i * step`, as float32 or bfloat16.
template <Span Kind = Span::kLanes, typename T>
__simd_callee__ inline void Load(Vector& x, __ubuf__ T* at, MaskReg& all, uint32_t = 0) {
  if constexpr (Kind == Span::kLanes) {
    LoadFloats(x, at, all);
  } else {
    Reg::LoadAlign<float, Kind == Span::kBlock ? LoadDist::DIST_BLK : LoadDist::DIST_BRC_B32>(x, at);
  }
}
template <Span Kind = Span::kLanes, typename G, typename T>
__simd_callee__ inline void Load(Pair<G>& x, __ubuf__ T* at, MaskReg& all, uint32_t step = kRepeatFloats) {
  Load<Kind>(x.first, at, all, step);
  Load<Kind>(x.second, at + kVectors<G> * step, all, step);
}

template <Span Kind = Span::kLanes, typename T>
__simd_callee__ inline void Store(__ubuf__ T* at, Vector& x, MaskReg& all, uint32_t = 0) {
  if constexpr (sizeof(T) != sizeof(float)) {
    StoreRounded(at, x, all);
  } else if constexpr (Kind == Span::kValue) {
    Reg::StoreAlign<float, StoreDist::DIST_FIRST_ELEMENT_B32>(at, x, all);
  } else if constexpr (Kind == Span::kBlock) {
    MaskReg block = Reg::CreateMask<float, Reg::MaskPattern::VL8>();
    Reg::StoreAlign(at, x, block);
  } else {
    Reg::StoreAlign(at, x, all);
  }
}
template <Span Kind = Span::kLanes, typename G, typename T>
__simd_callee__ inline void Store(__ubuf__ T* at, Pair<G>& x, MaskReg& all, uint32_t step = kRepeatFloats) {
  Store<Kind>(at, x.first, all, step);
  Store<Kind>(at + kVectors<G> * step, x.second, all, step);
}

}  // namespace reg
}  // namespace k3
