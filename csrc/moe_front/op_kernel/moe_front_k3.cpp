// MoeFront: all that lies between a layer's attention and its experts.
//
//   vectors   total = running sum + delta
//             hidden = RMSNorm(attention residual of the bank and total), and its int8 form
//   cubes     logits = hidden Wgate, in parts of the depth
//   cubes     latent = hidden Wdown             vectors   each token's experts and their weights
//   vectors   latent is dequantised, if Wdown is int8
//
// With few tokens, the time is that of reading the two weights. So the cubes fill L1 with them from their
// first cycle, and never wait again once they have the tokens: the vector cores meet each other instead.
//
//   memory    | Wgate ...........  Wdown ........................ |
//   vectors   | residual, norm |       | top k |                  | dequantise |
//   cubes                      | logits | latent ................ |
//
// The UB is that of common/attn_residual_plan.h, with 1 KiB more. L1 and L0 are those of common/matmul.h.
#include "common/flags.h"
#include "top_k.h"

namespace k3 {
namespace front {

constexpr uint16_t kAllTokensDone = 0, kTokensReady = 1;
constexpr uint16_t kLogitsDone = 2, kAllLogitsDone = 3;
constexpr uint16_t kLatentDone = 4, kAllLatentsDone = 5;

__aicore__ inline void RunCube(const Addresses& at, const Tiling& t) {
  const Tensors tensors(at, t);
  const bool isInt8 = IsInt8(t.down);
  Matmul router(t.router, tensors.Hidden(), {at.gateWeight}, tensors.LogitParts());
  Matmul down(t.down, isInt8 ? tensors.Quantized() : tensors.Hidden(), {at.downWeight},
              isInt8 ? tensors.LatentSums() : tensors.Latent());
  MatmulCube cube;
  cube.Prefetch(router, down);
  Await(kTokensReady);
  down.tokensReady = true;
  cube.Run(router, down);
  SignalVectors(kLogitsDone);
  cube.Run(down);
  if (isInt8) SignalVectors(kLatentDone);
}

// From the rounded row, as a separate operator would.
__aicore__ inline void Quantize(const Tensors& tensors, const residual::Narrow& hidden, uint32_t token,
                                uint32_t width, Queues& queues) {
  Barrier();
  Cast(Values::Get(), hidden, RoundMode::CAST_NONE, width);
  Barrier();
  QuantizeRow(queues.total.Acquire<int8_t>(), queues.small.Acquire<float>(), Values::Get(), width,
              Work::Get());
  queues.total.Send(tensors.Quantized().Slice(token, 1));
  queues.small.Send(tensors.TokenScales().Slice(token, 1));
}

// latent = sums * column scales * the token's scale
__aicore__ inline void Dequantize(const Tensors& tensors, const Floats& columnScales, uint32_t token,
                                  uint32_t width, Queues& queues) {
  const Floats latent = Values::Get();
  queues.in.Request(tensors.LatentSums().Slice(token, 1));
  queues.in.Request(tensors.TokenScales().Slice(token, 1));
  Cast(latent, queues.in.Receive<int32_t>(), RoundMode::CAST_RINT, width);
  queues.in.Release();
  Barrier();
  Mul(latent, latent, columnScales, width);
  Barrier();
  ApplyFactor<false>(latent, queues.in.Receive<float>(), width);
  queues.in.Release();
  queues.out.Store(tensors.Latent().Slice(token, 1), latent, sizeof(bfloat16_t));
  Barrier();
}

__aicore__ inline void RunVector(const Addresses& at, const Tiling& t) {
  const Tensors tensors(at, t);
  const uint32_t first = GetBlockIdx(), cores = 2 * GetBlockNum(), tokens = t.residual.tokens;
  Queues queues;
  residual::AttnResidual residual(at.residual, t.residual, queues, first, cores);
  for (uint32_t token = first; token < tokens; token += cores) {
    const residual::Narrow hidden = residual.Run(token);
    if (IsInt8(t.down)) Quantize(tensors, hidden, token, t.down.depth, queues);
  }
  PassToCubes(kAllTokensDone, kTokensReady);

  AwaitAllCubes(kLogitsDone, kAllLogitsDone);
  for (uint32_t token = first; token < tokens; token += cores) TopK(tensors, t, queues).Run(token);
  if (!IsInt8(t.down)) return;

  const Floats columnScales = Factors::Get();
  if (first < tokens) queues.in.Load(columnScales, tensors.DownScales(), sizeof(float));
  AwaitAllCubes(kLatentDone, kAllLatentsDone);
  for (uint32_t token = first; token < tokens; token += cores)
    Dequantize(tensors, columnScales, token, t.down.width, queues);
}

}  // namespace front
}  // namespace k3

extern "C" __global__ __aicore__ void moe_front_k3(GM_ADDR runningSum, GM_ADDR bank, GM_ADDR normWeight,
                                                   GM_ADDR projWeight, GM_ADDR outWeight, GM_ADDR gateWeight,
                                                   GM_ADDR bias, GM_ADDR downWeight, GM_ADDR delta,
                                                   GM_ADDR downScales, GM_ADDR total, GM_ADDR hidden,
                                                   GM_ADDR latent, GM_ADDR logits, GM_ADDR weights,
                                                   GM_ADDR experts, GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(k3::MoeFrontTiling);
  const k3::residual::Addresses residual{runningSum, {delta, nullptr}, bank,  normWeight,
                                         projWeight, outWeight,        total, hidden};
  const k3::front::Addresses at{
      residual, gateWeight, bias,    downWeight, downScales,
      latent,   logits,     weights, experts,    AscendC::GetUserWorkspace(workspace)};
  if ASCEND_IS_AIC {
    GET_TILING_DATA_MEMBER(k3::MoeFrontTiling, cube, tiling, tilingData);
    const k3::KernelScope scope;
    k3::front::RunCube(at, tiling);
  } else {
    GET_TILING_DATA_MEMBER(k3::MoeFrontTiling, vector, tiling, tilingData);
    const k3::KernelScope scope;
    k3::front::RunVector(at, tiling);
  }
}
