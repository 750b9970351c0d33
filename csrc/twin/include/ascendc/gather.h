// Elements, or blocks, from offsets that a tensor holds. The offsets are in bytes.
#pragma once

#include "ascendc/tensor.h"

namespace AscendC {

struct GatherRepeatParams {
  GatherRepeatParams() = default;
  GatherRepeatParams(uint32_t dstBlk, uint32_t dstRep) : dstBlkStride(dstBlk), dstRepStride(dstRep) {}

  uint32_t dstBlkStride = 1, dstRepStride = 8;
};

template <typename T>
inline void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                   const LocalTensor<uint32_t>& srcOffset, const uint32_t srcBaseAddr, const uint32_t count) {
  twin::Gather("Gather", twin::Extent::Count(count), {dst.TwinView()}, src.TwinView(), srcOffset.TwinView(),
               srcBaseAddr);
}

template <typename T, typename Mask>
inline void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                   const LocalTensor<uint32_t>& srcOffset, const uint32_t srcBaseAddr, Mask mask,
                   int64_t repeatTime, const uint32_t dstRepStride) {
  twin::Gather("Gather", twin::Extent::Mask(mask, repeatTime), {dst.TwinView(), 1, dstRepStride},
               src.TwinView(), srcOffset.TwinView(), srcBaseAddr);
}

template <typename T>
inline void Gatherb(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& offset,
                    int64_t repeatTime, const GatherRepeatParams& p) {
  twin::GatherBlocks("Gatherb", {dst.TwinView(), p.dstBlkStride ? p.dstBlkStride : 1, p.dstRepStride},
                     src.TwinView(), offset.TwinView(), repeatTime);
}

}  // namespace AscendC
