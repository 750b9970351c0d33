// As refused.cpp, for the errors that clang finds itself. They end the check before the other rules.
#include "kernel_operator.h"

using namespace AscendC;

struct Pair {
  int32_t first, second;
};

__aicore__ inline void Clear(uint8_t* bytes) { bytes[0] = 0; }

__global__ __aicore__ void pointers(GM_ADDR data) {
  uint8_t* plain = data;                         // address space
  float* cast = reinterpret_cast<float*>(data);  // address space
  Clear(data);                                   // address space
  GlobalTensor<float> tensor;
  float local[8];
  tensor.SetGlobalBuffer(local);                      // address space
  float* address = tensor.GetPhyAddr(0);              // address space
  uint8_t* workspace = GetUserWorkspace(data);        // address space
  const bool below = address < tensor.GetPhyAddr(0);  // address space
  Reg::RegTensor<float> x;
  Reg::LoadAlign(x, tensor.GetPhyAddr(0));  // address space
  __gm__ Pair* pairs = reinterpret_cast<__gm__ Pair*>(data);
  Pair pair = pairs[0];                // address space
  pairs[1] = Pair{1, 2};               // address space
  const Pair sizes{GetBlockIdx(), 0};  // narrowing
}
