// Each kernel in this folder has one fault, which is gone when `mended` is set. The comment above a kernel is
// the twin's whole answer to it: #n stands for the line that is marked so, and * and ? are wildcards.
#pragma once

#include "kernel_operator.h"
#include "lib/matmul_intf.h"

using namespace AscendC;
using enum HardEvent;

#define ARGUMENTS GM_ADDR input, GM_ADDR, GM_ADDR output, GM_ADDR workspace, GM_ADDR tiling
// x is an input, y is updated in place, and each holds 1024 floats. The workspace holds 64.
#define RIG(type)                                                                                  \
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_##type);                                                    \
  const Scope scope;                                                                               \
  GET_TILING_DATA_WITH_STRUCT(bool, mended, tiling);                                               \
  const auto x = Global(input), y = Global(output), scratch = Global(GetUserWorkspace(workspace)); \
  const LocalTensor<float> a(TPosition::VECCALC, 0, 1024), b(TPosition::VECCALC, 4096, 1024)

struct Scope {
  __aicore__ inline Scope() { InitSocState(); }
  __aicore__ inline ~Scope() { PipeBarrier<PIPE_ALL>(); }
};

template <typename T = float>
__aicore__ inline GlobalTensor<T> Global(GM_ADDR address) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address));
  return tensor;
}

template <HardEvent Event>
__aicore__ inline void Order() {
  SetFlag<Event>(0);
  WaitFlag<Event>(0);
}

// Leaves the tensor ready for any pipe.
__aicore__ inline void Fill(const LocalTensor<float>& tensor) {
  Duplicate(tensor, 1.0f, tensor.GetSize());
  PipeBarrier<PIPE_ALL>();
}

// A product of up to 64 x 64 x 16, with its operands in L0.
struct Cube {
  __aicore__ inline explicit Cube(GM_ADDR input) {
    DataCopy(l1, Global<half>(input), 1024);
    Order<MTE2_MTE1>();
    LoadData(left, l1, {0, 4, 1, 0, 0, false, 0});
    LoadData(right, l1, {0, 4, 1, 0, 0, false, 0});
    Order<MTE1_M>();
  }

  const LocalTensor<half> l1{TPosition::A1, 0, 1024}, left{TPosition::A2, 0, 1024},
      right{TPosition::B2, 0, 1024};
  const LocalTensor<float> sum{TPosition::CO1, 0, 4096};
};

// A square sum, row by row.
__aicore__ inline FixpipeParamsV220 Rows(uint32_t side, uint32_t unitFlag) {
  FixpipeParamsV220 params(side, side, side, side, false);
  params.unitFlag = unitFlag;
  return params;
}

// All of a matrix in L1, for the load that convolutions use.
template <typename T>
__aicore__ inline LoadData3DParamsV2<T> Matrix(uint32_t rows, uint32_t columns) {
  LoadData3DParamsV2<T> params;
  params.l1H = 1;
  params.l1W = params.mExtension = rows;
  params.channelSize = params.kExtension = columns;
  return params;
}
