// What a vector function asks of the twin. ascendc/registers.h only translates its calls into these.
#pragma once

#include <initializer_list>

#include "twin/units.h"

#pragma GCC visibility push(default)
namespace twin {

// The vector function that last wrote a register, and the step in it. Both count from 1.
struct Origin {
  uint32_t function = 0;
  uint32_t step = 0;
};

struct Register {
  alignas(16) uint8_t bytes[256];
  Origin origin;
};

// A bit for each byte of a register. An element takes part if that of its first byte is set.
struct Mask {
  uint64_t bits[4];
  Origin origin;
};

// The function may touch the buffers that `pointers` lie in.
void BeginFunction(const Call& call, std::initializer_list<const void*> pointers);
void EndFunction(const Call& call);

enum class Accesses : uint8_t { kLoads, kStores, kBoth };
// Within a vector function, the `later` accesses wait for the `earlier` ones.
void Barrier(const Call& call, Accesses earlier, Accesses later);
// Whether each cast's own SatMode counts, and not the core's.
void LetCastsSaturate(const Call& call, bool lets);

// How the UB's elements lie in registers.
enum class Layout : uint8_t {
  kDense,
  kOne,  // a load repeats it in every lane, and a store takes the first
  kOnePerBlock,
  kLowHalves,  // of lanes of 32 bits
  kLowBytes,
  kAlternating,  // between two registers
  kOneHalf,      // as kOne, in lanes of 16 bits
  kOneBlock      // a load repeats it in every block
};
void LoadRegister(const Call& call, Layout layout, DType type, const void* address, Register& first,
                  Register* second);
void StoreRegister(const Call& call, Layout layout, DType type, void* address, const Register& first,
                   const Register* second, const Mask& mask);

// Eight blocks whose starts are `stride` blocks apart.
void LoadBlocks(const Call& call, DType type, const void* address, uint32_t stride, Register& target,
                const Mask& mask);
void StoreBlocks(const Call& call, DType type, void* address, uint32_t stride, const Register& source,
                 const Mask& mask);
void LoadMask(const Call& call, const void* address, Mask& mask);

Mask FirstLanes(const Call& call, DType type, uint32_t count);
// Lanes outside the mask become zero. Where `b` is null, `scalar` stands in for it. A fill has no `a`.
void Elementwise(const Call& call, VectorOp op, DType type, Register& target, const Register* a,
                 const Register* b, double scalar, const Mask* mask);
void Compare(const Call& call, Comparison comparison, DType type, Mask& target, const Register& a,
             const Register* b, double scalar, const Mask& mask);
void Select(const Call& call, DType type, Register& target, const Register& a, const Register& b,
            const Mask& mask);
// The narrower type lies at the low end of each lane of 32 bits, or with `high` at the other.
void Convert(const Call& call, Rounding rounding, bool saturates, DType to, DType from, Register& target,
             const Register& source, const Mask& mask, bool high);
// Rounds to whole numbers of the same type.
void Truncate(const Call& call, Rounding rounding, DType type, Register& target, const Register& source,
              const Mask& mask);
// The result of each group goes to the first lanes. The index of a whole register's maximum or minimum
// follows it.
void Reduce(const Call& call, VectorOp op, Group group, DType type, Register& target, const Register& source,
            const Mask& mask);
// Counts up from `first`, or down to it.
void Enumerate(const Call& call, DType type, Register& target, double first, bool down);
// Takes lanes from `a` and `b` in turn, or undoes that.
void Shuffle(const Call& call, bool interleaves, DType type, Register& first, Register& second,
             const Register& a, const Register& b);

}  // namespace twin
#pragma GCC visibility pop
