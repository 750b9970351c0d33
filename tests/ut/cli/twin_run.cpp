// Kernels for `twin run`. They need no tensors, so that most of the test scripts need not load torch.
#include "kernel_operator.h"

using namespace AscendC;

struct Tiling {
  int32_t count;
  int32_t ordered;
};

extern "C" __global__ __aicore__ void fill(GM_ADDR workspace, GM_ADDR data) {
  GET_TILING_DATA_WITH_STRUCT(Tiling, tiling, data);
  InitSocState();
  GlobalTensor<float> target;
  target.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(workspace));
  const LocalTensor<float> ones(TPosition::VECCALC, 0, tiling.count);
  Duplicate(ones, 1.0f, tiling.count);
  if (tiling.ordered) {
    SetFlag<HardEvent::V_MTE3>(0);
    WaitFlag<HardEvent::V_MTE3>(0);
  }
  DataCopy(target, ones, tiling.count);
  PipeBarrier<PIPE_ALL>();
}

// The twin does not check raw pointers, and without a workspace this one is null.
extern "C" __global__ __aicore__ void crash(GM_ADDR workspace) {
  *reinterpret_cast<volatile __gm__ int32_t*>(workspace) = 1;
}

// Says that it runs, and never ends.
extern "C" __global__ __aicore__ void spin(GM_ADDR started) {
  for (;;) *reinterpret_cast<volatile __gm__ uint8_t*>(started) = 1;
}
