// The cube, and the fixpipe after it.
//
// A fractal is 512 bytes: 16 rows of m (or of n) by 32 bytes of k. L0B holds them along n, then along k.
// L0A holds them along k, then along m on A3 (ZZ), and the other way round on A5 (NZ). L0C holds 16 x 16
// sums per fractal, along m, then along n.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "machine.h"
#include "unit_flags.h"

namespace twin {
namespace {

using enum DType;

constexpr uint32_t kSide = 16;
constexpr uint32_t kSumRowBytes = kSide * sizeof(float);
constexpr uint32_t kSumBytes = kSide * kSumRowBytes;

uint64_t Fractions(uint64_t size, uint64_t part) { return (size + part - 1) / part; }

// Where the fractals of an operand lie, in fractals.
struct Tiling {
  uint64_t rows, depth;  // m or n, and k
  uint64_t rowStep, depthStep;
};

// Only the elements that count are read: the rest of an edge fractal may hold anything.
void AddOperand(std::vector<Access>& accesses, const View& view, const Tiling& x) {
  const uint64_t rowBytes = x.depth * SizeOf(view.type);
  if (x.rows % kSide == 0 && rowBytes % kBlockBytes == 0) {
    accesses.emplace_back(view, kRead, x.rows * rowBytes);
    return;
  }
  const uint64_t whole = rowBytes / kBlockBytes, stride = x.depthStep * kFractalBytes;
  for (uint64_t row = 0; row < x.rows; row += kSide) {
    const uint64_t rows = std::min<uint64_t>(kSide, x.rows - row);
    View fractal = view;
    fractal.address += row / kSide * x.rowStep * kFractalBytes;
    if (whole) accesses.emplace_back(fractal, kRead, rows * kBlockBytes, whole, stride);
    fractal.address += whole * stride;
    if (rowBytes % kBlockBytes)
      accesses.emplace_back(fractal, kRead, rowBytes % kBlockBytes, rows, kBlockBytes);
  }
}

// Element [row, k] goes to out[row * rowStride + k * depthStride].
template <typename T, typename Sum>
void Unpack(Sum* out, uint64_t rowStride, uint64_t depthStride, const uint8_t* data, const Tiling& x) {
  constexpr uint64_t kDepth = kBlockBytes / sizeof(T);
  for (uint64_t row = 0; row < x.rows; ++row) {
    for (uint64_t k = 0; k < x.depth; ++k) {
      const uint8_t* fractal = data + (row / kSide * x.rowStep + k / kDepth * x.depthStep) * kFractalBytes;
      out[row * rowStride + k * depthStride] =
          reinterpret_cast<const T*>(fractal)[row % kSide * kDepth + k % kDepth];
    }
  }
}

// The low or the high number in each byte of int4.
template <int Shift>
struct Nibble {
  operator int32_t() const { return static_cast<int8_t>(bits << (4 - Shift)) >> 4; }

