#pragma once

#include "ascendc/tensor.h"

namespace AscendC {

constexpr int32_t NCHW_CONV_ADDR_LIST_SIZE = 16;

enum class TransposeType : uint8_t { TRANSPOSE_ND2ND_B16 = 10, TRANSPOSE_NCHW2NHWC, TRANSPOSE_NHWC2NCHW };

struct TransposeParamsExt {
  TransposeParamsExt() = default;
  TransposeParamsExt(uint32_t n, uint32_t c, uint32_t h, uint32_t w, TransposeType type)
      : nSize(n), cSize(c), hSize(h), wSize(w), transposeType(type) {}

  uint32_t nSize = 0, cSize = 0, hSize = 0, wSize = 0;
  TransposeType transposeType = TransposeType::TRANSPOSE_ND2ND_B16;
};

struct TransDataTo5HDParams {
  TransDataTo5HDParams() = default;
  TransDataTo5HDParams(bool dstHigh, bool srcHigh, uint32_t repeats, uint32_t dstRep, uint32_t srcRep)
      : dstHighHalf(dstHigh),
        srcHighHalf(srcHigh),
        repeatTimes(repeats),
        dstRepStride(dstRep),
        srcRepStride(srcRep) {}

  bool dstHighHalf = false, srcHighHalf = false;
  uint32_t repeatTimes = 1, dstRepStride = 0, srcRepStride = 0;
};

// 16 x 16 elements of 16 bits.
template <typename T>
inline void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src) {
  twin::TransposeSquare("Transpose", dst.TwinView(), src.TwinView());
}

template <typename T>
inline void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                      const LocalTensor<uint8_t>& sharedTmpBuffer, const TransposeParamsExt& p) {
  const twin::Call call("Transpose");
  if (p.transposeType != TransposeType::TRANSPOSE_ND2ND_B16) {
    return twin::MoveChannels(call, dst.TwinView(), src.TwinView(), sharedTmpBuffer.TwinView(), p.nSize,
                              p.cSize, uint64_t{p.hSize} * p.wSize,
                              p.transposeType == TransposeType::TRANSPOSE_NCHW2NHWC);
  }
  twin::RequireRange(call, "hSize", p.hSize, 16, 16);
  twin::RequireRange(call, "wSize", p.wSize, 16, 16);
  twin::TransposeSquare(call, dst.TwinView(), src.TwinView());
}

template <typename T>
inline void TransDataTo5HD(const LocalTensor<T> (&dstList)[NCHW_CONV_ADDR_LIST_SIZE],
                           const LocalTensor<T> (&srcList)[NCHW_CONV_ADDR_LIST_SIZE],
                           const TransDataTo5HDParams& p) {
  twin::BlockLists lists{{}, {}, p.dstHighHalf, p.srcHighHalf, p.repeatTimes, p.dstRepStride, p.srcRepStride};
  for (int32_t i = 0; i < NCHW_CONV_ADDR_LIST_SIZE; ++i) {
    lists.targets[i] = dstList[i].TwinView();
    lists.sources[i] = srcList[i].TwinView();
  }
  twin::TransposeBlocks("TransDataTo5HD", lists);
}

// The addresses come from GetPhyAddr.
template <typename T>
inline void TransDataTo5HD(uint64_t dstList[NCHW_CONV_ADDR_LIST_SIZE],
                           uint64_t srcList[NCHW_CONV_ADDR_LIST_SIZE], const TransDataTo5HDParams& p) {
  const twin::Call call("TransDataTo5HD");
  twin::BlockLists lists{{}, {}, p.dstHighHalf, p.srcHighHalf, p.repeatTimes, p.dstRepStride, p.srcRepStride};
  for (int32_t i = 0; i < NCHW_CONV_ADDR_LIST_SIZE; ++i) {
    lists.targets[i] = twin::ViewAt(call, dstList[i], twin::TypeOf<T>());
    lists.sources[i] = twin::ViewAt(call, srcList[i], twin::TypeOf<T>());
  }
  twin::TransposeBlocks(call, lists);
}

}  // namespace AscendC
