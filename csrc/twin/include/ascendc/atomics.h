// Modes in which a copy to global memory combines its elements with those that are there.
#pragma once

#include "twin/units.h"

namespace AscendC {

template <typename T>
inline void SetAtomicAdd() {
  twin::AtomicCopies("SetAtomicAdd", twin::VectorOp::kAdd, twin::TypeOf<T>());
}

template <typename T>
inline void SetAtomicMax() {
  twin::AtomicCopies("SetAtomicMax", twin::VectorOp::kMax, twin::TypeOf<T>());
}

template <typename T>
inline void SetAtomicMin() {
  twin::AtomicCopies("SetAtomicMin", twin::VectorOp::kMin, twin::TypeOf<T>());
}

inline void DisableDmaAtomic() { twin::PlainCopies(); }

}  // namespace AscendC
