#pragma once

#include "ascendc/tensor.h"

// The twin runs the first three.
enum QuantMode_t { NoQuant, F322F16, F322BF16, DEQF16, VDEQF16, QF322B8_PRE, VQF322B8_PRE, REQ8, VREQ8 };

namespace AscendC {

struct LoadData2DParams {
  uint32_t startIndex = 0;
  uint32_t repeatTimes = 0;
  uint32_t srcStride = 0;
  uint32_t sid = 0;
  uint32_t dstGap = 0;
  bool ifTranspose = false;
  uint32_t addrMode = 0;

  LoadData2DParams() = default;
  LoadData2DParams(uint32_t start, uint32_t repeats, uint32_t stride, uint32_t sidIn, uint32_t gap,
                   bool transpose, uint32_t mode)
      : startIndex(start),
        repeatTimes(repeats),
        srcStride(stride),
        sid(sidIn),
        dstGap(gap),
        ifTranspose(transpose),
        addrMode(mode) {}
};

struct LoadData2dTransposeParams {
  uint32_t startIndex = 0;
  uint32_t repeatTimes = 0;
  uint32_t srcStride = 0, dstGap = 0, dstFracGap = 0;

  LoadData2dTransposeParams() = default;
  LoadData2dTransposeParams(uint32_t start, uint32_t repeats, uint32_t stride, uint32_t gap, uint32_t fracGap)
      : startIndex(start), repeatTimes(repeats), srcStride(stride), dstGap(gap), dstFracGap(fracGap) {}
};

// In L1, lengths and gaps are in blocks of 32 bytes.
template <typename T>
struct InitConstValueParams {
  uint32_t repeatTimes = 0, blockNum = 0, dstGap = 0;
  T initValue = 0;

  InitConstValueParams() = default;
  InitConstValueParams(uint32_t repeats, uint32_t blocks, uint32_t gap, T value)
      : repeatTimes(repeats), blockNum(blocks), dstGap(gap), initValue(value) {}
};

struct MmadParams {
  uint32_t m = 0, n = 0, k = 0;
  uint32_t unitFlag = 0;
  bool cmatrixSource = false;
  bool cmatrixInitVal = true;
  bool kDirectionAlign = false;
  bool isBias = false;  // the older way to add to what L0C holds

  MmadParams() = default;
  MmadParams(uint32_t mIn, uint32_t nIn, uint32_t kIn, uint32_t flag, bool fromBias, bool fromZero)
      : m(mIn), n(nIn), k(kIn), unitFlag(flag), cmatrixSource(fromBias), cmatrixInitVal(fromZero) {}
};

enum class CO2Layout : uint8_t { NZ, ROW_MAJOR };

struct FixpipeConfig {
  CO2Layout format;
#if __NPU_ARCH__ == 3510
  bool isToUB = false;
#endif
};
inline constexpr FixpipeConfig CFG_NZ{CO2Layout::NZ};
inline constexpr FixpipeConfig CFG_ROW_MAJOR{CO2Layout::ROW_MAJOR};

struct FixpipeParamsV220 {
  uint32_t nSize = 0, mSize = 0, srcStride = 0;
  uint32_t dstStride = 0;
  bool reluEn = false;
  QuantMode_t quantPre = NoQuant;
  uint64_t deqScalar = 0;
  uint32_t ndNum = 1, srcNdStride = 0, dstNdStride = 0;
  uint32_t unitFlag = 0;
  bool isChannelSplit = false;

  FixpipeParamsV220() = default;
  FixpipeParamsV220(uint32_t n, uint32_t m, uint32_t src, uint32_t dst, bool relu)
      : nSize(n), mSize(m), srcStride(src), dstStride(dst), reluEn(relu) {}
  FixpipeParamsV220(uint32_t n, uint32_t m, uint32_t src, uint32_t dst, bool relu, QuantMode_t quant,
                    int64_t deq, uint32_t matrices, uint32_t srcMatrix, uint32_t dstMatrix, uint32_t flag,
                    bool split = false)
      : nSize(n),
        mSize(m),
        srcStride(src),
        dstStride(dst),
        reluEn(relu),
        quantPre(quant),
        deqScalar(deq),
        ndNum(matrices),
        srcNdStride(srcMatrix),
        dstNdStride(dstMatrix),
        unitFlag(flag),
        isChannelSplit(split) {}
};

template <typename T>
inline void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& p) {
  const twin::Call call("LoadData");
  twin::RequireRange(call, "addrMode", p.addrMode, 0, 0);
  twin::LoadFractals(call, dst.TwinView(), src.TwinView(),
                     {p.startIndex, p.repeatTimes, p.srcStride, p.dstGap, p.ifTranspose});
}

template <typename T>
inline void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                                  const LoadData2dTransposeParams& p) {
  twin::LoadSquares("LoadDataWithTranspose", dst.TwinView(), src.TwinView(),
                    {p.startIndex, p.repeatTimes, p.srcStride, p.dstGap, true}, p.dstFracGap);
}

template <typename T>
inline void Fill(const LocalTensor<T>& dst, const InitConstValueParams<T>& p) {
  twin::FillL1("Fill", dst.TwinView(), {p.repeatTimes, p.blockNum * uint64_t{32}, 0, p.dstGap * uint64_t{32}},
               &p.initValue);
}

