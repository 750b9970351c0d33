#pragma once

#include "ascendc/tensor.h"

namespace AscendC {

// Lengths and gaps in blocks of 32 bytes.
struct DataCopyParams {
  uint32_t blockCount = 1, blockLen = 0, srcStride = 0, dstStride = 0;

  DataCopyParams() = default;
  DataCopyParams(uint32_t count, uint32_t len, uint32_t srcGap, uint32_t dstGap)
      : blockCount(count), blockLen(len), srcStride(srcGap), dstStride(dstGap) {}
};

// The length in bytes; gaps in bytes in global memory, and in blocks in the UB.
struct DataCopyExtParams {
  uint32_t blockCount = 1;
  int64_t blockLen = 0, srcStride = 0, dstStride = 0;
  uint32_t rsv = 0;

  DataCopyExtParams() = default;
  DataCopyExtParams(uint32_t count, int64_t len, int64_t srcGap, int64_t dstGap, uint32_t reserved)
      : blockCount(count), blockLen(len), srcStride(srcGap), dstStride(dstGap), rsv(reserved) {}
};

template <typename T>
struct DataCopyPadExtParams {
  bool isPad = false;
  uint32_t leftPadding = 0, rightPadding = 0;
  T paddingValue = 0;

  DataCopyPadExtParams() = default;
  DataCopyPadExtParams(bool pad, uint32_t left, uint32_t right, T value)
      : isPad(pad), leftPadding(left), rightPadding(right), paddingValue(value) {}
};

struct Nd2NzParams {
  uint32_t ndNum = 0, nValue = 0, dValue = 0, srcNdMatrixStride = 0, srcDValue = 0;
  uint32_t dstNzC0Stride = 0, dstNzNStride = 0, dstNzMatrixStride = 0;

  Nd2NzParams() = default;
  Nd2NzParams(uint32_t matrices, uint32_t n, uint32_t d, uint32_t srcMatrix, uint32_t srcRow, uint32_t dstC0,
              uint32_t dstRow, uint32_t dstMatrix)
      : ndNum(matrices),
        nValue(n),
        dValue(d),
        srcNdMatrixStride(srcMatrix),
        srcDValue(srcRow),
        dstNzC0Stride(dstC0),
        dstNzNStride(dstRow),
        dstNzMatrixStride(dstMatrix) {}
};

}  // namespace AscendC

namespace twin {

// The units are in bytes. `most` is what the vendor's fields hold.
template <typename Params>
inline Bursts BurstsOf(const Call& call, const Params& p, int64_t most, uint64_t lengthUnit,
                       uint64_t sourceUnit, uint64_t targetUnit) {
  RequireRange(call, "blockLen", p.blockLen, 0, most);
  RequireRange(call, "srcStride", p.srcStride, 0, most);
  RequireRange(call, "dstStride", p.dstStride, 0, most);
  return {p.blockCount, p.blockLen * lengthUnit, p.srcStride * sourceUnit, p.dstStride * targetUnit};
}

// Unlike DataCopyPad, DataCopy needs whole elements in global memory too.
inline void CopyElements(const Call& call, const View& target, const View& source, const Bursts& bursts) {
  if ((target.address | source.address) % SizeOf(target.type))
    Refuse(call, "not aligned: an address lies inside an element");
  Copy(call, target, source, bursts);
}

}  // namespace twin

namespace AscendC {

template <typename T>
inline void DataCopy(const twin::Tensor<T>& dst, const twin::Tensor<T>& src,
                     const DataCopyParams& repeatParams) {
  const twin::Call call("DataCopy");
  twin::CopyElements(call, dst.TwinView(), src.TwinView(),
                     twin::BurstsOf(call, repeatParams, UINT16_MAX, 32, 32, 32));
}

template <typename T>
inline void DataCopy(const twin::Tensor<T>& dst, const twin::Tensor<T>& src, const uint32_t count) {
  const twin::Call call("DataCopy");
  const uint64_t bytes = uint64_t{count} * sizeof(T);
  if (bytes % 32)
    twin::Refuse(call, "%lu bytes are not whole blocks of 32, and the device would drop the rest", bytes);
  twin::CopyElements(call, dst.TwinView(), src.TwinView(), {1, bytes, 0, 0});
}

template <typename T>
inline void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& p) {
  twin::CopyNdToNz("DataCopy", dst.TwinView(), src.TwinView(),
                   {p.ndNum, p.nValue, p.dValue, p.srcNdMatrixStride, p.srcDValue, p.dstNzC0Stride,
                    p.dstNzNStride, p.dstNzMatrixStride});
}

template <typename T>
inline void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src,
                        const DataCopyExtParams& dataCopyParams, const DataCopyPadExtParams<T>& padParams) {
  constexpr uint64_t kSize = sizeof(T);
  twin::Padding padding{padParams.isPad, padParams.leftPadding * kSize, padParams.rightPadding * kSize, 0};
  std::memcpy(&padding.value, &padParams.paddingValue, kSize);
  const twin::Call call("DataCopyPad");
  twin::Copy(call, dst.TwinView(), src.TwinView(), twin::BurstsOf(call, dataCopyParams, UINT32_MAX, 1, 1, 32),
             &padding);
}

template <typename T>
inline void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
                        const DataCopyExtParams& dataCopyParams) {
  const twin::Call call("DataCopyPad");
  twin::Copy(call, dst.TwinView(), src.TwinView(),
             twin::BurstsOf(call, dataCopyParams, UINT32_MAX, 1, 32, 1));
}

template <typename T, TPosition pos = TPosition::VECIN>
inline void SetPadValue(T paddingValue) {
  uint64_t bits = 0;
  std::memcpy(&bits, &paddingValue, sizeof(T));
  twin::SetPadding(bits);
}

}  // namespace AscendC