  uint8_t bits;
};

// Adds a [m, k] times b [k, 16] to c [m, 16], for m a multiple of 4.
template <typename Sum>
#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void AddProducts(Sum* __restrict c, const Sum* __restrict a, const Sum* __restrict b, uint64_t m, uint64_t k,
                 uint64_t bStride) {
  typedef Sum Eight __attribute__((vector_size(8 * sizeof(Sum)), aligned(sizeof(Sum))));
  for (uint64_t row = 0; row < m; row += 4) {
    Eight sums[4][2];
    std::memcpy(sums, c + row * kSide, sizeof(sums));
    for (uint64_t i = 0; i < k; ++i) {
      const Eight* right = reinterpret_cast<const Eight*>(b + i * bStride);
#pragma GCC unroll 4
      for (int r = 0; r < 4; ++r) {
        sums[r][0] += a[(row + r) * k + i] * right[0];
        sums[r][1] += a[(row + r) * k + i] * right[1];
      }
    }
    std::memcpy(c + row * kSide, sums, sizeof(sums));
  }
}

// To the nearest even of ten bits of fraction. That is A5's width, and the vendor's text gives none for A3.
float ToHf32(float x) {
  constexpr uint32_t kUnit = 1 << 13;
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return std::isnan(x) ? x : std::bit_cast<float>((bits + kUnit / 2 - 1 + bits / kUnit % 2) / kUnit * kUnit);
}

template <typename T, typename Sum, bool kHf32 = false>
void Multiply(uint8_t* sum, const uint8_t* a, const Tiling& left, const uint8_t* b, const Tiling& right,
              bool fromZero) {
  const uint64_t m = Fractions(left.rows, kSide) * kSide, n = Fractions(right.rows, kSide) * kSide,
                 k = left.depth;
  static std::vector<Sum> lefts, rights;
  lefts.assign(m * k, 0);
  rights.assign(k * n, 0);
  Unpack<T>(lefts.data(), k, 1, a, left);
  Unpack<T>(rights.data(), 1, n, b, right);
  if constexpr (kHf32) {
    for (auto* factors : {&lefts, &rights}) std::ranges::transform(*factors, factors->begin(), ToHf32);
  }
  Sum* c = reinterpret_cast<Sum*>(sum);
  if (fromZero) std::fill_n(c, m * n, 0);
  for (uint64_t column = 0; column < n; column += kSide) {
    AddProducts(c + column * m, lefts.data(), rights.data() + column, m, k, n);
  }
}

// The depth counts bytes.
void MultiplyInt4(uint8_t* sum, const uint8_t* a, const Tiling& left, const uint8_t* b, const Tiling& right,
                  bool fromZero) {
  Multiply<Nibble<0>, int32_t>(sum, a, left, b, right, fromZero);
  Multiply<Nibble<4>, int32_t>(sum, a, left, b, right, false);
}

template <typename T, typename Sum>
void Round(uint8_t* target, const uint8_t* sum, const Drain& drain) {
  for (uint64_t column = 0; column < drain.n; column += kSide) {
    const Sum* from = reinterpret_cast<const Sum*>(sum) + column * drain.sourceStride;
    for (uint64_t row = 0; row < drain.m; ++row, from += kSide) {
      const uint64_t at = drain.rowMajor ? row * drain.targetStride + column * sizeof(T)
                                         : column / kSide * drain.targetStride + row * kSide * sizeof(T);
      T values[kSide];
      for (uint32_t i = 0; i < kSide; ++i) values[i] = drain.relu && from[i] < 0 ? 0 : from[i];
      std::memcpy(target + at, values, std::min<uint64_t>(kSide, drain.n - column) * sizeof(T));
    }
  }
}

UnitFlag ToUnitFlag(const Call& call, uint32_t value) {
  if (value == 1 || value > 3) Refuse(call, "unitFlag is %u, not 0, 2 or 3", value);
  return static_cast<UnitFlag>(value);
}

// Issues an Mmad or a Fixpipe. The twin cannot hold one back, so its unit flags must be ready in program
// order.
bool IssueOnSum(const Instruction& instruction) {
  Machine& machine = Machine::Running();
  const bool computes = machine.Issue(instruction);
  if (instruction.unitFlag == UnitFlag::kOff) return computes;
  std::map<uint64_t, Call>& flags = machine.Current().cubeState.unitFlags;
  const bool writes = instruction.pipe == Pipe::kM;
  SumOf(instruction).ForEachRun([&](uint64_t address, uint64_t bytes) {
    for (uint64_t at = address / kSumBytes * kSumBytes; at < address + bytes; at += kSumBytes) {
      if (flags.contains(at) == writes) {
        Refuse(instruction.call, "deadlock: no earlier %s with unitFlag 3 has %s the unit flag of L0C+%lu",
               writes ? "Fixpipe" : "Mmad", writes ? "cleared" : "set", at);
      }
      if (instruction.unitFlag == UnitFlag::kKeep) continue;
      writes ? void(flags.emplace(at, instruction.call)) : void(flags.erase(at));
    }
  });
  return computes;
}

bool IssueDrain(const Call& call, std::span<const Access> accesses, uint64_t runs, const Drain& drain) {
  return IssueOnSum({.call = call,
                     .pipe = Pipe::kFix,
                     .accesses = accesses,
                     .repeats = runs,
                     .unitFlag = ToUnitFlag(call, drain.unitFlag),
                     .rowMajor = drain.rowMajor});
}

}  // namespace

