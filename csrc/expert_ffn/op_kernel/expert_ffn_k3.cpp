// ExpertFfn: the routed experts' two products in W4A8, with SiTU between them. For a token of expert e:
//
//   [gate, up] = x_scale ((x - 8) W13[e]^T * scale13[e] + bias13[e])
//   h, h_scale = SiTU(gate, up), quantised to int8
//   y          = h_scale ((h - 8) W2[e]^T * scale2[e] + bias2[e])
//
// The cube multiplies int4 only by int4. So each token becomes two rows, x - 8 = 16 high + low, and the
// checkpoint's biases make up for the 8. The cube is twice as fast in int4, so this costs it nothing.
//
// The tokens pass in tiles of one expert. All cores share every tile, so the routing cannot unbalance them.
// W13 is twice as large as W2, and so two thirds of the cubes take its columns and one third those of W2.
// Each stage works on another tile, and a tile's data waits in the workspace, which is small enough for L2:
//
//   step                   -3  -2  -1   0   1   2   3   4
//   cubes    gate and up                0   1   2   3   4
//   cubes    down                                   0   1
//   vectors  Finish                                 0   1    once the cubes have done this step, and
//            Activate                   0   1   2   3   4    while they go on to the next two
//            Split          0   1   2   3   4   5   6   7
//
// L1, in KiB: a tile's rows 448, weights 4 x 16. L0A 2 x 32, L0B 2 x 16, and L0C 128.
// UB, in KiB: five tiles of 12, in 2 x 14, out 2 x 7, and an expert's scales and biases 76.
#include "common/flags.h"
#include "int4_product.h"
#include "token_stages.h"

namespace k3 {
namespace expert_ffn {

constexpr uint16_t kRowsReady = 0;
constexpr uint16_t kSumsReady = 1;
constexpr uint16_t kCubesDone = 2;
constexpr uint16_t kVectorsDone = 3;

__aicore__ inline void RunCube(const Addresses& at, const ExpertFfnTiling& t, int64_t steps) {
  const bool isDown = GetBlockIdx() >= t.down.firstCube;
  Int4Product product(isDown ? t.down : t.gateUp, isDown ? at.down.values : at.gateUp.values);
  Tiles tiles(at, t, isDown ? kLag : 0);
  for (int64_t step = 0; step < steps; ++step) {
    Await(kRowsReady);
    product.Run(tiles.Next());
    SignalVectors(kSumsReady);
  }
}

// Neither kind of core can reach all of the other kind. The vectors meet for both, so no cube waits for
// another.
__aicore__ inline void RunVector(const Addresses& at, const ExpertFfnTiling& t, int64_t steps) {
  TokenStages stages(at, t);
  Tiles unsplit(at, t), unactivated(at, t, kLag), unfinished(at, t, 2 * kLag);
  for (int64_t step = -int64_t{kLag}; step < steps; ++step) {
    const Tile toSplit = unsplit.Next(), toActivate = unactivated.Next(), toFinish = unfinished.Next();
    stages.LoadFactors(toActivate, toFinish);
    if (step >= 0) {
      Await(kSumsReady);
      Meet<PIPE_MTE2, PIPE_MTE2>(kCubesDone);
    }
    stages.Finish(toFinish);
    stages.Activate(toActivate);
    stages.Split(toSplit);
    if (step + kLag < steps) {
      Meet<PIPE_MTE3, PIPE_MTE3>(kVectorsDone);
      SignalCube(kRowsReady);
    }
  }
}

}  // namespace expert_ffn
}  // namespace k3

extern "C" __global__ __aicore__ void expert_ffn_k3(GM_ADDR x, GM_ADDR xScale, GM_ADDR counts, GM_ADDR w13,
                                                    GM_ADDR w13Scale, GM_ADDR w13ScaleBias, GM_ADDR w2,
                                                    GM_ADDR w2Scale, GM_ADDR w2ScaleBias, GM_ADDR y,
                                                    GM_ADDR yOut, GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(k3::ExpertFfnTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::expert_ffn::Addresses at{x,
                                     xScale,
                                     counts,
                                     {w13, w13Scale, w13ScaleBias},
                                     {w2, w2Scale, w2ScaleBias},
                                     yOut,
                                     AscendC::GetUserWorkspace(workspace)};
  const int64_t steps = k3::expert_ffn::Tiles(at, tiling).Count() + k3::expert_ffn::kLag;
  if ASCEND_IS_AIC {
    k3::expert_ffn::RunCube(at, tiling, steps);
  } else {
    k3::expert_ffn::RunVector(at, tiling, steps);
  }
}