// The older name.
template <typename T>
inline void InitConstValue(const LocalTensor<T>& dst, const InitConstValueParams<T>& p) {
  Fill(dst, p);
}

template <typename T, typename U, typename S>
inline void Mmad(const LocalTensor<T>& dst, const LocalTensor<U>& fm, const LocalTensor<S>& filter,
                 const MmadParams& p) {
  const twin::Call call("Mmad");
  if (p.cmatrixSource || p.kDirectionAlign)
    twin::Refuse(call, "the twin runs neither cmatrixSource nor kDirectionAlign");
  twin::MultiplyAccumulate(call, dst.TwinView(), fm.TwinView(), filter.TwinView(), p.m, p.n, p.k,
                           p.cmatrixInitVal && !p.isBias, p.unitFlag);
}

enum class HF32Mode { ENABLE, DISABLE };

inline void SetHF32Mode(bool hf32Mode) { twin::SetHf32("SetHF32Mode", hf32Mode); }
inline void SetHF32Mode(HF32Mode mode) { SetHF32Mode(mode == HF32Mode::ENABLE); }

inline void SetMMRowMajor() { twin::SetProductOrder(true); }
inline void SetMMColumnMajor() { twin::SetProductOrder(false); }
inline void SetMMLayoutTransform(bool mmLayoutMode) { twin::SetProductOrder(mmLayoutMode); }

template <typename T, typename U, const FixpipeConfig& config = CFG_ROW_MAJOR>
inline void Fixpipe(const twin::Tensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& p) {
  const twin::Call call("Fixpipe");
  constexpr twin::DType kType = twin::TypeOf<T>();
  constexpr QuantMode_t kMode = kType == twin::DType::kHalf       ? F322F16
                                : kType == twin::DType::kBFloat16 ? F322BF16
                                                                  : NoQuant;
  if (p.isChannelSplit) twin::Refuse(call, "the twin does not run isChannelSplit");
  if (p.quantPre != kMode) twin::Refuse(call, "quantPre does not give %s", twin::NameOf(kType));
  constexpr bool kRowMajor = config.format == CO2Layout::ROW_MAJOR;
  if (kRowMajor && p.ndNum != 1) twin::Refuse(call, "the twin runs only an ndNum of 1");
  // A5 takes these parameters too, but hands the stride unchanged to an instruction that counts elements.
  const uint64_t stride = uint64_t{p.dstStride} * (kRowMajor || __NPU_ARCH__ == 3510 ? sizeof(T) : 32);
  twin::DrainSum(call, dst.TwinView(), src.TwinView(),
                 {p.mSize, p.nSize, p.srcStride, stride, kRowMajor, p.reluEn, p.unitFlag});
}

// Code for both chips may name it, but only A5 loads with it.
struct LoadData2DParamsV2 {
  uint32_t mStartPosition = 0, kStartPosition = 0;
  uint32_t mStep = 0, kStep = 0;
  int32_t srcStride = 0;
  uint32_t dstStride = 0;
  bool ifTranspose = false;
  uint32_t sid = 0;

  LoadData2DParamsV2() = default;
  LoadData2DParamsV2(uint32_t mStart, uint32_t kStart, uint32_t m, uint32_t k, int32_t src, uint32_t dst,
                     bool transpose, uint32_t sidIn)
      : mStartPosition(mStart),
        kStartPosition(kStart),
        mStep(m),
        kStep(k),
        srcStride(src),
        dstStride(dst),
        ifTranspose(transpose),
        sid(sidIn) {}
};

#if __NPU_ARCH__ == 3510
template <typename T>
inline void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParamsV2& p) {
  twin::LoadTile(
      "LoadData", dst.TwinView(), src.TwinView(),
      {p.mStartPosition, p.kStartPosition, p.mStep, p.kStep, p.srcStride, p.dstStride, p.ifTranspose});
}

template <CO2Layout format = CO2Layout::ROW_MAJOR>
struct FixpipeParamsArch3510 {
  uint32_t nSize = 0, mSize = 0, srcStride = 0;
  uint32_t dstStride = 0;
  uint32_t dualDstCtl = 0;
  uint32_t unitFlag = 0;

  FixpipeParamsArch3510() = default;
  FixpipeParamsArch3510(uint32_t n, uint32_t m, uint32_t src, uint32_t dst)
      : nSize(n), mSize(m), srcStride(src), dstStride(dst) {}
};

template <typename T, typename U, const FixpipeConfig& config>
inline void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src,
                    const FixpipeParamsArch3510<config.format>& p) {
  const twin::Call call("Fixpipe");
  if (config.format != CO2Layout::ROW_MAJOR || !config.isToUB || p.dualDstCtl != 1)
    twin::Refuse(call, "the twin runs these parameters only with ROW_MAJOR, isToUB and dualDstCtl = 1");
  twin::ShareSum(call, dst.TwinView(), src.TwinView(),
                 {p.mSize, p.nSize, p.srcStride, uint64_t{p.dstStride} * sizeof(T), true, false, p.unitFlag});
}
#endif

}  // namespace AscendC
