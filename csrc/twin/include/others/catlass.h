// Lets g++ parse CATLASS, the vendor's template library, which was written for the vendor's compiler.
// kernel_operator.h includes this wherever CATLASS is on the include path.
#pragma once

#include <algorithm>

#include "catlass/detail/macros.hpp"
#include "others/convolution_load.h"
#include "others/pipe.h"

// CATLASS gives it a value only for the vendor's compiler, in that compiler's own syntax.
#undef CATLASS_HOST_DEVICE
#define CATLASS_HOST_DEVICE __host_aicore__
// Its debugging aids are for the host, and need CANN's runtime.
#define CATLASS_DEBUG_HPP

#include "catlass/catlass.hpp"
#include "tla/numeric/integer_sequence.hpp"

// CrossCoreBarrier needs the kind of core as a constant. So a call of it compiles only with split_cores.
#ifdef g_coreType
#pragma push_macro("g_coreType")
#undef g_coreType
#define g_coreType AscendC::MIX
#include "catlass/arch/cross_core_sync.hpp"
#pragma pop_macro("g_coreType")
#endif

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

// CATLASS's templates name these. The twin does not run them, so none of the functions has a body.
namespace AscendC {

using LoadData2dParams = LoadData2DParams;
struct LoadData3DParamsV2Pro {
  uint64_t channelSize, extConfig;
};

void LoadDataWithSparse(auto&&...);
void Load3DSetFMatrixCal(auto&&...);
template <typename, bool = false>
void SetFixPipeConfig(auto&&...);

}  // namespace AscendC

// Only the sparse loads call it.
#define SetAddr(address) GetSize()