void SetHf32(const Call& call, bool enabled) {
  Machine::Running().Current().cubeState.enabledHf32 = enabled ? std::optional(call) : std::nullopt;
}

void SetProductOrder(bool rowMajor) { Machine::Running().Current().cubeState.rowMajor = rowMajor; }

void MultiplyAccumulate(const Call& call, const View& sum, const View& a, const View& b, uint32_t m,
                        uint32_t n, uint32_t k, bool fromZero, uint32_t unitFlag) {
  Machine& machine = Machine::Running();
  RequireView(call, "dst", sum, Space::kL0C, kSumBytes);
  RequireView(call, "fm", a, Space::kL0A, kFractalBytes);
  RequireView(call, "filter", b, Space::kL0B, kFractalBytes);
  const bool int4 = a.type == kInt4 && machine.launch.chip.architecture == kA3.architecture;
  if (!int4) RequireType(call, a.type, {kHalf, kBFloat16, kFloat, kInt8});
  RequireType(call, b.type, {a.type});
  RequireType(call, sum.type, {int4 || a.type == kInt8 ? kInt32 : kFloat});
  RequireRange(call, "the largest of m, n and k", std::max({m, n, k}), 0, 4095);
  if (m == 0 || n == 0 || k == 0) return;
  if (m == 1) Refuse(call, "m = 1 switches the cube to GEMV, which the twin does not run");
  if (int4 && k % 2) Refuse(call, "k is %u, not a multiple of 2", k);

  const uint64_t depth = int4 ? k / 2 : k;
  const uint64_t down = Fractions(m, kSide), across = Fractions(n, kSide);
  const uint64_t deep = Fractions(depth * SizeOf(a.type), kBlockBytes);
  const Tiling left = machine.launch.chip.l0AIsNz ? Tiling{m, depth, 1, down} : Tiling{m, depth, deep, 1};
  const Tiling right{n, depth, 1, across};
  std::vector<Access> accesses;
  AddOperand(accesses, a, left);
  AddOperand(accesses, b, right);
  const uint64_t columnBytes = down * kSide * kSumRowBytes;
  if (!fromZero) accesses.emplace_back(sum, kRead, m * kSumRowBytes, across, columnBytes);
  // The rows after the m-th are written too, with nothing that the vendor defines.
  if (m % kSide) accesses.emplace_back(sum, kWrite, across * columnBytes).defined = false;
  accesses.emplace_back(sum, kWrite, m * kSumRowBytes, across, columnBytes);
  const CubeState& state = machine.Current().cubeState;
  Instruction product{call, Pipe::kM, accesses, down * across * deep, {}, 0, m, n, k};
  product.unitFlag = ToUnitFlag(call, unitFlag);
  product.rowMajor = state.rowMajor;
  product.hf32 = state.enabledHf32 && a.type == kFloat;
  if (!IssueOnSum(product)) return;

  const auto multiply = a.type == kHalf       ? Multiply<Half, float>
                        : a.type == kBFloat16 ? Multiply<BFloat16, float>
                        : product.hf32        ? Multiply<float, float, true>
                        : a.type == kFloat    ? Multiply<float, float>
                        : int4                ? MultiplyInt4
                                              : Multiply<int8_t, int32_t>;
  multiply(machine.Data(sum), machine.Data(a), left, machine.Data(b), right, fromZero);
}

