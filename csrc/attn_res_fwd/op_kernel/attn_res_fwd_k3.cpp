// AttnResFwd: the attention residual, with the additions before it and the norm after it. The vector cores
// take tokens in turn.
//
// common/attn_residual.h has the algorithm, and common/attn_residual_plan.h the plan of the UB.
#include "common/attn_residual.h"

extern "C" __global__ __aicore__ void attn_res_fwd_k3(GM_ADDR runningSum, GM_ADDR bank, GM_ADDR normWeight,
                                                      GM_ADDR projWeight, GM_ADDR outWeight, GM_ADDR addend,
                                                      GM_ADDR secondAddend, GM_ADDR out, GM_ADDR total,
                                                      GM_ADDR bankOut, GM_ADDR workspace,
                                                      GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::ResidualArguments);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::residual::Addresses at{
      runningSum, {addend, secondAddend}, bankOut, normWeight, projWeight, outWeight, total, out};
  const uint32_t first = AscendC::GetBlockIdx(), cores = AscendC::GetBlockNum();
  k3::residual::Queues queues;
  k3::residual::AttnResidual residual(at, tiling, queues, first, cores);
  for (uint32_t token = first; token < tiling.tokens; token += cores) residual.Run(token);
}
