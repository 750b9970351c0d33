// Host code that the SiTU operators share. Each takes x as its first input, and starts with these attributes.
#pragma once

#include "common/host/operands.h"
#include "common/situ_arguments.h"

namespace k3 {

enum SituAttribute : size_t { kSituBeta, kSituLinearBeta, kSituActivateLeft, kSituAttributes };

// The fraction of degree 5 over 4 with the least relative error against tanh: 5.2e-5, near zero too, where
// a form with exponentials cancels. Multiplies `gain` by the clip's multiple.
inline SoftClip MakeSoftClip(double bound, float& gain) {
  const double square = bound * bound;
  gain *= static_cast<float>(6.2123361 * square);
  return {static_cast<float>(5 * bound), static_cast<float>(16.9826259 * square),
          static_cast<float>(-210.406161 * square * square), static_cast<float>(-5.0838387 * square),
          static_cast<float>(1 / (118.767255 * square))};
}

// Beyond these the fractions' eighth powers of the bounds would crowd out float32's range.
inline bool IsClipBound(float bound) { return bound >= 1.0f / 16 && bound <= 256; }

inline bool IsGateAndUp(const gert::Shape& x) {
  K3_REQUIRE(x.GetDimNum() == 2 && x.GetDim(1) % 2 == 0, "x: expected [rows, 2 * width]");
  return true;
}

// For an input of [rows, 2 * width], from the attributes beta and linear_beta.
inline bool ReadClips(SituArguments& situ, const gert::RuntimeAttrs& attributes, int64_t rows, int64_t width,
                      bool gateFirst) {
  const float beta = *attributes.GetFloat(kSituBeta), linearBeta = *attributes.GetFloat(kSituLinearBeta);
  K3_REQUIRE(IsClipBound(beta), "beta: got %f, expected 1/16 to 256", beta);
  K3_REQUIRE(linearBeta <= 0 || IsClipBound(linearBeta), "linear_beta: got %f, expected 0, or 1/16 to 256",
             linearBeta);
  situ = {rows, width, {}, {}, 1.0f, linearBeta > 0, gateFirst};
  situ.gate = MakeSoftClip(beta, situ.gain);
  if (situ.clipsUp) situ.up = MakeSoftClip(linearBeta, situ.gain);
  return true;
}

inline bool ReadSitu(SituArguments& situ, const gert::TilingContext& context) {
  const gert::Shape& x = context.GetInputShape(0)->GetStorageShape();
  if (!IsGateAndUp(x)) return false;
  const int64_t sizes[] = {x.GetDim(0), x.GetDim(1)};
  K3_REQUIRE(AreSizes(sizes, 2), "x: expected sizes from 1 to %ld", kMaxSize);
  const gert::RuntimeAttrs& attributes = *context.GetAttrs();
  return ReadClips(situ, attributes, sizes[0], sizes[1] / 2, *attributes.GetBool(kSituActivateLeft));
}

inline bool HasShape(const gert::TilingContext& context, size_t output, const gert::Shape& shape) {
  K3_REQUIRE(context.GetOutputShape(output)->GetStorageShape() == shape,
             "output %zu: its shape does not fit x", output);
  return true;
}

inline ge::graphStatus ShareRows(gert::TilingContext& context, int64_t rows) {
  const int64_t cores = platform_ascendc::PlatformAscendC(context.GetPlatformInfo()).GetCoreNumAiv();
  context.GetWorkspaceSizes(1)[0] = 0;
  return context.SetBlockDim(std::min(cores, rows));
}

}  // namespace k3
