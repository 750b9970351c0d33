// What a kernel asks of the twin. The AscendC headers only translate their calls into these.
#pragma once

#include <cstdint>

#include "twin/numbers.h"

#pragma GCC visibility push(default)
namespace twin {

enum class Pipe : uint8_t { kS, kV, kM, kMte1, kMte2, kMte3, kFix, kAll };
enum class Space : uint8_t { kGm, kUb, kL1, kL0A, kL0B, kL0C, kNone };

// An API call: its name, and the place in the kernel's code that a report turns into a source line.
struct Call {
  __attribute__((noinline)) Call(const char* name);
  Call(const char* name, const void* site) : name(name), site(site) {}

  const char* name;
  const void* site;
};

// An address, and the buffer or tensor that it must stay in. Global addresses are host pointers.
struct View {
  Space space = Space::kNone;
  DType type = DType::kUint8;
  uint64_t address = 0;
  uint64_t begin = 0;
  uint64_t end = 0;
};

// Stops the launch with a report.
[[noreturn]] void Refuse(const Call& call, const char* format, ...) __attribute__((format(printf, 2, 3)));
void RequireRange(const Call& call, const char* parameter, int64_t value, int64_t least, int64_t most);

// The core that is running.
bool OnCube();
int64_t BlockIndex();
int64_t BlockCount();
int64_t SubBlockIndex();
int64_t SubBlockCount();
uint64_t TilingKey();
uint8_t* UserWorkspace();
void InitialiseCore();
void LoadTiling(const Call& call, const void* address, uint64_t bytes, void* tiling);

// Memory and the scalar unit.
View LocalView(const Call& call, Space space, DType type, uint64_t address, uint64_t bytes);
View GlobalView(const void* address, DType type);
uint64_t HostAddress(const Call& call, const View& view);
void ScalarLoad(const Call& call, const View& source, void* value);
void ScalarStore(const Call& call, const View& target, const void* value);
// Writes back and forgets one line of the scalar unit's cache, or with no `line` all of it.
void RefreshScalarCache(const Call& call, const View* line);

// Synchronisation.
void SetEvent(const Call& call, Pipe from, Pipe to, int32_t id);
void WaitEvent(const Call& call, Pipe from, Pipe to, int32_t id);
void Barrier(const Call& call, Pipe pipe);
void SetCrossCore(const Call& call, int mode, Pipe pipe, int id);
void WaitCrossCore(const Call& call, Pipe pipe, int id);
void SyncAllCores(const Call& call, bool vectorOnly);

// The vector unit.
enum class VectorOp : uint8_t {
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kMulAddDst,
  kFusedMulAdd,
  kShiftRight,
  kExp,
  kLn,
  kAbs,
  kSqrt,
  kRsqrt,
  kReciprocal,
  kFill
};
enum class Rounding : uint8_t { kNone, kRint, kFloor, kCeil, kRound, kTrunc, kOdd };

// Strides are in blocks of 32 bytes.
struct Operand {
  View view;
  uint32_t blockStride = 1;
  uint32_t repeatStride = 8;
};

// Which elements take part: the first `count`, or in each repeat the first `count` or those in `bits`.
struct Extent {
  enum Form : uint8_t { kCount, kPrefix, kBits } form;
  int64_t count;
  int64_t repeats;
  uint64_t bits[2];
  // Whether the build has promised that no repeat reads what an earlier one wrote.
  bool independent = false;

  static Extent Count(int64_t count) { return {kCount, count, 0, {}}; }
  static Extent Mask(uint64_t lanes, int64_t repeats) {
    return {kPrefix, static_cast<int64_t>(lanes), repeats, {}};
  }
  static Extent Mask(const uint64_t* bits, int64_t repeats) {
    return {kBits, 0, repeats, {bits[0], bits[1]}};
  }
};

// Where `b` is null, `scalar` stands in for it. A fill has no `a`.
void Elementwise(const Call& call, VectorOp op, const Extent& extent, const Operand& target, const Operand* a,
                 const Operand* b, double scalar);
void Convert(const Call& call, Rounding rounding, const Extent& extent, const Operand& target,
             const Operand& source);
void Broadcast(const Call& call, const Operand& target, const View& source, uint32_t repeats);
// The sum or maximum of each block, or of each repeat. The target's stride counts one repeat's results.
void Reduce(const Call& call, VectorOp op, bool perBlock, const Extent& extent, const View& target,
            int64_t targetStride, const Operand& source);

// Packs every `period`-th of `count` elements, starting with element `first`. Returns how many that is.
uint64_t PackEvery(const Call& call, const View& target, const View& source, uint32_t count, uint32_t first,
                   uint32_t period);

// The transfer engines. Gaps and padding are in bytes.
struct Bursts {
  uint32_t count;
  uint64_t bytes;
  uint64_t sourceGap;
  uint64_t targetGap;
};
struct Padding {
  bool given;
  uint64_t left;
  uint64_t right;
  uint64_t value;
};
// Strides as in Nd2NzParams.
struct NdToNz {
  uint32_t matrices, rows, columns;
  uint64_t sourceMatrixStride, sourceRowStride;
  uint32_t targetColumnStride, targetRowStride, targetMatrixStride;
};
// Bursts on the UB's side start on a block.
void Copy(const Call& call, const View& target, const View& source, const Bursts& bursts,
          const Padding* padding = nullptr);
void CopyNdToNz(const Call& call, const View& target, const View& source, const NdToNz& shape);
void FillL1(const Call& call, const View& target, const Bursts& bursts, const void* value);

// The cube. Strides count fractals.
struct Fractals {
  uint32_t first, count, sourceStride, targetGap;
  bool transpose;
};
// m x k fractals of a matrix in L1. Those along m touch there, and in the target too unless it is transposed.
struct Tile2D {
  uint32_t firstM, firstK, m, k;
  int64_t sourceStride;
  uint32_t targetStride;
  bool transpose;
};
struct Drain {
  uint32_t m, n, sourceStride;
  uint64_t targetStride;  // in bytes, between rows, or between columns of fractals
  bool rowMajor;
  bool relu;
};
void LoadFractals(const Call& call, const View& target, const View& source, const Fractals& fractals);
void LoadTile(const Call& call, const View& target, const View& source, const Tile2D& tile);
// Transposes squares of 32 x 32 bytes, each two fractals. `first` and `sourceStride` count squares.
void LoadSquares(const Call& call, const View& target, const View& source, const Fractals& squares,
                 uint32_t halvesGap);
void MultiplyAccumulate(const Call& call, const View& sum, const View& a, const View& b, uint32_t m,
                        uint32_t n, uint32_t k, bool fromZero);
void DrainSum(const Call& call, const View& target, const View& sum, const Drain& drain);
// The first half of the rows goes to the UB of the first vector core, and the rest to the second's.
void ShareSum(const Call& call, const View& target, const View& sum, const Drain& drain);

}  // namespace twin
#pragma GCC visibility pop
