// MoeTail: from the experts' summed latents to hidden states.
//
//   vectors   1. latent = RMSNorm(x), rounded, or quantised with a scale for each token
//   cubes     2. sums = latent W
//   vectors   3. y = sums * scale * weight_scale, if W is int8
//
// With few tokens the time is that of reading W. So every cube takes an equal share of its columns, and fills
// L1 during step 1. Step 3 needs only the sums of a core's own cube. One vector core for each cube is
// enough, and launches sooner than two. The tokens pass in windows, so that the workspace stays in L2.
//
// UB, in KiB: in 4 x 16, out 2 x 8, three float32 rows of 16, and 5 for scales and reductions.
// L1 and L0 belong to common/matmul.h.
#include "common/flags.h"
#include "stages.h"

namespace k3 {
namespace tail {

constexpr uint16_t kVectorsDone = 0;
constexpr uint16_t kLatentsReady = 1;
constexpr uint16_t kSumsReady = 2;
constexpr uint32_t kStepsDuringOneNorm = 4;

__aicore__ inline void RunCube(const Addresses& at, const Sizes& t) {
  MatmulCube cube;
  for (Window window(at, t); !window.Done(); window.Next()) {
    Matmul up(t.up, window.Latents(), {at.weight}, window.Sums());
    if (window.Count() <= GetBlockNum()) up.mostWaiting = kStepsDuringOneNorm;
    cube.Prefetch(up);
    Await(kLatentsReady);
    cube.Run(up);
    if (IsInt8(t.up) || !window.IsLast()) SignalVectors(kSumsReady);
  }
}

__aicore__ inline void RunVector(const Addresses& at, const Sizes& t) {
  Stages stages(at, t);
  for (Window window(at, t); !window.Done(); window.Next()) {
    stages.Normalize(window);
    PassToCubes(kVectorsDone, kLatentsReady);
    if (IsInt8(t.up)) {
      // The other cores' scales are read after the meeting.
      SetFlag<HardEvent::MTE3_MTE2>(0);
      WaitFlag<HardEvent::MTE3_MTE2>(0);
      stages.Dequantize(window, kSumsReady);
    } else if (!window.IsLast()) {
      // Or the latents would run more than one window ahead of the cubes.
      Await(kSumsReady);
    }
  }
}

}  // namespace tail
}  // namespace k3

extern "C" __global__ __aicore__ void moe_tail_k3(GM_ADDR x, GM_ADDR normWeight, GM_ADDR weight,
                                                  GM_ADDR weightScale, GM_ADDR y, GM_ADDR workspace,
                                                  GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_1);
  REGISTER_TILING_DEFAULT(k3::MoeTailTiling);
  const k3::tail::Addresses at{x, normWeight, weight, weightScale, y, AscendC::GetUserWorkspace(workspace)};
  if ASCEND_IS_AIC {
    GET_TILING_DATA_MEMBER(k3::MoeTailTiling, cube, tiling, tilingData);
    const k3::KernelScope scope;
    k3::tail::RunCube(at, tiling);
  } else {
    GET_TILING_DATA_MEMBER(k3::MoeTailTiling, vector, tiling, tilingData);
    const k3::KernelScope scope;
    k3::tail::RunVector(at, tiling);
  }
}
