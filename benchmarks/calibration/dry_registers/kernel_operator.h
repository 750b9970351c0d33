// The register API as vllm-ascend's AttnResFwd calls it on A5, for dry runs only. The twin cannot compute
// several of these calls. The cost model needs only which instructions run and what each waits for, so every
// call here records those, and none gives its real result.
#pragma once

#include_next "kernel_operator.h"

#define MicroAPI DryRegisters
#define __local_mem__
#undef __VEC_SCOPE__
#define __VEC_SCOPE__ if (const AscendC::DryRegisters::Scope scope; true)

namespace AscendC::DryRegisters {

enum class RegLayout { UNKNOWN, ZERO };
enum class SatMode { UNKNOWN, NO_SAT };
enum class MaskMergeMode { ZEROING };
enum class MaskPattern { ALL };
enum class LoadDist { DIST_NORM, DIST_BRC_B32, DIST_UNPACK_B16 };
enum class StoreDist { DIST_NORM, DIST_FIRST_ELEMENT_B32, DIST_PACK_B32 };

struct CastTrait {
  RegLayout layoutMode;
  SatMode satMode;
  MaskMergeMode mrgMode;
  RoundMode roundMode;
};

// The precise modes are routines in asc-devkit's headers. Each value counts the simple instructions on the
// routine's longest path.
enum class DivAlgo {
  PRECISION_1ULP_FTZ_TRUE = 0,
  PRECISION_0ULP_FTZ_TRUE = 14,
  PRECISION_0ULP_FTZ_FALSE = 39
};
enum class SqrtAlgo { PRECISION_0ULP_FTZ_FALSE = 12 };
enum class ExpAlgo { PRECISION_1ULP_FTZ_FALSE = 4 };

template <typename Algo>
struct PreciseMode {
  MaskMergeMode mrgMode;
  bool precisionMode;
  Algo algo;
};
using DivSpecificMode = PreciseMode<DivAlgo>;
using SqrtSpecificMode = PreciseMode<SqrtAlgo>;
struct ExpSpecificMode {
  MaskMergeMode mrgMode;
  ExpAlgo algo;
};

template <typename T>
struct RegTensor : twin::Register {};
using MaskReg = twin::Mask;

// The model gives no weight to the address of a load or store, so all use this one.
inline void* Anywhere() { return (void*)LocalTensor<float>(TPosition::VECCALC, 0, 64).GetPhyAddr(); }

struct Scope {
  Scope() { twin::BeginFunction("__VEC_SCOPE__", {Anywhere()}); }
  ~Scope() { twin::EndFunction("__VEC_SCOPE__"); }
};

template <typename T, MaskPattern = MaskPattern::ALL>
MaskReg CreateMask() {
  return twin::FirstLanes("CreateMask", twin::DType::kFloat, 64);
}

template <typename T>
MaskReg UpdateMask(uint32_t&) {
  return CreateMask<T>();
}

template <typename T = void, LoadDist = LoadDist::DIST_NORM>
void DataCopy(twin::Register& to, const void*) {
  twin::LoadRegister("LoadAlign", twin::Layout::kOne, twin::DType::kFloat, Anywhere(), to, nullptr);
}

template <typename T = void, StoreDist = StoreDist::DIST_NORM>
void DataCopy(void*, const twin::Register& from, const MaskReg& mask) {
  twin::StoreRegister("StoreAlign", twin::Layout::kOne, twin::DType::kFloat, Anywhere(), from, nullptr, mask);
}

// `name` is a row of the model's kRegisterTimings. Operands that are no registers are ready at once.
template <typename... Operands>
void Issue(const char* name, twin::Register& to, const Operands&... operands) {
  const twin::Register* sources[3] = {};
  const MaskReg* mask = nullptr;
  int count = 0;
  const auto take = [&]<typename T>(const T& operand) {
    if constexpr (std::is_base_of_v<twin::Register, T>) sources[count++] = &operand;
    if constexpr (std::is_same_v<MaskReg, T>) mask = &operand;
  };
  (take(operands), ...);
  const auto op = count == 3 ? twin::VectorOp::kMulAddDst : twin::VectorOp::kAdd;
  twin::Elementwise(name, op, twin::DType::kFloat, to, sources[0], sources[1], 0, mask);
}

#define DRY_CALL(Name, timing)                               \
  template <typename T, typename... Operands>                \
  void Name(RegTensor<T>& to, const Operands&... operands) { \
    Issue(timing, to, operands...);                          \
  }
DRY_CALL(Abs, "Abs")
DRY_CALL(Add, "Add")
DRY_CALL(Adds, "Adds")
DRY_CALL(And, "Max")
DRY_CALL(Arange, "Max")
DRY_CALL(Duplicate, "Max")
DRY_CALL(Gather, "Gather from a register")
DRY_CALL(Max, "Max")
DRY_CALL(Maxs, "Max")
DRY_CALL(Mul, "Mul")
DRY_CALL(Muls, "Muls")
DRY_CALL(ReduceMax, "Reduce")
DRY_CALL(ReduceSum, "Reduce")
DRY_CALL(Select, "Max")
DRY_CALL(ShiftLefts, "Max")
DRY_CALL(ShiftRights, "Max")
DRY_CALL(Sub, "Add")
DRY_CALL(Xor, "Max")
#undef DRY_CALL

template <typename T>
void MulAddDst(RegTensor<T>& to, const RegTensor<T>& a, const RegTensor<T>& b, const MaskReg& mask) {
  Issue("MulDstAdd", to, a, b, to, mask);
}

template <typename To, typename From, const CastTrait&>
void Cast(RegTensor<To>& to, const RegTensor<From>& from, const MaskReg& mask) {
  Issue("Cast", to, from, mask);
}

template <typename T, CMPMODE, typename Other>
void Compare(MaskReg& to, const RegTensor<T>& a, const Other& b, const MaskReg& mask) {
  twin::Register result;
  Issue("Max", result, a, b, mask);
  to = mask;
  to.origin = result.origin;
}

template <typename T, CMPMODE mode>
void Compares(MaskReg& to, const RegTensor<T>& a, T b, const MaskReg& mask) {
  Compare<T, mode>(to, a, b, mask);
}

// A chain: first the instructions for the special unit, then the simple ones.
template <typename Algo, typename... Operands>
void Routine(int special, Algo simple, twin::Register& to, const Operands&... operands) {
  Issue("Div", to, operands...);
  for (int i = 1; i < special + static_cast<int>(simple); ++i) Issue(i < special ? "Div" : "Add", to, to);
}

template <typename T, const DivSpecificMode* mode>
void Div(RegTensor<T>& to, const RegTensor<T>& a, const RegTensor<T>& b, const MaskReg& mask) {
  Routine(1, mode->algo, to, a, b, mask);
}

template <typename T, const SqrtSpecificMode* mode>
void Sqrt(RegTensor<T>& to, const RegTensor<T>& a, const MaskReg& mask) {
  Routine(2, mode->algo, to, a, mask);
}

template <typename T, const ExpSpecificMode* mode>
void Exp(RegTensor<T>& to, const RegTensor<T>& a, const MaskReg& mask) {
  Routine(3, mode->algo, to, a, mask);
}

}  // namespace AscendC::DryRegisters
