// The attention residual's sizes and options. Host and kernel both include this.
#pragma once

#include <cstdint>

namespace k3 {

struct ResidualArguments {
  // The width is a multiple of kWidthUnit. The entries are those of the bank, and the running sum.
  static constexpr uint32_t kWidthUnit = 256, kMaxWidth = 7168, kMaxEntries = 16;

  uint32_t tokens;
  float epsilon;
  float outEpsilon;
  uint16_t width;
  uint8_t bankEntries;
  uint8_t blocks;      // how many of them take part
  int8_t writeIndex;   // the one that the new sum is copied to, or -1
  uint8_t addends;     // 0, 1 or 2
  uint8_t normalizes;  // whether the mix goes through a second norm
};

}  // namespace k3
