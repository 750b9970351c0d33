// Vector functions: their addresses, their registers, and their order within and with the other pipes.
#include "rig.h"

using Reg::LoadDist;
using Reg::MaskReg;
using Reg::RegTensor;
using Reg::StoreDist;
using enum Reg::MemType;

__aicore__ inline __ubuf__ float* At(const LocalTensor<float>& tensor) {
  return (__ubuf__ float*)tensor.GetPhyAddr();
}

// A kernel's vector function is a lambda, so that its lines stand beside the others. It gets a and b.
#define FUNCTION constexpr auto function = [](__ubuf__ float* a, __ubuf__ float* b, bool mended)
#define REGISTERS                         \
  MaskReg all = Reg::CreateMask<float>(); \
  RegTensor<float> v, w;                  \
  Reg::Duplicate(v, 1.0f)
#define CALL asc_vf_call<function>(At(a), At(b), mended)

// no path: A3 has no vector registers
//   asc_vf_call on vector core 0 at #1
__global__ __aicore__ void registers_a3(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION{};
  if (!mended) CALL;  // #1
}

// no path: A3 has no vector registers
//   SetCtrlSpr on vector core 0 at #1
__global__ __aicore__ void mode_of_casts_a3(ARGUMENTS) {
  RIG(AIV_ONLY);
  if (!mended) ResetCtrlSpr<60, 60>();  // #1
}

// wrong kind of core: this one has no pipe V
//   asc_vf_call on cube core 0 at #1
__global__ __aicore__ void function_on_a_cube_a5(ARGUMENTS) {
  RIG(AIC_ONLY);
  FUNCTION{};
  if (!mended) CALL;  // #1
}

// wrong scope: registers exist only under asc_vf_call
//   CreateMask on vector core 0 at #1
__global__ __aicore__ void registers_in_the_kernel_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  if (!mended) Reg::CreateMask<float>();  // #1
}

// wrong scope: a vector function has only the register API
//   PipeBarrier on vector core 0 at #1
//       from #2
__global__ __aicore__ void basic_call_in_a_function_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    if (!mended) PipeBarrier<PIPE_V>();  // #1
  };
  CALL;  // #2
}

// uninitialised: this vector function never wrote a register that it reads
//   Axpy on vector core 0 at #1
//       from #2
__global__ __aicore__ void sum_in_a_fresh_register_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    if (mended) Reg::Duplicate(w, 0.0f);
    Reg::Axpy(w, v, 2.0f, all);  // #1
  };
  CALL;  // #2
}

// uninitialised: this vector function never wrote a register that it reads
//   Abs on vector core 0 at #1
//       from #2
__global__ __aicore__ void fresh_mask_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    MaskReg fresh;
    Reg::Abs(w, v, mended ? all : fresh);  // #1
  };
  CALL;  // #2
}

// uninitialised: UB+252 was never written
//   read by LoadAlign on vector core 0 at #1
//       from #2
__global__ __aicore__ void load_past_a_masked_store_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    uint32_t count = mended ? 64 : 63;
    all = Reg::UpdateMask<float>(count);
    Reg::StoreAlign(a, v, all);
    Reg::LocalMemBar<VEC_STORE, VEC_LOAD>();
    Reg::LoadAlign(w, a);  // #1
  };
  CALL;  // #2
}

// out of bounds: it writes bytes 4096 to 4352 of the 4096 at UB+0
//   StoreAlign on vector core 0 at #1
//       from #2
__global__ __aicore__ void loop_into_the_next_buffer_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    for (uint16_t i = 0; i < (mended ? 16 : 17); ++i) Reg::StoreAlign(a + 64 * i, v, all);  // #1
  };
  CALL;  // #2
}

// out of bounds: the address lies in no buffer that the vector function was given
//   StoreAlign on vector core 0 at #1
//       from #2
__global__ __aicore__ void address_of_no_buffer_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    Reg::StoreAlign(b + (mended ? 960 : 1024), v, all);  // #1
  };
  CALL;  // #2
}

