// High-level calls, each as the instructions that the vendor's implementation issues on A3.
#pragma once

#include "ascendc/vector.h"
#include "others/pipe.h"

namespace twin {

template <typename T>
struct Difference {
  void Process(const AscendC::LocalTensor<T>& dst) const { AscendC::Sub(dst, a, b, dst.GetSize()); }

  const AscendC::LocalTensor<T>&a, &b;
};

}  // namespace twin

namespace matmul {}

namespace AscendC {

template <typename T>
inline twin::Difference<T> operator-(const LocalTensor<T>& src0, const LocalTensor<T>& src1) {
  return {src0, src1};
}

// From [rows, 1] to [rows, columns]: Brcb makes a block of each element, and Copy a row of each block.
template <typename T, int32_t dim, int32_t axis, bool isReuseSource = false>
inline void Broadcast(const LocalTensor<T>& dstLocal, const LocalTensor<T>& srcLocal,
                      const uint32_t dstShape[dim], const uint32_t srcShape[dim],
                      const LocalTensor<uint8_t>& sharedTmpBuffer) {
  static_assert(dim == 2 && axis == 1 && sizeof(T) == 4,
                "the twin broadcasts only a column of 32-bit elements");
  const twin::Call call("Broadcast");
  const uint32_t rows = dstShape[0], columns = dstShape[1];
  if (__NPU_ARCH__ != 2201 || rows < 2 || rows > 255 || columns % 8 || srcShape[0] != rows ||
      srcShape[1] != 1) {
    twin::Refuse(call, "the twin broadcasts only on A3, from 2 to 255 elements to rows of whole blocks");
  }
  const uint64_t to = dstLocal.TwinView().address, from = srcLocal.TwinView().address;
  if (to < from + rows * sizeof(T) && from < to + uint64_t{rows} * columns * sizeof(T))
    twin::Refuse(call, "overlap: the source and the target share memory");
  // With little room the vendor's takes the rows in several rounds.
  const LocalTensor<T> blocks(sharedTmpBuffer.TwinView());
  const uint32_t step = blocks.GetSize() / 64 * 8;
  if (step == 0) twin::Refuse(call, "overflow: the buffers leave no room for its intermediates");
  for (uint32_t row = 0; row < rows; row += step) {
    const uint32_t count = rows - row < step ? rows - row : step;
    Brcb(blocks, srcLocal[row], (count + 7) / 8, {1, 8});
    PipeBarrier<PIPE_V>();
    twin::SpreadBlocks("Copy", dstLocal[row * columns].TwinView(), blocks.TwinView(), count,
                       columns * sizeof(T));
    PipeBarrier<PIPE_V>();
  }
}

template <typename T, int32_t dim, int32_t axis, bool isReuseSource = false>
inline void Broadcast(const LocalTensor<T>& dstLocal, const LocalTensor<T>& srcLocal,
                      const uint32_t dstShape[dim], const uint32_t srcShape[dim]) {
  Broadcast<T, dim, axis>(dstLocal, srcLocal, dstShape, srcShape,
                          LocalTensor<uint8_t>(GetTPipePtr()->TwinStack()));
}

namespace Pattern::Reduce {
struct AR;
}

// It compiles, for kernels that name it in a branch which they do not take.
template <typename T, typename pattern, bool isReuseSource = false>
inline void ReduceSum(const LocalTensor<T>&, const LocalTensor<T>&, const uint32_t[], bool) {
  twin::Refuse("ReduceSum", "the twin does not run this high-level call");
}

}  // namespace AscendC
