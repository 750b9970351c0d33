// A3's LoadData for convolutions, in the one form that loads a plain matrix: a filter of 1 x 1 and no
// padding. It is how a float32 matrix gets from L1 to L0B.
#pragma once

#include "ascendc/cube.h"

namespace AscendC {

enum class FmatrixMode : uint8_t { FMATRIX_LEFT, FMATRIX_RIGHT };

struct IsResetLoad3dConfig {
  bool isSetFMatrix = true;
  bool isSetPadding = true;
};
inline constexpr IsResetLoad3dConfig IS_RESER_LOAD3D_DEFAULT_CONFIG;

template <typename T>
struct LoadData3DParamsV2 {
  LoadData3DParamsV2() = default;

  uint8_t padList[4] = {};
  uint32_t l1H = 0, l1W = 0, channelSize = 0;
  uint32_t kExtension = 0, mExtension = 0, kStartPt = 0, mStartPt = 0;
  uint32_t strideW = 1, strideH = 1, filterW = 1, filterH = 1, dilationFilterW = 1, dilationFilterH = 1;
  bool enTranspose = false, enSmallK = false;
  T padValue = 0;
  bool filterSizeW = false, filterSizeH = false, fMatrixCtrl = false;
};

inline void SetFmatrix(uint32_t l1H, uint32_t l1W, const uint8_t padList[4], const FmatrixMode& fmatrixMode) {
  const twin::Call call("SetFmatrix");
  if (padList[0] | padList[1] | padList[2] | padList[3]) twin::Refuse(call, "the twin runs no padList");
  twin::SetFeatureMap(call, fmatrixMode == FmatrixMode::FMATRIX_RIGHT, l1H, l1W);
}

template <typename T, const IsResetLoad3dConfig& defaultConfig = IS_RESER_LOAD3D_DEFAULT_CONFIG>
inline void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData3DParamsV2<T>& p) {
  const twin::Call call("LoadData");
  if (p.strideW != 1 || p.strideH != 1 || p.filterW != 1 || p.filterH != 1 || p.filterSizeW ||
      p.filterSizeH || p.enSmallK) {
    twin::Refuse(call, "the twin runs only a filter of 1 x 1 with strides of 1");
  }
  if constexpr (defaultConfig.isSetFMatrix) {
    if (p.l1H == 0 || p.l1W == 0) return;
    SetFmatrix(p.l1H, p.l1W, p.padList, FmatrixMode::FMATRIX_LEFT);
  }
  twin::LoadWindow(
      call, dst.TwinView(), src.TwinView(),
      {p.fMatrixCtrl, p.channelSize, p.mStartPt, p.kStartPt, p.mExtension, p.kExtension, p.enTranspose});
}

}  // namespace AscendC