// the address at UB+16 is not aligned to 32 bytes
//   LoadAlign on vector core 0 at #1
//       from #2
__global__ __aicore__ void load_between_blocks_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  FUNCTION {
    RegTensor<float> v;
    Reg::LoadAlign<float, LoadDist::DIST_BRC_B32>(v, a + 1);
    Reg::LoadAlign(v, a + (mended ? 8 : 4));  // #1
  };
  CALL;  // #2
}

// the twin stores only a register's first elements
//   StoreAlign on vector core 0 at #1
//       from #2
__global__ __aicore__ void bytes_under_a_mask_of_floats_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    if (mended) all = Reg::CreateMask<uint8_t>();
    Reg::StoreAlign((__ubuf__ uint8_t*)a, (RegTensor<uint8_t>&)v, all);  // #1
  };
  CALL;  // #2
}

// dtype float: on A5 this takes half, bfloat16_t, int16_t, uint16_t
//   LoadAlign on vector core 0 at #1
//       from #2
__global__ __aicore__ void unpack_floats_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    RegTensor<float> v;
    if (!mended) Reg::LoadAlign<float, LoadDist::DIST_UNPACK_B16>(v, a);  // #1
  };
  CALL;  // #2
}

// dtype int32_t: on A5 this takes half, float
//   Exp on vector core 0 at #1
//       from #2
__global__ __aicore__ void exp_of_integers_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    if (!mended) Reg::Exp((RegTensor<int32_t>&)w, (RegTensor<int32_t>&)v, all);  // #1
  };
  CALL;  // #2
}

// scalarValue is -1, outside 0 to 32767
//   ShiftRights on vector core 0 at #1
//       from #2
__global__ __aicore__ void shift_backwards_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    Reg::ShiftRights((RegTensor<int32_t>&)w, (RegTensor<int32_t>&)v, int16_t(mended ? 1 : -1), all);  // #1
  };
  CALL;  // #2
}

// overlap: the two targets are one register
//   Interleave on vector core 0 at #1
//       from #2
__global__ __aicore__ void interleave_into_one_register_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    RegTensor<float> v, w;
    Reg::Duplicate(v, 1.0f);
    Reg::Interleave(v, mended ? w : v, v, v);  // #1
  };
  CALL;  // #2
}

// overlap: the two targets are one register
//   LoadAlign on vector core 0 at #1
//       from #2
__global__ __aicore__ void load_two_into_one_register_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  FUNCTION {
    RegTensor<float> v, w;
    Reg::LoadAlign<float, LoadDist::DIST_DINTLV_B32>(v, mended ? w : v, a);  // #1
  };
  CALL;  // #2
}

constexpr Reg::CastTrait kUnrounded{.mrgMode = Reg::MaskMergeMode::ZEROING};
constexpr Reg::CastTrait kSaturating{Reg::RegLayout::ZERO, Reg::SatMode::SAT, Reg::MaskMergeMode::ZEROING,
                                     RoundMode::CAST_RINT};

// dtype: no cast from int32_t to float with this trait runs here
//   Cast on vector core 0 at #1
//       from #2
__global__ __aicore__ void cast_without_a_rounding_mode_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    if (!mended) Reg::Cast<float, int32_t, kUnrounded>(w, (RegTensor<int32_t>&)v, all);  // #1
  };
  CALL;  // #2
}

// wrong mode: SatMode counts only after SetCtrlSpr<60, 60>(0)
//   Cast on vector core 0 at #1
//       from #2
__global__ __aicore__ void mode_set_before_the_core_is_reset_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  SetCtrlSpr<60, 60>(0);
  if (!mended) InitSocState();
  FUNCTION {
    REGISTERS;
    Reg::Cast<fp8_e5m2_t, float, kSaturating>((RegTensor<fp8_e5m2_t>&)w, v, all);  // #1
  };
  CALL;  // #2
  ResetCtrlSpr<60, 60>();
}

// unpaired mode: no ResetCtrlSpr follows
//   SetCtrlSpr on vector core 0 at #1
__global__ __aicore__ void mode_left_for_the_next_kernel_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  SetCtrlSpr<60, 60>(0);  // #1
  if (mended) ResetCtrlSpr<60, 60>();
}

