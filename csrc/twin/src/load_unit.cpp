// Loads from L1 into L0A and L0B, in fractals of 512 bytes.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace twin {
namespace {

using enum DType;

constexpr uint32_t kSide = 16;

void RequireOperands(const Call& call, const View& target, const View& source) {
  RequireView(call, "dst", target, target.space == Space::kL0B ? Space::kL0B : Space::kL0A, kFractalBytes);
  RequireView(call, "src", source, Space::kL1, kBlockBytes);
}

View Skip(View view, uint64_t fractals) {
  view.address += fractals * kFractalBytes;
  return view;
}

void MoveFractal(uint8_t* to, const uint8_t* from, bool transpose) {
  if (!transpose) return void(std::memcpy(to, from, kFractalBytes));
  for (uint32_t e = 0; e < kSide * kSide; ++e) {
    reinterpret_cast<uint16_t*>(to)[e] =
        reinterpret_cast<const uint16_t*>(from)[e % kSide * kSide + e / kSide];
  }
}

void Load(const Call& call, const Access& source, const Access& target, const Move& move) {
  Machine& machine = Machine::Running();
  const Access accesses[] = {source, target};
  const uint64_t fractals = target.TotalBytes() / kFractalBytes;
  if (machine.Issue(
          {.call = call, .pipe = Pipe::kMte1, .accesses = accesses, .repeats = fractals, .move = &move}))
    move(machine.Data(target.view), machine.Data(source.view));
}

void LoadRun(const Call& call, const View& target, const View& source, const Fractals& run) {
  const uint64_t sourceStride = uint64_t{run.sourceStride} * kFractalBytes;
  const uint64_t targetStride = uint64_t{run.targetGap + 1} * kFractalBytes;
  const auto move = [&](uint8_t* to, const uint8_t* from) {
    for (uint32_t i = 0; i < run.count; ++i)
      MoveFractal(to + i * targetStride, from + i * sourceStride, run.transpose);
  };
  Load(call, {Skip(source, run.first), kRead, kFractalBytes, run.count, sourceStride},
       {target, kWrite, kFractalBytes, run.count, targetStride}, std::cref(move));
}

}  // namespace

void LoadFractals(const Call& call, const View& target, const View& source, const Fractals& fractals) {
  RequireOperands(call, target, source);
  RequireRange(call, "an element's size", SizeOf(source.type), 1, 4);
  if (fractals.transpose) RequireType(call, source.type, {kHalf, kBFloat16, kInt16, kUint16});
  RequireRange(call, "repeatTimes", fractals.count, 0, UINT8_MAX);
  RequireRange(call, "the largest of startIndex, srcStride and dstGap",
               std::max({fractals.first, fractals.sourceStride, fractals.targetGap}), 0, UINT16_MAX);
  if (fractals.count == 0) return;
  if (Machine::Running().launch.chip.architecture == kA3.architecture)
    return LoadRun(call, target, source, fractals);

  // A5 has no such instruction. The vendor's header builds it from LoadTile's, and not quite as its page
  // says.
  const bool oneByOne = fractals.transpose && target.space == Space::kL0B;
  if (fractals.targetGap) Refuse(call, "A5 ignores dstGap");
  if (fractals.first && oneByOne) Refuse(call, "A5 ignores startIndex when it transposes into L0B");
  if (fractals.first && fractals.sourceStride != 1) Refuse(call, "A5 multiplies startIndex by srcStride");
  if (!oneByOne) return LoadRun(call, target, source, fractals);
  for (uint64_t i = 0; i < fractals.count; ++i)
    LoadRun(call, Skip(target, i), Skip(source, i * fractals.sourceStride), {0, 1, 0, 0, true});
}

void LoadTile(const Call& call, const View& target, const View& source, const Tile2D& tile) {
  RequireOperands(call, target, source);
  RequireType(call, source.type, {kHalf, kBFloat16, kFloat, kInt8, kUint8, kInt32, kUint32});
  if (tile.transpose && SizeOf(source.type) != 2)
    Refuse(call, "the twin transposes only 16-bit types with these parameters");
  RequireRange(call, "the larger of mStep and kStep", std::max(tile.m, tile.k), 0, UINT8_MAX);
  RequireRange(call, "srcStride", tile.sourceStride, 0, INT32_MAX);
  RequireRange(call, "dstStride", tile.targetStride, 0, UINT16_MAX);
  if (tile.m == 0 || tile.k == 0) return;
  const uint64_t run = tile.transpose ? tile.k : tile.m, runs = tile.transpose ? tile.m : tile.k;
  if (runs > 1 && tile.targetStride < run)
    Refuse(call, "overlap: dstStride is shorter than what it steps over");

  const uint64_t sourceStride = tile.sourceStride * kFractalBytes;
  const uint64_t targetStride = uint64_t{tile.targetStride} * kFractalBytes;
  const auto move = [&](uint8_t* to, const uint8_t* from) {
    for (uint64_t k = 0; k < tile.k; ++k) {
      for (uint64_t m = 0; m < tile.m; ++m) {
        const uint64_t at =
            tile.transpose ? m * targetStride + k * kFractalBytes : k * targetStride + m * kFractalBytes;
        MoveFractal(to + at, from + k * sourceStride + m * kFractalBytes, tile.transpose);
      }
    }
  };
  const View first = Skip(source, tile.firstK * tile.sourceStride + tile.firstM);
  Load(call, {first, kRead, uint64_t{tile.m} * kFractalBytes, tile.k, sourceStride},
       {target, kWrite, run * kFractalBytes, runs, targetStride}, std::cref(move));
}

