// KdaDecode's entry. decode.h has the algorithm. Tiling key 0 has a slot for each token, and 1 is replay.
#include "decode.h"
#if K3_VECTOR_REGISTERS
#include "replay_registers.h"
#else
#include "replay_cube.h"
#endif

namespace k3 {
namespace decode {

template <typename Form>
__aicore__ inline void RunAllHeads(const Addresses& at, const KdaDecodeTiling& tiling,
                                   uint32_t coresInBlock) {
  const KernelScope scope;
  const uint32_t core = GetBlockIdx(), cores = coresInBlock * GetBlockNum();
  RunForm<Form>(at, tiling, {core, cores, 0, tiling.batch.heads}, TokensAreThere{});
}

}  // namespace decode
}  // namespace k3

extern "C" __global__ __aicore__ void kda_decode_k3(
    GM_ADDR qkv, GM_ADDR gate, GM_ADDR beta, GM_ADDR outputGate, GM_ADDR convWeight, GM_ADDR normWeight,
    GM_ADDR aLog, GM_ADDR dtBias, GM_ADDR convState, GM_ADDR state, GM_ADDR offsets, GM_ADDR slots,
    GM_ADDR records, GM_ADDR accepted, GM_ADDR layers, GM_ADDR out, GM_ADDR convStateOut, GM_ADDR stateOut,
    GM_ADDR recordsOut, GM_ADDR workspace, GM_ADDR tilingData) {
  using namespace k3::decode;
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  REGISTER_TILING_DEFAULT(k3::KdaDecodeTiling);
  const Addresses at{{qkv, qkv, qkv, gate, beta, stateOut, aLog, dtBias, offsets, slots, out},
                     outputGate,
                     convWeight,
                     normWeight,
                     convStateOut,
                     recordsOut,
                     accepted,
                     AscendC::GetUserWorkspace(workspace),
                     layers};
  if (TILING_KEY_IS(0)) {
    GET_TILING_DATA(tiling, tilingData);
    RunAllHeads<Recurrence>(at, tiling, 1);
  } else if (TILING_KEY_IS(1)) {
#if K3_VECTOR_REGISTERS
    GET_TILING_DATA(tiling, tilingData);
    RunAllHeads<Replay>(at, tiling, 1);
#else
    KERNEL_TASK_TYPE(1, KERNEL_TYPE_MIX_AIC_1_2);
    if ASCEND_IS_AIC {
      GET_TILING_DATA_WITH_STRUCT(k3::DecodeBatch, batch, tilingData);
      const k3::KernelScope scope;
      const uint32_t core = 2 * AscendC::GetBlockIdx(), cores = 2 * AscendC::GetBlockNum();
      StateCube(at, batch, {core, cores, 0, batch.heads}).Run();
    } else {
      GET_TILING_DATA(tiling, tilingData);
      RunAllHeads<Replay>(at, tiling, 2);
    }
#endif
  }
}
