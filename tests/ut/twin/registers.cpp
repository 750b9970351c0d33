// One step of A5's register API on 128 elements at a time. The tiling is the step's number and the count.
#include <array>

#include "faults/rig.h"

using namespace Reg;

constexpr CastTrait kWiden{RegLayout::ZERO, SatMode::UNKNOWN, MaskMergeMode::ZEROING, RoundMode::UNKNOWN};
constexpr CastTrait kRound{RegLayout::UNKNOWN, SatMode::UNKNOWN, MaskMergeMode::ZEROING,
                           RoundMode::CAST_RINT};
constexpr CastTrait kSaturate{RegLayout::ZERO, SatMode::SAT, MaskMergeMode::ZEROING, RoundMode::CAST_RINT};
constexpr CastTrait kNarrow{RegLayout::ZERO, SatMode::NO_SAT, MaskMergeMode::ZEROING, RoundMode::CAST_RINT};
constexpr CastTrait kNarrowToOdd{RegLayout::ONE, SatMode::NO_SAT, MaskMergeMode::ZEROING,
                                 RoundMode::CAST_RINT};
constexpr CastTrait kToInteger{RegLayout::UNKNOWN, SatMode::SAT, MaskMergeMode::ZEROING,
                               RoundMode::CAST_CEIL};

// Each takes x's halves in a and b, and leaves those of the result there.
__simd_vf__ inline void Step(__ubuf__ float* out, __ubuf__ float* x, int32_t step) {
  uint32_t some = 40;
  MaskReg all = CreateMask<float>(), mask = UpdateMask<float>(some);
  RegTensor<float> a, b;
  RegTensor<bfloat16_t> narrow;
  LoadAlign(a, x);
  LoadAlign(b, x + 64);
  switch (step) {
    case 0:
      Reg::Mul(a, a, b, mask);
      break;
    case 1:
      MulDstAdd(a, a, b, all);
      break;
    case 2:
      Reg::Axpy(a, b, 3.0f, all);
      break;
    case 3:
      Reg::Div(a, a, b, all);
      break;
    case 4:
      ExpSub(a, a, b, all);
      break;
    case 5:
      Compares<float, CMPMODE::LT>(mask, b, 0.5f, mask);
      Select(a, a, b, mask);
      break;
    case 6:
      ReduceDataBlock<ReduceType::MAX>(a, a, mask);
      Reduce<ReduceType::MAX>(b, b, mask);
      break;
    case 7:
      Interleave(a, b, a, b);
      break;
    case 8:
      DeInterleave(a, b, a, b);
      break;
    case 9:
      LoadAlign<float, LoadDist::DIST_DINTLV_B32>(a, b, x);
      break;
    case 10:
      return StoreAlign<float, StoreDist::DIST_INTLV_B32>(out, a, b, mask);
    case 11:
      LoadAlign<float, LoadDist::DIST_BRC_B32>(a, x + 3);
      LoadAlign<float, LoadDist::DIST_E2B_B32>(b, x + 8);
      break;
    case 12:
      LoadAlign<bfloat16_t, LoadDist::DIST_UNPACK_B16>(narrow, (__ubuf__ bfloat16_t*)x);
      Reg::Cast<float, bfloat16_t, kWiden>(a, narrow, all);
      Reg::Cast<float, int32_t, kRound>(b, (RegTensor<int32_t>&)b, all);
      break;
    case 13:
      Reg::Cast<fp8_e4m3fn_t, float, kSaturate>((RegTensor<fp8_e4m3fn_t>&)a, a, all);
      Reg::Cast<fp8_e5m2_t, float, kSaturate>((RegTensor<fp8_e5m2_t>&)b, b, all);
      break;
    case 14:
      Reg::Sub(a, a, b, all);
      Reg::Sqrt(b, b, all);
      break;
    case 15:
      Reg::Min<float, MaskMergeMode::MERGING>(a, a, b, mask);
      Reg::Duplicate(b, b, mask);
      break;
    case 16:
      Reduce<ReduceType::SUM>(a, a, mask);
      Reduce<ReduceType::MIN>(b, b, mask);
      break;
    case 17:
      PairReduceElem(a, a, all);
      Arange<float, IndexOrder::DECREASE_ORDER>(b, 2.0f);
      break;
    case 18:
      Truncate<float, RoundMode::CAST_FLOOR>(a, a, all);
      Reg::Cast<int32_t, float, kToInteger>((RegTensor<int32_t>&)b, b, all);
      break;
    case 19:
      Reg::Compare<float, CMPMODE::GT>(mask, a, b, all);
      Select(a, a, b, mask);
      LoadAlign(mask, x);
      Reg::Duplicate(b, 1.0f, mask);
      break;
    case 20:
      all = CreateMask<half>();
      Reg::Mul((RegTensor<half>&)a, (RegTensor<half>&)a, (RegTensor<half>&)b, all);
      LoadAlign<half, LoadDist::DIST_BRC_B16>((RegTensor<half>&)b, (__ubuf__ half*)x + 5);
      break;
    case 21: {
      __ubuf__ bfloat16_t* packed = (__ubuf__ bfloat16_t*)out;
      for (int i = 0; i < 2; ++i) {
        LoadAlign<float, PostLiteral::POST_MODE_UPDATE>(a, x, 64);
        Reg::Cast<bfloat16_t, float, kNarrow>(narrow, a, all);
        StoreAlign<bfloat16_t, PostLiteral::POST_MODE_UPDATE, StoreDist::DIST_PACK_B32>(packed, narrow, 64,
                                                                                        all);
      }
      return StoreAlign(out + 64, b, all);
    }
    case 22:
      LoadAlign<float, DataCopyMode::DATA_BLOCK_COPY>(a, x + 8, 2, all);
      LoadAlign<float, LoadDist::DIST_BLK>(b, x + 16);
      break;
    case 23:
      StoreAlign<float, DataCopyMode::DATA_BLOCK_COPY>(out, a, 2, all);
      return StoreAlign<float, DataCopyMode::DATA_BLOCK_COPY>(out + 8, b, 2, all);
    case 24:
      Reg::Cast<bfloat16_t, float, kNarrow>((RegTensor<bfloat16_t>&)a, a, all);
      Reg::Cast<bfloat16_t, float, kNarrowToOdd>((RegTensor<bfloat16_t>&)b, b, all);
      Reg::Or((RegTensor<int32_t>&)a, (RegTensor<int32_t>&)a, (RegTensor<int32_t>&)b, all);
      break;
  }
  StoreAlign(out, a, all);
  StoreAlign(out + 64, b, all);
}

__global__ __aicore__ void steps(GM_ADDR x, GM_ADDR out, GM_ADDR, GM_ADDR tiling) {
  const Scope scope;
  using Job = std::array<int32_t, 2>;
  GET_TILING_DATA_WITH_STRUCT(Job, job, tiling);
  const auto [step, count] = job;
  const LocalTensor<float> a(TPosition::VECCALC, 0, count), b(TPosition::VECCALC, 65536, count);
  SetCtrlSpr<60, 60>(0);
  DataCopy(a, Global(x)[GetBlockIdx() * count], count);
  Order<MTE2_V>();
  for (int32_t i = 0; i < count; i += 128)
    asc_vf_call<Step>((__ubuf__ float*)b.GetPhyAddr(i), (__ubuf__ float*)a.GetPhyAddr(i), step);
  Order<V_MTE3>();
  DataCopy(Global(out)[GetBlockIdx() * count], b, count);
  ResetCtrlSpr<60, 60>();
}