// missing LocalMemBar<VEC_STORE, VEC_LOAD>: nothing orders two accesses to UB+0
//   written by StoreAlign on vector core 0 at #1
//       from #3
//   read by LoadAlign on vector core 0 at #2
//       from #3
__global__ __aicore__ void load_before_the_store_ends_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    Reg::StoreAlign(a, v, all);  // #1
    mended ? Reg::LocalMemBar<VEC_STORE, VEC_LOAD>() : Reg::LocalMemBar<VEC_LOAD, VEC_STORE>();
    Reg::LoadAlign(w, a);  // #2
  };
  CALL;  // #3
}

// missing LocalMemBar<VEC_STORE, VEC_STORE>: nothing orders two accesses to UB+4
//   written by StoreAlign on vector core 0 at #1
//       from #3
//   written by StoreAlign on vector core 0 at #2
//       from #3
__global__ __aicore__ void two_stores_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    Reg::StoreAlign(a, v, all);  // #1
    if (mended) Reg::LocalMemBar<VEC_ALL, VEC_ALL>();
    Reg::StoreAlign<float, StoreDist::DIST_FIRST_ELEMENT_B32>(a + 1, v, all);  // #2
  };
  CALL;  // #3
}

// missing LocalMemBar<VEC_LOAD, VEC_STORE>: nothing orders two accesses to UB+0
//   read by LoadAlign on vector core 0 at #1
//       from #3
//   written by StoreAlign on vector core 0 at #2
//       from #3
__global__ __aicore__ void store_that_needs_only_one_of_two_loads_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  FUNCTION {
    REGISTERS;
    Reg::LoadAlign(w, a);  // #1
    Reg::LoadAlign(v, a);
    Reg::Add(v, v, mended ? w : v, all);
    Reg::Abs(v, v, all);
    Reg::StoreAlign(a, v, all);  // #2
  };
  CALL;  // #3
}

// missing event MTE2_V: nothing orders two accesses to UB+0
//   written by DataCopy on vector core 0 at #1
//   read by LoadAlign on vector core 0 at #2
//       from #3
__global__ __aicore__ void load_before_the_copy_ends_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  DataCopy(a, x, 64);  // #1
  if (mended) Order<MTE2_V>();
  FUNCTION {
    RegTensor<float> v;
    Reg::LoadAlign(v, a);  // #2
  };
  CALL;  // #3
}

// missing event V_MTE3: nothing orders two accesses to UB+0
//   written by StoreAlign on vector core 0 at #1
//       from #2
//   read by DataCopy on vector core 0 at #3
__global__ __aicore__ void copy_before_the_function_ends_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    Reg::StoreAlign(a, v, all);  // #1
  };
  CALL;  // #2
  if (mended) Order<V_MTE3>();
  DataCopy(y, a, 64);  // #3
}

// missing event V_S: nothing orders two accesses to UB+0
//   written by StoreAlign on vector core 0 at #1
//       from #2
//   read by GetValue on vector core 0 at #3
__global__ __aicore__ void scalar_load_before_the_function_ends_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  FUNCTION {
    REGISTERS;
    Reg::StoreAlign(a, v, all);  // #1
  };
  CALL;  // #2
  if (mended) Order<V_S>();
  a.GetValue(0);  // #3
}

// missing barrier on pipe V: nothing orders two accesses to UB+0
//   read by Abs on vector core 0 at #1
//   written by StoreAlign on vector core 0 at #2
//       from #3
__global__ __aicore__ void function_after_a_basic_call_a5(ARGUMENTS) {
  RIG(AIV_ONLY);
  Fill(a);
  Abs(b, a, 64);  // #1
  if (mended) PipeBarrier<PIPE_V>();
  FUNCTION {
    REGISTERS;
    Reg::LoadAlign(v, a);
    Reg::StoreAlign(a, v, all);  // #2
  };
  CALL;  // #3
  // The other way round needs no barrier.
  Abs(a, a, 64);
}
