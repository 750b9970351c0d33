// The device's types, the launch's macros, and what a core knows about itself.
#pragma once

#include <cstring>

#include "twin/package.h"
#include "twin/qualifiers.h"
#include "twin/units.h"

#ifndef __NPU_ARCH__
#error "compile a kernel with -D__NPU_ARCH__=2201 for A3, or 3510 for A5"
#endif
#define __CCE_AICORE__ (__NPU_ARCH__ == 3510 ? 310 : 220)

using half = twin::Half;
using bfloat16_t = twin::BFloat16;
using fp8_e4m3fn_t = twin::Float8E4M3;
using fp8_e5m2_t = twin::Float8E5M2;

namespace AscendC {
constexpr int32_t MIX = 0, AIC = 1, AIV = 2;
}

// The device compiles a kernel once for each kind of core. Here one copy runs on both, unless the kernel
// needs the kind as a constant.
#ifdef TWIN_CORE_TYPE
constexpr int32_t g_coreType = AscendC::TWIN_CORE_TYPE;
#define ASCEND_IS_AIC constexpr(g_coreType == AscendC::AIC)
#define ASCEND_IS_AIV constexpr(g_coreType == AscendC::AIV)
#else
#define g_coreType (twin::OnCube() ? AscendC::AIC : AscendC::AIV)
#define ASCEND_IS_AIC (twin::OnCube())
#define ASCEND_IS_AIV (!twin::OnCube())
#endif

namespace twin {
namespace {

// A kernel's type and tiling keys are needed before it runs, so naming one registers it.
inline std::vector<Declaration>& Declarations() {
  static std::vector<Declaration> declarations;
  return declarations;
}
template <const Declaration& declaration>
const bool kDeclared = (Declarations().push_back(declaration), true);

}  // namespace

template <typename Tiling>
inline Tiling ReadTiling(const __gm__ uint8_t* address) {
  Tiling tiling;
  LoadTiling("GET_TILING_DATA", (const uint8_t*)address, sizeof(Tiling), &tiling);
  return tiling;
}

// A variable that the device's compiler has built in. A kernel's own of that name hides it.
template <int64_t (*Read)()>
struct BuiltIn {
  operator int64_t() const { return Read(); }
};

inline int64_t Block() { return BlockIndex() / SubBlockCount(); }

}  // namespace twin

#define TWIN_DECLARE(kind, key, type)                                                                  \
  ({                                                                                                   \
    static constexpr twin::Declaration kTwinDeclaration{twin::Declaration::kind, __func__, key, type}; \
    static_cast<void>(*static_cast<const volatile bool*>(&twin::kDeclared<kTwinDeclaration>));         \
  })
#define KERNEL_TASK_TYPE_DEFAULT(type) TWIN_DECLARE(kDefaultType, 0, type)
#define KERNEL_TASK_TYPE(key, type) TWIN_DECLARE(kTypeOfKey, key, type)
// CANN finds the keys by searching the preprocessed text.
#define TWIN_REQUIRE_NUMBER(key) \
  ({ static_assert(#key[0] >= '0' && #key[0] <= '9', "TILING_KEY_IS takes a number, or a macro for one"); })
#ifdef TILING_KEY_VAR
#define TWIN_TILING_KEY TILING_KEY_VAR
#else
#define TWIN_TILING_KEY twin::TilingKey()
#endif
#define TILING_KEY_IS(key) (TWIN_REQUIRE_NUMBER(key), TWIN_DECLARE(kKey, key, {}), TWIN_TILING_KEY == (key))

#define REGISTER_TILING_DEFAULT(Tiling) using TwinDefaultTiling [[maybe_unused]] = Tiling
#define GET_TILING_DATA_WITH_STRUCT(Tiling, name, address) Tiling name = twin::ReadTiling<Tiling>(address)
#define GET_TILING_DATA_MEMBER(Tiling, member, name, address) \
  GET_TILING_DATA_WITH_STRUCT(decltype(Tiling::member), name, address + __builtin_offsetof(Tiling, member))
#define GET_TILING_DATA(name, address) GET_TILING_DATA_WITH_STRUCT(TwinDefaultTiling, name, address)

// Unlike GetBlockIdx, it is the same for all the cores of a mixed kernel's block.
inline constexpr twin::BuiltIn<twin::Block> block_idx;
inline constexpr twin::BuiltIn<twin::BlockCount> block_num;

// The build adds these to a kernel's source, the first where the kernel has a qualifier such as __cube__.
#define TWIN_KERNEL_TYPE(function, type)    \
  static const bool kTwinTyped_##function = \
      (twin::Declarations().push_back({twin::Declaration::kDefaultType, #function, 0, type}), true)
#define TWIN_KERNEL(function)                    \
  static const bool kTwinRegistered_##function = \
      twin::RegisterKernel<function>(#function, __NPU_ARCH__, twin::Declarations(), function)

namespace AscendC {

// Only Mmad takes it.
using int4b_t = twin::Int4;

inline int64_t GetBlockIdx() { return twin::BlockIndex(); }
inline int64_t GetBlockNum() { return twin::BlockCount(); }
inline int64_t GetSubBlockIdx() { return twin::SubBlockIndex(); }
inline int64_t GetSubBlockNum() { return twin::SubBlockCount(); }
inline int64_t GetTaskRatio() { return twin::SubBlockCount(); }
constexpr int16_t GetDataBlockSizeInBytes() { return 32; }
inline GM_ADDR GetUserWorkspace(GM_ADDR) { return (GM_ADDR)twin::UserWorkspace(); }
inline void InitSocState() { twin::InitialiseCore(); }

#if __NPU_ARCH__ == 3510
constexpr uint32_t GetVecLen() { return 256; }
constexpr uint32_t GetUBSizeInBytes() { return 248 * 1024; }
#endif

}  // namespace AscendC