void SetFeatureMap(const Call& call, bool right, uint32_t height, uint32_t width) {
  RequireRange(call, "l1H", height, 1, INT16_MAX);
  RequireRange(call, "l1W", width, 1, INT16_MAX);
  Machine::Running().Current().cubeState.featureMapRows[right] = uint64_t{height} * width;
}

// L1 holds the matrix in columns of 32 bytes. The way to L0B always transposes, so rows become the depth.
void LoadWindow(const Call& call, const View& target, const View& source, const Window& window) {
  Machine& machine = Machine::Running();
  const bool transpose = target.space == Space::kL0B;
  if (machine.launch.chip.l0AIsNz || (window.transpose && !transpose))
    Refuse(call, "the twin runs LoadData3DParamsV2 only on A3, and without enTranspose into L0A");
  RequireOperands(call, target, source);
  RequireType(call, source.type, {kHalf, kBFloat16, kFloat, kInt32, kUint32});
  RequireRange(call, "channelSize", window.allColumns, 0, UINT16_MAX);
  if (window.allColumns == 0 || window.rows == 0 || window.columns == 0) return;
  const uint64_t allRows = machine.Current().cubeState.featureMapRows[window.right];
  if (allRows == 0)
    Refuse(call, "uninitialised: no SetFmatrix has described the matrix that fMatrixCtrl selects");
  const uint64_t size = SizeOf(source.type), perBlock = kBlockBytes / size;
  if (window.allColumns % perBlock || window.firstColumn % perBlock || window.columns % perBlock)
    Refuse(call, "the twin takes channelSize, kStartPt and kExtension only in whole blocks of 32 bytes");
  RequireRange(call, "kStartPt + kExtension", uint64_t{window.firstColumn} + window.columns, 0,
               window.allColumns);
  RequireRange(call, "mStartPt + mExtension", uint64_t{window.firstRow} + window.rows, 0, allRows);
  if (size == 2 && window.rows % kSide && window.firstRow + window.rows < allRows)
    Refuse(call, "mExtension is %u, not a multiple of 16", window.rows);

  const uint64_t down = (window.rows + kSide - 1) / kSide, blocks = window.columns / perBlock;
  const uint64_t across = (window.columns + kSide - 1) / kSide, stride = allRows * kBlockBytes;
  const uint64_t bytes = down * (transpose ? across * kSide / perBlock : blocks) * kFractalBytes;
  const auto move = [&](uint8_t* to, const uint8_t* from) {
    // The vendor defines nothing for the rest of an edge fractal.
    std::memset(to, 0xFF, bytes);
    for (uint64_t row = 0; row < window.rows; ++row) {
      for (uint64_t block = 0; block < blocks; ++block) {
        const uint8_t* line = from + block * stride + row * kBlockBytes;
        if (!transpose) {
          std::memcpy(to + (row / kSide * blocks + block) * kFractalBytes + row % kSide * kBlockBytes, line,
                      kBlockBytes);
          continue;
        }
        uint8_t* first = to + row / perBlock * across * kFractalBytes + row % perBlock * size;
        for (uint64_t i = 0; i < perBlock; ++i)
          std::memcpy(first + (block * perBlock + i) * kBlockBytes, line + i * size, size);
      }
    }
  };
  View first = source;
  first.address += window.firstColumn / perBlock * stride + window.firstRow * kBlockBytes;
  Load(call, {first, kRead, uint64_t{window.rows} * kBlockBytes, blocks, stride}, {target, kWrite, bytes},
       std::cref(move));
}

void LoadSquares(const Call& call, const View& target, const View& source, const Fractals& squares,
                 uint32_t halvesGap) {
  constexpr uint64_t kSquareBytes = 2 * kFractalBytes;
  // L0B is the one target that both chips have.
  RequireView(call, "dst", target, Space::kL0B, kFractalBytes);
  RequireView(call, "src", source, Space::kL1, kBlockBytes);
  RequireType(call, source.type, {kInt8, kUint8});
  RequireRange(call, "repeatTimes", squares.count, 0, UINT8_MAX);
  RequireRange(call, "the largest of startIndex, srcStride and the gaps",
               std::max({squares.first, squares.sourceStride, squares.targetGap, halvesGap}), 0, UINT16_MAX);
  if (squares.count == 0) return;
  const uint64_t step = squares.targetGap + 1, half = halvesGap + 1;
  if (half % step == 0 && half / step < squares.count) Refuse(call, "overlap: two fractals share a target");

  const uint64_t sourceStride = squares.sourceStride * kSquareBytes;
  const auto move = [&](uint8_t* to, const uint8_t* from) {
    for (uint64_t i = 0; i < squares.count; ++i, from += sourceStride) {
      for (uint32_t row = 0; row < kBlockBytes; ++row) {
        uint8_t* line = to + (i * step + row / kSide * half) * kFractalBytes + row % kSide * kBlockBytes;
        for (uint32_t k = 0; k < kBlockBytes; ++k) line[k] = from[k * kBlockBytes + row];
      }
    }
  };
  Load(call, {Skip(source, 2 * squares.first), kRead, kSquareBytes, squares.count, sourceStride},
       {target, kWrite, kFractalBytes, 2, half * kFractalBytes, squares.count, step * kFractalBytes},
       std::cref(move));
}

}  // namespace twin
