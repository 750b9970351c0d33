// KdaSublayer: a KDA layer's decode step from its input x to its share of the output y, in one launch.
//
//   cubes                                  vectors
//   1. [a, beta] = x [f_a, b]              x = scale * int8, if q, k and v have int8 weights
//                                          add up 1
//   2. gate = a f_b
//   3. [q, k, v, g] = x W, for a group
//      3 for the next group                add up 3, and dequantise it
//                                          4. o = KdaDecode(q, k, v, gate, beta, g), for the group
//   5. y = o Wo
//
// The time is that of the memory, which reads 40 to 110 MB of weights and moves the states. So the cubes
// never wait without weights on their way. The heads pass in groups, one of which decodes while the next is
// projected, and Wo fills L1 while the last decodes. In step 3, each weight has cubes of its own.
//
// L1 and L0 belong to common/matmul.h. The UB is in turn the decode's, and this, in KiB:
// a float32 token 32, scratch 34; above the decode's states, in 2 x 24.5, out 2 x 8, the tokens' scales 8.
#include "common/flags.h"
#include "common/matmul.h"
#include "kda_decode/op_kernel/decode.h"
#include "projections.h"

namespace k3 {
namespace sublayer {

constexpr uint16_t kSumsReady = 0;
constexpr uint16_t kVectorsMet = 1;
constexpr uint16_t kVectorsDone = 2;
constexpr uint16_t kTokensReady = 3;
constexpr uint16_t kWeightsRead = 4;

// A group's columns of the weight that this cube multiplies by. Past the last group, it has no tokens.
__aicore__ inline Matmul GroupProduct(const MatmulTiling& tiling, uint32_t projection, uint32_t group,
                                      const Weights& weights, const Tensors& at) {
  const uint32_t channel = group * tiling.width, isQkv = projection != kOutputGate;
  const uint64_t column = isQkv ? projection * at.Channels() + channel : channel;
  const uint32_t columnBytes = tiling.elementBytes * (tiling.layout == WeightLayout::kNd ? 1 : tiling.depth);
  MatmulWeight weight{(isQkv ? weights.qkv : weights.g) + column * columnBytes};
  if (tiling.layout == WeightLayout::kNd) weight.rowColumns = 3 * at.Channels();
  const GmRows tokens = IsInt8(tiling) ? at.QuantizedX() : at.X();
  return {tiling, tokens.Slice(0, channel < at.Channels() ? tokens.count : 0), weight,
          at.Sums(group, projection)};
}

__aicore__ inline void RunCube(const Products& t, const Weights& weights, const Tensors& at) {
  const uint32_t projection = Lesser<uint32_t>(GetBlockIdx() / t.qkv.cubes, kOutputGate);
  MatmulTiling own = at.TilingOf(projection);
  own.firstCube = projection * t.qkv.cubes;

  Matmul lowRank(t.lowRank, at.X(), {weights.fA, weights.b, kKeyDim}, at.LowRankSums());
  const auto product = [&](uint32_t group)
                           __aicore__ { return GroupProduct(own, projection, group, weights, at); };
  Matmul groups[kMaxGroups + 1] = {product(0), product(1), product(2), product(3)};
  Matmul gate(t.gate, at.LowRank(), {weights.fB}, at.Projected(kGate));
  Matmul out(t.out, at.Attended(), {weights.o}, at.Y());

  MatmulCube cube;
  // 1.
  cube.Run(lowRank, gate, groups[0]);
  SignalVectors(kSumsReady);
  // 2.
  Await(kTokensReady);
  for (Matmul& each : groups) each.tokensReady = true;
  cube.Run(gate, groups[0]);
  // 3.
  for (uint32_t group = 0; group < t.groups; ++group) {
    cube.Run(groups[group], groups[group + 1]);
    SignalVectors(kSumsReady);
  }
  // Wo is all that the memory has to do until the last decode starts, so no cube may begin it early.
  Meet<PIPE_MTE2, PIPE_MTE2>(kWeightsRead);
  cube.Prefetch(out);
  // 5.
  Await(kTokensReady);
  cube.Run(out);
}

__aicore__ inline void RunVector(const VectorTiling& tiling, const Weights& weights, const Tensors& at,
                                 const decode::Addresses& layer) {
  const Products& t = tiling.products;
  // 1.
  {
    Projections projections(t, at, weights.qkvScales);
    if (at.IsInt8()) projections.Quantize();
    AwaitAllCubes(kSumsReady, kVectorsMet);
    projections.AddUpLowRank();
    PassToCubes(kVectorsDone, kTokensReady);
  }
  // 3. and 4.
  const int32_t heads = tiling.decode.kda.heads / t.groups;
  for (int32_t group = 0; group < t.groups; ++group) {
    const decode::Share share{static_cast<uint32_t>(GetBlockIdx()), Projections::Cores(), group * heads,
                              heads};
    decode::RunVector(layer, tiling.decode, share, [&]() __aicore__ {
      Projections projections(t, at, weights.qkvScales);
      if (at.IsInt8()) projections.LoadTokenScales();
      AwaitAllCubes(kSumsReady, kVectorsMet);
      projections.AddUpHeads(group);
      Meet<PIPE_MTE3, PIPE_MTE2>(kVectorsMet);
    });
  }
  PassToCubes(kVectorsDone, kTokensReady);
}

}  // namespace sublayer
}  // namespace k3

extern "C" __global__ __aicore__ void kda_sublayer_k3(
    GM_ADDR x, GM_ADDR qkvWeight, GM_ADDR gWeight, GM_ADDR fAWeight, GM_ADDR fBWeight, GM_ADDR bWeight,
    GM_ADDR oWeight, GM_ADDR convWeight, GM_ADDR normWeight, GM_ADDR aLog, GM_ADDR dtBias, GM_ADDR convState,
    GM_ADDR state, GM_ADDR offsets, GM_ADDR slots, GM_ADDR records, GM_ADDR accepted, GM_ADDR qkvScales,
    GM_ADDR y, GM_ADDR convStateOut, GM_ADDR stateOut, GM_ADDR recordsOut, GM_ADDR workspace,
    GM_ADDR tilingData) {
  using namespace k3::sublayer;
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(k3::KdaSublayerTiling);
  const Weights weights{qkvWeight, qkvScales, gWeight, fAWeight, fBWeight, bWeight, oWeight};
  if ASCEND_IS_AIC {
    GET_TILING_DATA_MEMBER(k3::KdaSublayerTiling, cube, products, tilingData);
    const k3::KernelScope scope;
    RunCube(products, weights, Tensors(products, x, y, AscendC::GetUserWorkspace(workspace)));
  } else {
    GET_TILING_DATA_MEMBER(k3::KdaSublayerTiling, vector, tiling, tilingData);
    const k3::KernelScope scope;
    const Tensors at(tiling.products, x, y, AscendC::GetUserWorkspace(workspace));
    GM_ADDR qkv = at.Projected(kQ).data.GetPhyAddr(0);
    GM_ADDR gate = at.Projected(kGate).data.GetPhyAddr(0);
    GM_ADDR beta = at.LowRank().data.GetPhyAddr(k3::kKeyDim * kBf16);
    const k3::decode::Addresses layer{
        {qkv, qkv, qkv, gate, beta, stateOut, aLog, dtBias, offsets, slots, at.Attended().data.GetPhyAddr(0)},
        at.Projected(kOutputGate).data.GetPhyAddr(0),
        convWeight,
        normWeight,
        convStateOut,
        recordsOut,
        accepted,
        at.DecodeWorkspace()};
    RunVector(tiling, weights, at, layer);
  }
}
