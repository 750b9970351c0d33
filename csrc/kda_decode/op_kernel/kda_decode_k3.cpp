// KdaDecode's entry. decode.h has the algorithm.
#include "decode.h"

extern "C" __global__ __aicore__ void kda_decode_k3(
    GM_ADDR qkv, GM_ADDR gate, GM_ADDR beta, GM_ADDR outputGate, GM_ADDR convWeight, GM_ADDR normWeight,
    GM_ADDR aLog, GM_ADDR dtBias, GM_ADDR convState, GM_ADDR state, GM_ADDR offsets, GM_ADDR slots,
    GM_ADDR records, GM_ADDR accepted, GM_ADDR out, GM_ADDR convStateOut, GM_ADDR stateOut,
    GM_ADDR recordsOut, GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::KdaDecodeTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::decode::Addresses at{{qkv, qkv, qkv, gate, beta, stateOut, aLog, dtBias, offsets, slots, out},
                                 outputGate,
                                 convWeight,
                                 normWeight,
                                 convStateOut,
                                 recordsOut,
                                 accepted,
                                 AscendC::GetUserWorkspace(workspace)};
  const uint32_t core = AscendC::GetBlockIdx(), cores = AscendC::GetBlockNum();
  k3::decode::RunVector(at, tiling, {core, cores, 0, tiling.kda.heads}, k3::decode::TokensAreThere{});
}
