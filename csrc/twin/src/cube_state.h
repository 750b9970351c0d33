// What a cube core keeps from one instruction to the next, besides its memories.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "twin/units.h"

namespace twin {

struct CubeState {
  // By fractal of L0C, the Mmad that set its unit flag.
  std::map<uint64_t, Call> unitFlags;
  std::optional<Call> enabledHf32;
  // Whether Mmad fills its sum row by row.
  bool rowMajor = false;
  // The rows of the left and of the right matrix in L1, from SetFmatrix.
  std::array<uint64_t, 2> featureMapRows{};
};

}  // namespace twin
