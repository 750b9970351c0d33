// Copies between global memory, the UB and L1.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "elements.h"
#include "lanes.h"

namespace twin {
namespace {

uint64_t WholeBlocks(uint64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes; }

Pipe PipeOf(const Call& call, Space to, Space from) {
  const Chip& chip = Machine::Running().launch.chip;
  if (from == Space::kGm && (to == Space::kUb || to == Space::kL1)) return Pipe::kMte2;
  if (to == Space::kGm && (from == Space::kUb || (from == Space::kL1 && chip.l1ToGm))) return Pipe::kMte3;
  if (to == Space::kL1 && from == Space::kUb && chip.architecture == kA5.architecture) return Pipe::kMte3;
  if (to == Space::kUb && from == Space::kUb) return Pipe::kV;
  Refuse(call, "no path from %s to %s runs on %s here", NameOf(from), NameOf(to), chip.name);
}

// The cube core whose L1 this vector core writes. With one vector core for each, the vendor's header takes
// another way, through global memory and the Matmul API.
Core* CubeOfThisCore(const Call& call) {
  Machine& machine = Machine::Running();
  if (machine.launch.kernel.type != KERNEL_TYPE_MIX_AIC_1_2)
    Refuse(call, "no path: the UB reaches L1 directly only in a kernel of type MIX_AIC_1_2");
  const auto isMine = [&](const Core& core) { return core.cube && core.block == machine.Current().block; };
  return &*std::ranges::find_if(machine.cores, isMine);
}

// What lies around a burst in the UB: the given value, the burst's first element, or anything.
void Pad(uint8_t* burst, uint64_t bytes, uint64_t span, const Padding& padding, uint32_t size) {
  uint64_t value = padding.given ? padding.value : CurrentModes().padding.value_or(UINT64_MAX);
  if (padding.left == 0 && padding.right == 0) std::memcpy(&value, burst, size);
  for (uint64_t at = 0; at < padding.left; at += size) std::memcpy(burst + at, &value, size);
  for (uint64_t at = padding.left + bytes; at < span; at += size) std::memcpy(burst + at, &value, size);
}

void Combine(const Modes::Atomic& atomic, uint8_t* to, const uint8_t* from, uint64_t bytes) {
  for (uint64_t at = 0; at < bytes; at += SizeOf(atomic.type)) {
    const Exact a = Load(atomic.type, to + at), b = Load(atomic.type, from + at);
    if (atomic.op == VectorOp::kAdd && IsInteger(atomic.type)) {
      const int64_t wrapped = a + b;
      std::memcpy(to + at, &wrapped, SizeOf(atomic.type));
    } else {
      Store(atomic.type, to + at,
            atomic.op == VectorOp::kAdd   ? a + b
            : atomic.op == VectorOp::kMax ? Larger(a, b)
                                          : Smaller(a, b));
    }
  }
}

// Whether two of the blocks that ND to NZ writes meet. With a matrix stride of 0, the vendor lets matrices do
// so.
bool Collides(const NdToNz& shape, int64_t blocks, int64_t size) {
  const int64_t rowStride = shape.targetRowStride * kBlockBytes,
                matrices = shape.targetMatrixStride ? shape.matrices : 1;
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (int64_t column = matrix ? 1 - blocks : 1; column < blocks; ++column) {
      const int64_t apart =
          matrix * shape.targetMatrixStride * size + column * shape.targetColumnStride * kBlockBytes;
      if (apart % rowStride == 0 && std::abs(apart) / rowStride < shape.rows) return true;
    }
  }
  return false;
}

}  // namespace

void Copy(const Call& call, const View& target, const View& source, const Bursts& bursts,
          const Padding* padding) {
  const Pipe pipe = PipeOf(call, target.space, source.space);
  const uint32_t size = SizeOf(target.type);
  const bool toChip = target.space != Space::kGm, fromChip = source.space != Space::kGm;
  if (toChip) RequireView(call, "dst", target, padding ? Space::kUb : target.space, kBlockBytes);
  if (fromChip) RequireView(call, "src", source, source.space, kBlockBytes);
  RequireRange(call, "blockCount", bursts.count, 0, 4095);
  RequireRange(call, "blockLen in bytes", bursts.bytes, 0, 2097151);
  if (Machine::Running().launch.chip.architecture == kA5.architecture) {
    const uint64_t gap = toChip ? bursts.targetGap : bursts.sourceGap;
    RequireRange(call, "the gap on the chip, in blocks,", gap / kBlockBytes, 0, UINT16_MAX);
  }
  if (bursts.bytes % size) Refuse(call, "blockLen is %lu, not a whole number of elements", bursts.bytes);
  const uint64_t left = padding ? padding->left : 0, right = padding ? padding->right : 0;
  RequireRange(call, "the padding in bytes", std::max(left, right), 0, kBlockBytes);
  if (padding && size == 8 && padding->value) Refuse(call, "paddingValue is not 0, and the type has 64 bits");
  if (bursts.count == 0 || bursts.bytes == 0) return;

  const uint64_t written = toChip ? WholeBlocks(left + bursts.bytes + right) : bursts.bytes;
  const uint64_t targetStride = written + bursts.targetGap;
  const uint64_t sourceStride = (fromChip ? WholeBlocks(bursts.bytes) : bursts.bytes) + bursts.sourceGap;
  Access accesses[] = {{source, kRead, bursts.bytes, bursts.count, sourceStride},
                       {target, kWrite, written, bursts.count, targetStride}};
  if (target.space == Space::kL1 && fromChip) accesses[1].owner = CubeOfThisCore(call);
  const std::optional<Modes::Atomic>& atomic = CurrentModes().atomic;
  accesses[1].atomic = atomic && !toChip;
  if (accesses[1].atomic && atomic->type != target.type)
    Refuse(call, "wrong mode: the atomic mode is for %s, and this copies %s", NameOf(atomic->type),
           NameOf(target.type));
  Machine& machine = Machine::Running();
  // Even a dry run loads int64 into the UB, since those are offsets, which steer the kernel.
  const bool steers = pipe == Pipe::kMte2 && target.space == Space::kUb && target.type == DType::kInt64;
  if (!machine.Issue({call, pipe, accesses, bursts.count}) && !steers) return;

  uint8_t *to = machine.Data(target, accesses[1].owner), *from = machine.Data(source);
  for (uint32_t i = 0; i < bursts.count; ++i, to += targetStride, from += sourceStride) {
    accesses[1].atomic ? Combine(*atomic, to, from, bursts.bytes)
                       : void(std::memmove(to + left, from, bursts.bytes));
    if (padding) Pad(to, bursts.bytes, written, *padding, size);
  }
}

