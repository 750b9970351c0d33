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
// The way back from an address that HostAddress gave.
View ViewAt(const Call& call, uint64_t hostAddress, DType type);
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
  kFill,
  kRelu,
  kLeakyRelu,
  kAddRelu,
  kSubRelu,
  kAnd,
  kOr,
  kNot,
  kShiftLeft,
  kCopy
};
enum class Rounding : uint8_t { kNone, kRint, kFloor, kCeil, kRound, kTrunc, kOdd };
enum class Comparison : uint8_t { kLess, kGreater, kEqual, kAtMost, kAtLeast, kUnequal };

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
  // Without this, the mask that the core holds takes the place of `count` and `bits`.
  bool setsMask = true;
  // Whether the build has promised that no repeat reads what an earlier one wrote.
  bool independent = false;

  static Extent Count(int64_t count, bool setsMask = true) { return {kCount, count, 1, {}, setsMask}; }
  static Extent Mask(uint64_t lanes, int64_t repeats, bool setsMask = true) {
    return {kPrefix, static_cast<int64_t>(lanes), repeats, {}, setsMask};
  }
  static Extent Mask(const uint64_t* bits, int64_t repeats, bool setsMask = true) {
    return {kBits, 0, repeats, {bits[0], bits[1]}, setsMask};
  }
};

// In counter mode, the mask is a number of elements, from which the repeats follow.
void SetCounterMode(const Call& call, bool on);
void SetMask(const Call& call, uint64_t high, uint64_t low);
void SetMaskLength(const Call& call, int64_t lanes, uint32_t elementBytes);
// The factor of casts from int32_t to half.
void SetCastScale(const Call& call, float scale);

// Where `b` is null, `scalar` stands in for it. A fill has no `a`.
void Elementwise(const Call& call, VectorOp op, const Extent& extent, const Operand& target, const Operand* a,
                 const Operand* b, double scalar);
void Convert(const Call& call, Rounding rounding, const Extent& extent, const Operand& target,
             const Operand& source);
void Broadcast(const Call& call, const Operand& target, const View& source, uint32_t repeats);
// `first`, `first` + 1, and so on.
void Enumerate(const Call& call, const View& target, double first, int64_t count);
void CopyRepeats(const Call& call, const Extent& extent, const Operand& target, const Operand& source);

enum class Group : uint8_t { kPair, kBlock, kRepeat };
enum class Results : uint8_t { kValueIndex, kIndexValue, kValue, kIndex };
// The sum, maximum or minimum of each group. The target's stride counts one repeat's results.
void Reduce(const Call& call, VectorOp op, Group group, Results results, const Extent& extent,
            const View& target, int64_t targetStride, const Operand& source);
// The same over all repeats.
void ReduceAll(const Call& call, VectorOp op, bool withIndex, const Extent& extent, const View& target,
               const Operand& source, const View& scratch);
// The last sum over a count.
double LastSum(const Call& call, DType type);

// Writes a bit for each lane, to `target` or else to the core's register. Without `b`, `scalar` stands in.
void Compare(const Call& call, Comparison comparison, const Extent& extent, const View* target,
             const Operand& a, const Operand* b, double scalar);
void StoreComparison(const Call& call, const View& target);
enum class Selection : uint8_t { kSameBits, kScalar, kTensor };
// Takes `a` where a bit is set. Without `b`, `scalar` stands in.
void Select(const Call& call, Selection selection, const Extent& extent, const Operand& target,
            const View& bits, const Operand& a, const Operand* b, double scalar);

// Which elements of a repeat are kept: those whose bit is set, or with no `bits` each `period`-th from
// `first`.
struct Pattern {
  const View* bits;
  uint32_t repeatStride, first, period;
};
// Each repeat has `count` elements. Returns how many are kept.
uint64_t Pack(const Call& call, const View& target, const Operand& source, const Pattern& pattern,
              int64_t count, int64_t repeats);
// Offsets are in bytes.
void Gather(const Call& call, const Extent& extent, const Operand& target, const View& source,
            const View& offsets, uint32_t base);
void GatherBlocks(const Call& call, const Operand& target, const View& source, const View& offsets,
                  int64_t repeats);

void TransposeSquare(const Call& call, const View& target, const View& source);
// From [n, c, hw] to [n, hw, c], or back.
void MoveChannels(const Call& call, const View& target, const View& source, const View& scratch, uint32_t n,
                  uint32_t c, uint64_t hw, bool toLast);
// As TransDataTo5HDParams.
struct BlockLists {
  View targets[16], sources[16];
  bool targetHighHalf, sourceHighHalf;
  uint32_t repeats, targetStride, sourceStride;
};
void TransposeBlocks(const Call& call, const BlockLists& lists);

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
// What DataCopyPad pads with, where its parameters give no value.
void SetPadding(uint64_t value);
// From now on, copies to global memory combine with what is there, until PlainCopies.
void AtomicCopies(const Call& call, VectorOp op, DType type);
void PlainCopies();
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
// `rows` x `columns` elements of a matrix in L1, which has the rows of the left or the right feature map.
struct Window {
  bool right;
  uint32_t allColumns, firstRow, firstColumn, rows, columns;
  bool transpose;
};
// The values of the parameter unitFlag.
enum class UnitFlag : uint8_t { kOff = 0, kKeep = 2, kFlip = 3 };
struct Drain {
  uint32_t m, n, sourceStride;
  uint64_t targetStride;  // in bytes, between rows, or between columns of fractals
  bool rowMajor;
  bool relu;
  uint32_t unitFlag = 0;
};
void LoadFractals(const Call& call, const View& target, const View& source, const Fractals& fractals);
void LoadTile(const Call& call, const View& target, const View& source, const Tile2D& tile);
// Transposes squares of 32 x 32 bytes, each two fractals. `first` and `sourceStride` count squares.
void LoadSquares(const Call& call, const View& target, const View& source, const Fractals& squares,
                 uint32_t halvesGap);
void SetFeatureMap(const Call& call, bool right, uint32_t height, uint32_t width);
void LoadWindow(const Call& call, const View& target, const View& source, const Window& window);
void SetHf32(const Call& call, bool enabled);
void SetProductOrder(bool rowMajor);
void MultiplyAccumulate(const Call& call, const View& sum, const View& a, const View& b, uint32_t m,
                        uint32_t n, uint32_t k, bool fromZero, uint32_t unitFlag);
void DrainSum(const Call& call, const View& target, const View& sum, const Drain& drain);
// The first half of the rows goes to the UB of the first vector core, and the rest to the second's.
void ShareSum(const Call& call, const View& target, const View& sum, const Drain& drain);

// Debugging. The first two may also be called outside a kernel.
void Print(const char* format, ...);
void FailAssertion(const Call& call, const char* condition, const char* format, ...);
void Dump(const Call& call, const View& view, uint32_t label, uint32_t count);

}  // namespace twin
#pragma GCC visibility pop
