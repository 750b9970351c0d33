// A vector function of A5 while it runs: the buffers that it was given, and its instructions so far.
#pragma once

#include <array>
#include <vector>

#include "twin/registers.h"

namespace twin {

struct RegisterStep {
  enum Kind : uint8_t { kCompute, kLoad, kStore, kBarrier };

  Call call;
  Kind kind;
  DType type;         // of a cast, the one that is not float
  uint8_t registers;  // that it writes, or stores
  // The steps whose results it reads, or 0.
  std::array<uint32_t, 4> sources;
  // Of an access to strided blocks, the most that need the same bank. Otherwise 0.
  uint8_t bankDepth = 0;
};

struct Function {
  // The function that this core is in. There must be one.
  static Function& Running(const Call& call);

  // The step that wrote a register or a mask. There must be one, but a constant mask takes no step.
  uint32_t Source(const Call& call, const Origin& origin) const;
  Origin Append(const RegisterStep& step) {
    steps.push_back(step);
    return {number, static_cast<uint32_t>(steps.size())};
  }
  const RegisterStep& Step(uint32_t step) const { return steps[step - 1]; }

  bool running = false;
  uint32_t number = 0;
  std::vector<View> buffers;
  // The buffer of each load and store in the code.
  std::vector<std::pair<const void*, View>> homes;
  std::vector<RegisterStep> steps;
  // By whether the earlier and the later access store, the last barrier between two such.
  uint32_t barriers[2][2] = {};
};

}  // namespace twin
