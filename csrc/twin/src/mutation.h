// Takes synchronisation out of a compiled kernel at run time, to show that the checks notice. A site is one
// inlined call. tests/mutation/mutants.py is the other side.
#pragma once

#include "twin/units.h"

namespace twin::mutation {

enum class Fate {
  kKept,
  kDropped,
  // A wait takes its flag, and orders nothing: as if it and the matching set were both gone.
  kIdle
};

// Every synchronisation call asks first.
Fate FateOf(const Call& call);
// A mutant stops at its first report, which names no lines: resolving them takes longer than the launch.
bool Active();

}  // namespace twin::mutation
