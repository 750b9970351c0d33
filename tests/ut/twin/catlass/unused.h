// Lets g++ parse CATLASS's headers, which were written for the vendor's compiler. The names here occur only
// in templates that the product does not use, and none of the functions has a body.
#pragma once

#include <algorithm>

#include "catlass/detail/macros.hpp"
#include "kernel_operator.h"

// CATLASS gives it a value only for the vendor's compiler, in that compiler's own syntax.
#undef CATLASS_HOST_DEVICE
#define CATLASS_HOST_DEVICE __host_aicore__

#include "catlass/catlass.hpp"
#include "tla/numeric/integer_sequence.hpp"

using std::min;

// g++ does not match a pack of size_t against a sequence of int.
template <>
struct tla::MakeIntegerSequenceImpl<tla::IntegerSequence<int, 1>, int, 1> {
  using type = tla::IntegerSequence<int, 0, 1>;
};

// Nor can a newer clang than the vendor's choose the specialisation that ends a sequence.
#ifdef __clang__
template <size_t... Ns>
struct tla::MakeIntegerSequenceImpl<tla::IntegerSequence<size_t, Ns...>, size_t, 0> {
  using type = tla::IntegerSequence<size_t, Ns...>;
};
#endif

namespace AscendC {

struct int4b_t {};
using LoadData2dParams = LoadData2DParams;
template <typename T>
struct LoadData3DParamsV2 {
  int channelSize, enTranspose, fMatrixCtrl, kExtension, mExtension;
};
struct LoadData3DParamsV2Pro {
  uint64_t channelSize, extConfig;
};
struct IsResetLoad3dConfig {
  bool isSetFMatrix, isSetPadding;
};
enum class FmatrixMode { FMATRIX_LEFT, FMATRIX_RIGHT };

template <typename T, const IsResetLoad3dConfig&>
void LoadData(auto&&...);
void LoadDataWithSparse(auto&&...);
void Load3DSetFMatrixCal(auto&&...);
void SetFmatrix(auto&&...);
template <typename, bool = false>
void SetFixPipeConfig(auto&&...);

}  // namespace AscendC

// Only the sparse loads call it.
#define SetAddr(address) GetSize()
