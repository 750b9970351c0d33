// MlaPrologV3: from hidden states to MLA's absorbed queries and cached keys.
//
//   cubes                                   vectors
//   1. cq = x Wdq
//   2. [ckv, kr] = x Wdkv                   cq = RMSNorm(cq), rounded or quantised
//   3. [q, qr] = cq Wuq                     cache RMSNorm(ckv) and RoPE(kr)
//                                           [q, qr] is dequantised, if Wuq is int8
//   4. query = q Wuk, by head               query_rope = RoPE(qr)
//
// The tokens pass in windows, so that the workspace stays small and in L2. All cores share each line. With
// few tokens the time is that of reading the weights, so every cube takes an equal share of them, and loads
// those of its next products while it waits. The keys have a product of their own, which hides the queries'
// norm.
//
// UB, in KiB: in 3 x 16, out 2 x 8, six float32 rows of 16, and 19 for the tokens' scales, angles and
// reductions. L1 and L0 belong to common/matmul.h.
#include "common/flags.h"
#include "token_stages.h"

namespace k3 {
namespace prolog {

constexpr uint16_t kLatentSumsReady = 0;
constexpr uint16_t kKeySumsReady = 1;
constexpr uint16_t kQuerySumsReady = 2;
constexpr uint16_t kTokensReady = 3;
constexpr uint16_t kCubesMet = 4;
constexpr uint16_t kVectorsMet = 5;
constexpr uint16_t kVectorsDone = 6;

// Tokens queue behind all weights that wait for them. So if the norm is over before the keys' product is,
// only enough wait to keep the memory busy. A5 reads int8 weights faster than that.
__aicore__ inline uint32_t StepsToPrefetch(const ProductsTiling& t) {
  constexpr uint32_t kFewTokens = 64, kNarrowTile = 256;
  const bool isNormHidden = !K3_VECTOR_REGISTERS || (!IsInt8(t.downKv) && t.window <= kFewTokens);
  return !isNormHidden ? MatmulTiling::kMaxSteps : t.up.tileColumns <= kNarrowTile ? 2 : 1;
}

__aicore__ inline void RunCube(const Addresses& at, const ProductsTiling& t) {
  MatmulCube cube;
  for (Window window(at, t); !window.Done(); window.Next()) {
    Matmul downQ(t.downQ, window.X(), {at.weightDq}, window.QLatentSums());
    Matmul downKv(t.downKv, window.X(), {at.weightDkv}, window.KeySums());
    Matmul up(t.up, window.QLatent(), {at.weightUq}, window.QuerySums());
    Matmul absorb(t.absorb, window.Queries(), {at.weightUk}, window.Query());
    absorb.partStride = t.up.width / t.absorb.parts;
    absorb.sumStride = window.QueryStride();
    downKv.tokensReady = true;
    up.mostWaiting = StepsToPrefetch(t);

    // 1.
    cube.Run(downQ, downKv, up);
    SignalVectors(kLatentSumsReady);
    // 2.
    cube.Run(downKv, up);
    SignalVectors(kKeySumsReady);
    // 3.
    Await(kTokensReady);
    cube.Run(up, absorb);
    SignalVectors(kQuerySumsReady);
    // 4.
    cube.Preload(absorb);
    if (IsInt8(t.up)) {
      Await(kTokensReady);
    } else {
      Meet<PIPE_FIX, PIPE_MTE2>(kCubesMet);
    }
    cube.Run(absorb);
  }
}

__aicore__ inline void RunVector(const Addresses& at, const StagesTiling& t) {
  Row row;
  for (Window window(at, t.products); !window.Done(); window.Next()) {
    TokenStages stages(at, t, window, row);
    stages.PrepareNorms();
    // 2.
    AwaitAllCubes(kLatentSumsReady, kVectorsMet);
    stages.NormalizeQueryLatents();
    PassToCubes(kVectorsDone, kTokensReady);
    // 3.
    AwaitAllCubes(kKeySumsReady, kVectorsMet);
    stages.CacheKeys();
    if (IsInt8(t.products.up)) {
      stages.DequantizeQueries(kQuerySumsReady);
      PassToCubes(kVectorsDone, kTokensReady);
      Order<HardEvent::MTE3_MTE2>(0);  // Other cores' queries are read after the meeting.
    } else {
      AwaitAllCubes(kQuerySumsReady, kVectorsMet);
    }
    // 4.
    stages.WriteRopeQueries();
  }
}

}  // namespace prolog
}  // namespace k3

extern "C" __global__ __aicore__ void mla_prolog_v3_k3(
    GM_ADDR x, GM_ADDR weightDq, GM_ADDR weightUq, GM_ADDR weightUk, GM_ADDR weightDkv, GM_ADDR qGamma,
    GM_ADDR kvGamma, GM_ADDR kvCache, GM_ADDR krCache, GM_ADDR slots, GM_ADDR sin, GM_ADDR cos,
    GM_ADDR xScales, GM_ADDR dqScales, GM_ADDR uqScales, GM_ADDR dkvScales, GM_ADDR smoothing, GM_ADDR query,
    GM_ADDR queryRope, GM_ADDR qLatent, GM_ADDR qLatentScales, GM_ADDR kvCacheOut, GM_ADDR krCacheOut,
    GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(k3::MlaPrologV3Tiling);
  GM_ADDR user = AscendC::GetUserWorkspace(workspace);
  const k3::prolog::Addresses at{x,         weightDq,   weightUq,      weightUk,  weightDkv, qGamma,
                                 kvGamma,   kvCacheOut, krCacheOut,    slots,     sin,       cos,
                                 xScales,   dqScales,   uqScales,      dkvScales, smoothing, query,
                                 queryRope, qLatent,    qLatentScales, user};
  // The key only chooses how many vector cores start.
  if (TILING_KEY_IS(0)) {
    KERNEL_TASK_TYPE(0, KERNEL_TYPE_MIX_AIC_1_2);
  } else if (TILING_KEY_IS(1)) {
    KERNEL_TASK_TYPE(1, KERNEL_TYPE_MIX_AIC_1_1);
  }
  if ASCEND_IS_AIC {
    GET_TILING_DATA_MEMBER(k3::MlaPrologV3Tiling, cube, tiling, tilingData);
    const k3::KernelScope scope;
    k3::prolog::RunCube(at, tiling);
  } else {
    GET_TILING_DATA_MEMBER(k3::MlaPrologV3Tiling, vector, tiling, tilingData);
    const k3::KernelScope scope;
    k3::prolog::RunVector(at, tiling);
  }
}
