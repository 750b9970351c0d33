// What the kernel shares with each chip's steps.
#pragma once

#include "common/situ_tile.h"

namespace k3 {
namespace dequant_situ {

struct Addresses {
  GM_ADDR x;
  GM_ADDR weightScale;
  GM_ADDR activationScale;
  GM_ADDR bias;
  GM_ADDR counts;
  GM_ADDR y;
  GM_ADDR scale;
};

// A tile's part of a vector with a float for each row.
__aicore__ inline GmRows PerRow(GM_ADDR vector, const SituTile& tile) {
  return Dense(Global(vector)[tile.row * sizeof(float)], tile.rows * sizeof(float));
}

}  // namespace dequant_situ
}  // namespace k3
