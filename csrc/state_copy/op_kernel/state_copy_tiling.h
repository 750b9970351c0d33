#pragma once

#include <cstdint>

namespace k3 {

constexpr uint32_t kStateCopyTileBytes = 32 * 1024;

// Every layer has a tensor of this layout, at an offset of its own in one operand. All counts in bytes.
struct LayerLayout {
  int64_t outerStride;  // by slot, or by request
  int64_t innerStride;  // by row of a conv state, or by column
  int64_t lastOffset;   // from which the tensor still ends inside the operand
};

struct StateCopyTiling {
  LayerLayout conv, state, table;
  int64_t layers;
  int64_t slots;
  int64_t nullSlot;
  int64_t convRows;
  int64_t convRowBytes;
  int64_t stripBytes;  // of each row of a conv state, in one tile
  int64_t stateBytes;
  int64_t tableRows;
  int64_t columns;
  int64_t requests;
  int64_t blockSize;
  int32_t requestsAreInt64;
  int32_t inPlace;
};

}  // namespace k3