void FillL1(const Call& call, const View& target, const Bursts& bursts, const void* value) {
  using enum DType;
  RequireView(call, "dst", target, Space::kL1, kBlockBytes);
  RequireType(call, target.type, {kHalf, kBFloat16, kFloat, kInt16, kUint16, kInt32, kUint32});
  RequireRange(call, "repeatTimes", bursts.count, 0, INT16_MAX);
  RequireRange(call, "blockNum", bursts.bytes / kBlockBytes, 0, INT16_MAX);
  RequireRange(call, "dstGap", bursts.targetGap / kBlockBytes, 0, INT16_MAX);
  if (bursts.count == 0 || bursts.bytes == 0) return;
  const uint64_t stride = bursts.bytes + bursts.targetGap, size = SizeOf(target.type);
  const Access access(target, kWrite, bursts.bytes, bursts.count, stride);
  Machine& machine = Machine::Running();
  if (!machine.Issue({call, Pipe::kMte2, {&access, 1}, bursts.count})) return;

  uint8_t* to = machine.Data(target);
  for (uint64_t at = 0; at < bursts.bytes; at += size) std::memcpy(to + at, value, size);
  for (uint32_t i = 1; i < bursts.count; ++i) std::memcpy(to + i * stride, to, bursts.bytes);
}

void CopyNdToNz(const Call& call, const View& target, const View& source, const NdToNz& shape) {
  RequireView(call, "dst", target, Space::kL1, kBlockBytes);
  RequireRange(call, "an element's size", SizeOf(source.type), 1, 4);
  RequireRange(call, "ndNum", shape.matrices, 0, 4095);
  RequireRange(call, "nValue", shape.rows, 0, 16384);
  RequireRange(call, "dValue", shape.columns, 0, UINT16_MAX);
  RequireRange(call, "srcNdMatrixStride", shape.sourceMatrixStride, 0, UINT16_MAX);
  if (shape.matrices == 0 || shape.rows == 0 || shape.columns == 0) return;
  RequireRange(call, "srcDValue", shape.sourceRowStride, 1, UINT16_MAX);
  RequireRange(call, "dstNzC0Stride", shape.targetColumnStride, 1, 16384);
  RequireRange(call, "dstNzNStride", shape.targetRowStride, 1, 16384);
  RequireRange(call, "dstNzMatrixStride", shape.targetMatrixStride, 0, 16384);

  const uint64_t size = SizeOf(source.type), rowBytes = shape.columns * size;
  const uint64_t blocks = WholeBlocks(rowBytes) / kBlockBytes;
  if (Collides(shape, blocks, size)) Refuse(call, "overlap: two blocks share a target");
  std::vector<Access> accesses = {{source, kRead, rowBytes, shape.rows, shape.sourceRowStride * size,
                                   shape.matrices, shape.sourceMatrixStride * size}};
  for (uint32_t matrix = 0; matrix < shape.matrices; ++matrix) {
    View start = target;
    start.address += matrix * shape.targetMatrixStride * size;
    accesses.emplace_back(start, kWrite, kBlockBytes, shape.rows, shape.targetRowStride * kBlockBytes, blocks,
                          shape.targetColumnStride * kBlockBytes);
  }
  Machine& machine = Machine::Running();
  if (!machine.Issue({call, Pipe::kMte2, accesses, uint64_t{shape.matrices} * shape.rows})) return;

  for (uint32_t matrix = 0; matrix < shape.matrices; ++matrix) {
    const uint8_t* from = machine.Data(source) + matrix * shape.sourceMatrixStride * size;
    uint8_t* to = machine.Data(accesses[1 + matrix].view);
    for (uint64_t row = 0; row < shape.rows; ++row, from += shape.sourceRowStride * size) {
      for (uint64_t i = 0; i < blocks; ++i) {
        uint8_t* block = to + (i * shape.targetColumnStride + row * shape.targetRowStride) * kBlockBytes;
        const uint64_t bytes = std::min<uint64_t>(kBlockBytes, rowBytes - i * kBlockBytes);
        std::memset(block, 0, kBlockBytes);
        std::memcpy(block, from + i * kBlockBytes, bytes);
      }
    }
  }
}

}  // namespace twin
