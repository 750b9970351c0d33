// One row for each core. A negative offset has no branch.
#include "kernel_operator.h"

using namespace AscendC;

template <bool WithOffset, typename T>
__aicore__ inline void Run(GM_ADDR x, GM_ADDR y, const ScaleTiling& tiling) {
  const int32_t count = tiling.blocksPerRow * 32 / sizeof(T);
  GlobalTensor<T> source, target;
  source.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(x) + GetBlockIdx() * count);
  target.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(y) + GetBlockIdx() * count);
  const LocalTensor<T> row(TPosition::VECCALC, 0, count);
  DataCopy(row, source, count);
  SetFlag<HardEvent::MTE2_V>(0);
  WaitFlag<HardEvent::MTE2_V>(0);
  Muls(row, row, static_cast<T>(tiling.terms[0]), count);
  if constexpr (WithOffset) {
    PipeBarrier<PIPE_V>();
    Adds(row, row, static_cast<T>(tiling.terms[1]), count);
  }
  SetFlag<HardEvent::V_MTE3>(0);
  WaitFlag<HardEvent::V_MTE3>(0);
  DataCopy(target, row, count);
  PipeBarrier<PIPE_ALL>();
}

extern "C" __global__ __aicore__ void scale(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIC_ONLY);
  GET_TILING_DATA(tiling, tilingData);
  InitSocState();
  if (TILING_KEY_IS(1)) {
    KERNEL_TASK_TYPE(1, KERNEL_TYPE_AIV_ONLY);
    Run<false, DTYPE_X>(x, y, tiling);
  } else if (TILING_KEY_IS(2)) {
    KERNEL_TASK_TYPE(2, KERNEL_TYPE_AIV_ONLY);
    Run<true, DTYPE_Y>(x, y, tiling);
  }
}