void DrainSum(const Call& call, const View& target, const View& sum, const Drain& drain) {
  RequireView(call, "src", sum, Space::kL0C, kSumRowBytes);
  const bool toL1 = target.space != Space::kGm;
  RequireView(call, "dst", target, toL1 ? Space::kL1 : Space::kGm, drain.rowMajor ? 1 : kBlockBytes);
  if (toL1 && drain.rowMajor)
    Refuse(call, "the twin writes L1 only with CFG_NZ, the one layout that both chips have");
  if (toL1) RequireType(call, target.type, {kHalf, kBFloat16});
  if (sum.type == kInt32) {
    RequireType(call, target.type, {kInt32});
  } else {
    RequireType(call, sum.type, {kFloat, kInt32});
    RequireType(call, target.type, {kHalf, kBFloat16, kFloat});
  }
  RequireRange(call, "nSize", drain.n, 0, 4095);
  RequireRange(call, "mSize", drain.m, 0, drain.rowMajor ? 8192 : UINT16_MAX);
  RequireRange(call, "srcStride", drain.sourceStride, 0, UINT16_MAX);
  // With NZ2ND the vendor lets n be that of the product.
  if (!drain.rowMajor && drain.n % kSide) Refuse(call, "nSize is %u, not a multiple of 16", drain.n);
  if (drain.m == 0 || drain.n == 0) return;

  const uint64_t size = SizeOf(target.type), across = Fractions(drain.n, kSide);
  const uint64_t run = (drain.rowMajor ? drain.n : drain.m * kSide) * size,
                 runs = drain.rowMajor ? drain.m : across;
  if (drain.targetStride == 0 || (runs > 1 && drain.targetStride < run)) {
    Refuse(call, "overlap: dstStride is shorter than what it steps over");
  }
  const Access accesses[] = {{sum, kRead, drain.m * kSumRowBytes, across, drain.sourceStride * kSumRowBytes},
                             {target, kWrite, run, runs, drain.targetStride}};
  Machine& machine = Machine::Running();
  if (!IssueDrain(call, accesses, runs, drain)) return;

  const auto round = target.type == kHalf       ? Round<Half, float>
                     : target.type == kBFloat16 ? Round<BFloat16, float>
                     : target.type == kFloat    ? Round<float, float>
                                                : Round<int32_t, int32_t>;
  round(machine.Data(target), machine.Data(sum), drain);
}

void ShareSum(const Call& call, const View& target, const View& sum, const Drain& drain) {
  Machine& machine = Machine::Running();
  machine.RequirePipe(call, Pipe::kFix);
  if (machine.launch.kernel.type != KERNEL_TYPE_MIX_AIC_1_2)
    Refuse(call, "wrong kind of core: this cube core has no two vector cores");
  RequireView(call, "src", sum, Space::kL0C, kSumRowBytes);
  RequireView(call, "dst", target, Space::kUb, kBlockBytes);
  RequireType(call, sum.type, {kFloat, kInt32});
  RequireType(call, target.type, {sum.type});
  RequireRange(call, "nSize", drain.n, 0, 4095);
  RequireRange(call, "the larger of mSize and srcStride", std::max(drain.m, drain.sourceStride), 0,
               UINT16_MAX);
  if (drain.n % kSide) Refuse(call, "nSize is %u, not a multiple of 16", drain.n);
  if (drain.m % 2) Refuse(call, "mSize is %u, not a multiple of 2", drain.m);
  if (drain.m == 0 || drain.n == 0) return;
  const uint64_t run = drain.n * sizeof(float);
  if (drain.targetStride < run) Refuse(call, "overlap: dstStride is shorter than what it steps over");

  Drain half = drain;
  half.m /= 2;
  const Access share(target, kWrite, run, half.m, drain.targetStride);
  Access accesses[] = {
      {sum, kRead, drain.m * kSumRowBytes, drain.n / kSide, drain.sourceStride * kSumRowBytes}, share, share};
  for (int side = 0; side < 2; ++side)
    accesses[1 + side].owner = &machine.cores[machine.Current().index + 1 + side];
  if (!IssueDrain(call, accesses, drain.m, drain)) return;

  for (int side = 0; side < 2; ++side) {
    Round<int32_t, int32_t>(machine.Data(target, accesses[1 + side].owner),
                            machine.Data(sum) + side * half.m * kSumRowBytes, half);
  }
}

}  // namespace twin
