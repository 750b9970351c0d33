// What a core's special registers hold, from one instruction to those after it.
#pragma once

#include <array>
#include <optional>

#include "twin/units.h"

namespace twin {

struct Modes {
  struct Atomic {
    Call call;
    VectorOp op;
    DType type;
  };

  // The low word first. In counter mode, that word is a count.
  std::array<uint64_t, 2> mask = {UINT64_MAX, UINT64_MAX};
  // The call that began counter mode.
  std::optional<Call> counter;
  std::optional<Atomic> atomic;
  std::optional<float> castScale;
  std::optional<uint64_t> padding;
  std::optional<std::array<uint8_t, 16>> comparison;
  std::optional<float> lastSum;
};

}  // namespace twin
