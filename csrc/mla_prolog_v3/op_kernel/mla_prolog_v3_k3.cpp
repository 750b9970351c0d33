// MlaPrologV3: from hidden states to MLA's absorbed queries and cached keys.
//
//   cubes     down:    [cq, ckv, kr] = x [Wdq, Wdkv]
//   vectors            cq = RMSNorm(cq), rounded or quantised
//   cubes     up:      [q, qr] = cq Wuq, by head       vectors  cache RMSNorm(ckv) and RoPE(kr)
//   vectors            q is dequantised, if Wuq is int8
//   cubes     absorb:  query = q Wuk, by head          vectors  query_rope = RoPE(qr)
//
// The tokens pass in windows, so that the workspace stays small and in L2. All cores share each line, and
// meet between lines. With few tokens the time is that of reading the weights, so every cube takes an equal
// share of them, and loads those of its next product while it waits.
//
// UB, in KiB: in 4 x 16, out 2 x 8, four float32 rows of 16, and 2 for angles and reductions.
// L1 and L0 belong to common/matmul.h.
#include "common/flags.h"
#include "token_stages.h"

namespace k3 {
namespace prolog {

constexpr uint16_t kCubesDone = 0;
constexpr uint16_t kVectorsDone = 1;
constexpr uint16_t kSumsReady = 2;
constexpr uint16_t kTokensReady = 3;

__aicore__ inline void RunCube(const Addresses& at, const MlaPrologV3Tiling& t) {
  MatmulCube cube;
  for (Window window(at, t); !window.Done(); window.Next()) {
    Matmul down(t.down, window.X(), {at.weightDq, at.weightDkv, t.qRank}, window.LatentSums());
    Matmul up(t.up, window.QLatent(), {at.weightUq}, window.QuerySums());
    Matmul absorb(t.absorb, window.Queries(), {at.weightUk}, window.Of(at.query, t.heads * t.kvRank * kBf16));
    absorb.partStride = t.nopeDim + t.ropeDim;

    cube.Run(down, up, absorb);
    PassToVectors(kCubesDone, kSumsReady);
    Await(kTokensReady);
    cube.Run(up, absorb);
    PassToVectors(kCubesDone, kSumsReady);
    if (IsInt8(t.up)) {
      Await(kTokensReady);
    } else {
      SetFlag<HardEvent::FIX_MTE2>(0);
      WaitFlag<HardEvent::FIX_MTE2>(0);
    }
    cube.Run(absorb);
  }
}

__aicore__ inline void RunVector(const Addresses& at, const MlaPrologV3Tiling& t) {
  Window window(at, t);
  TokenStages stages(at, t, window);
  for (; !window.Done(); window.Next()) {
    stages.LoadQueryWeights();
    Await(kSumsReady);
    stages.NormalizeQueryLatents();
    PassToCubes(kVectorsDone, kTokensReady);
    stages.CacheKeys();

    Await(kSumsReady);
    if (IsInt8(t.up)) {
      stages.DequantizeQueries();
      PassToCubes(kVectorsDone, kTokensReady);
    }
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
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  GM_ADDR user = AscendC::GetUserWorkspace(workspace);
  const k3::prolog::Addresses at{x,         weightDq,   weightUq,      weightUk,  weightDkv, qGamma,
                                 kvGamma,   kvCacheOut, krCacheOut,    slots,     sin,       cos,
                                 xScales,   dqScales,   uqScales,      dkvScales, smoothing, query,
                                 queryRope, qLatent,    qLatentScales, user};
  if ASCEND_IS_AIC {
    k3::prolog::RunCube(at, tiling);
  } else {
    k3::prolog::RunVector(at, tiling);
  }
}
