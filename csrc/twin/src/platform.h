#pragma once

#include <optional>

#include "chip.h"

namespace fe {

class PlatFormInfos {
 public:
  const twin::Chip& chip;
};

}  // namespace fe

namespace twin {

// Set while this thread models a part by name, so that tiling sees that part's cores.
inline thread_local std::optional<Chip> modelledChip;

inline const Chip& ChipOf(int architecture) {
  if (modelledChip && modelledChip->architecture == architecture) return *modelledChip;
  return architecture == kA5.architecture ? kA5 : kA3;
}

}  // namespace twin
