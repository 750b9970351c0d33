// Reductions in the UB.
#include <algorithm>
#include <bit>
#include <cmath>

#include "elements.h"
#include "tree.h"

namespace twin {
namespace {

using enum DType;

// One repeat's results, at the start of `values`.
void FoldRepeat(VectorOp op, const Lanes& lanes, const Operand& source, uint64_t repeat, uint32_t groups,
                float* values) {
  std::fill_n(values, lanes.width, Neutral(op));
  const uint8_t* data = Machine::Running().Data(source.view);
  source.view.type == kHalf ? lanes.Gather<Half>(values, data, source, repeat)
                            : lanes.Gather<float>(values, data, source, repeat);
  Fold(op, source.view.type, values, lanes.width, groups);
}

uint32_t FirstLaneWith(float value, const Lanes& lanes, const Operand& source, uint64_t repeat) {
  uint32_t lane = 0;
  while (!lanes.Has(lane) || !Same(value, Load(source.view.type, ElementOf(source, repeat, lane)))) ++lane;
  return lane;
}

void StoreFloat(DType type, uint8_t* element, float value) {
  type == kHalf ? void(*reinterpret_cast<Half*>(element) = value)
                : void(*reinterpret_cast<float*>(element) = value);
}

// A3 writes nothing for a group that the mask leaves out. A5 writes the neutral value.
bool Writes(const Lanes& lanes, uint64_t repeat, uint32_t group, uint32_t size) {
  if (OnA5() && !lanes.Counted()) return true;
  for (uint32_t lane = group * size; lane < std::min((group + 1) * size, lanes.Reach(repeat)); ++lane) {
    if (lanes.Has(lane)) return true;
  }
  return false;
}

View Shifted(View view, uint64_t bytes) { return view.address += bytes, view; }

// What ReduceSum, ReduceMax and ReduceMin give.
struct Total {
  float value;
  uint32_t index;
};

// A3 sums a count repeat by repeat. Any other sum goes on as a tree.
Total Compute(VectorOp op, const Lanes& lanes, const Operand& source, bool inTurn) {
  const DType type = source.view.type;
  std::vector<float> results(std::bit_ceil(lanes.repeats), Neutral(op));
  for (uint64_t repeat = 0; repeat < lanes.repeats; ++repeat) {
    float values[kMaxLanes];
    FoldRepeat(op, lanes, source, repeat, 1, values);
    results[repeat] = values[0];
  }
  std::vector<float> tree = results;
  Fold(op, type, tree.data(), tree.size(), 1);
  Total total{tree[0], 0};
  if (inTurn) {
    total.value = 0;
    for (float result : results) total.value = Rounded(type, total.value + result);
  } else if (op != VectorOp::kAdd) {
    const uint64_t repeat =
        std::ranges::find_if(results, [&](float x) { return Same(x, total.value); }) - results.begin();
    total.index = repeat * source.repeatStride * kBlockBytes / SizeOf(type) +
                  FirstLaneWith(total.value, lanes, source, repeat);
  }
  return total;
}

// A later round on A3, over results that lie in the scratch buffer.
void IssueRound(const Call& call, const View& scratch, uint64_t bytes, uint64_t repeats) {
  Access written(scratch, kWrite, bytes);
  written.defined = false;
  const Operand operands[] = {{scratch, 0, 0}, {scratch}};
  Machine& machine = Machine::Running();
  machine.Order(call, Pipe::kV, Pipe::kV);
  machine.Issue({call, Pipe::kV, {&written, 1}, repeats, operands});
}

// On A3 the scalar unit fetches the result and stores it. It waits for pipe V, and V and MTE3 wait for it.
void PassThroughScalarUnit(const Call& call, const Access& result) {
  Machine& machine = Machine::Running();
  machine.Order(call, Pipe::kV, Pipe::kS);
  machine.Issue({call, Pipe::kS, {&result, 1}});
  machine.Order(call, Pipe::kS, Pipe::kV);
  machine.Order(call, Pipe::kS, Pipe::kMte3);
}

}  // namespace

void Reduce(const Call& call, VectorOp op, Group group, Results results, const Extent& extent,
            const View& target, int64_t targetStride, const Operand& source) {
  RequireType(call, target.type, {kHalf, kFloat});
  const uint32_t size = SizeOf(target.type);
  const Lanes lanes(call, extent, size);
  const uint32_t groupSize = group == Group::kPair    ? 2
                             : group == Group::kBlock ? kBlockBytes / size
                                                      : lanes.width;
  const uint32_t groups = lanes.width / groupSize;
  const uint32_t bytes = results == Results::kValue ? size : results == Results::kIndex ? 4 : 2 * size;
  RequireView(call, "dst", target, Space::kUb, std::min(groups * bytes, kBlockBytes));
  RequireRange(call, "dstRepStride", targetStride, 0, UINT16_MAX);
  if (lanes.Empty()) return;
  const Operand operands[] = {{target, 0, 0}, lanes.Place("src", source)};
  RequireStrides(call, operands, UINT16_MAX, UINT16_MAX);
  const uint64_t stride = targetStride * groups * bytes;
  std::vector<Access>& accesses = NoAccesses();
  lanes.AddAccesses(accesses, source, kRead);
  uint32_t reach = 0;
  lanes.ForEachPart([&](uint64_t first, uint64_t repeats) {
    for (uint32_t begin = 0, end = 0; begin < groups; begin = ++end) {
      while (end < groups && Writes(lanes, first, end, groupSize)) reach = std::max(reach, ++end);
      if (end > begin)
        accesses.emplace_back(Shifted(target, first * stride + begin * bytes), kWrite, (end - begin) * bytes,
                              repeats, stride);
    }
  });
  lanes.CheckResults(target, reach * bytes, stride, operands[1]);
  Machine& machine = Machine::Running();
  if (!machine.Issue({call, Pipe::kV, accesses, lanes.repeats, operands, lanes.Reach(0)})) return;

  for (uint64_t repeat = 0; repeat < lanes.repeats; ++repeat) {
    float values[kMaxLanes];
    FoldRepeat(op, lanes, source, repeat, groups, values);
    uint8_t* to = machine.Data(target) + repeat * stride;
    if (results == Results::kValue) {
      for (uint32_t i = 0; i < groups; ++i) {
        if (Writes(lanes, repeat, i, groupSize)) StoreFloat(target.type, to + i * size, values[i]);
      }
      continue;
    }
    const uint32_t index = FirstLaneWith(values[0], lanes, source, repeat);
    std::memcpy(to + (results == Results::kValueIndex ? size : 0), &index,
                results == Results::kIndex ? 4 : size);
    if (results != Results::kIndex)
      StoreFloat(target.type, to + (results == Results::kIndexValue ? size : 0), values[0]);
  }
}

// These calls are routines. On A3 the twin issues their rounds and events, and on A5 one pass over the
// source.
void ReduceAll(const Call& call, VectorOp op, bool withIndex, const Extent& extent, const View& target,
               const Operand& source, const View& scratch) {
  RequireType(call, target.type, {kHalf, kFloat});
  const bool sums = op == VectorOp::kAdd, ofCount = extent.form == Extent::kCount;
  const uint32_t size = SizeOf(target.type), perRepeat = sums ? size : 2 * size;
  RequireView(call, "dst", target, Space::kUb, perRepeat);
  RequireView(call, "sharedTmpBuffer", scratch, Space::kUb, kBlockBytes);
  const Lanes lanes(call, extent, size, INT32_MAX);
  if (lanes.Empty()) return;
  const Operand operands[] = {{target, 0, 0}, lanes.Place("src", source)};
  RequireStrides(call, operands, 1, UINT16_MAX);

  const Access result(target, kWrite, withIndex ? 2 * size : size);
  // A count's last, partial repeat has rounds of its own.
  const bool hasTail = !sums && lanes.Reach(lanes.repeats - 1) != lanes.Reach(0);
  const uint64_t body = lanes.repeats - hasTail,
                 second = (body * perRepeat + kRepeatBytes - 1) / kRepeatBytes;
  const bool direct = OnA5() || (withIndex && lanes.repeats == 1);
  const bool usesScratch = OnA5() ? sums && lanes.repeats > 1 : !direct && !(sums && ofCount);
  Access partial(scratch, kWrite, body * perRepeat);
  partial.defined = false;
  if (withIndex && body > 1)
    partial.bytes = (partial.bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes + second * perRepeat;

  std::vector<Access>& accesses = NoAccesses();
  lanes.AddAccesses(accesses, operands[1], kRead);
  if (usesScratch) accesses.push_back(partial);
  if (direct) accesses.push_back(result);
  Machine& machine = Machine::Running();
  const bool computes = machine.Issue({call, Pipe::kV, accesses, lanes.repeats, operands, lanes.Reach(0)});
  const Total total = computes ? Compute(op, lanes, operands[1], sums && ofCount && !OnA5()) : Total{NAN, 0};
  if (!direct) {
    if (usesScratch && body > 1) IssueRound(call, scratch, perRepeat, second);
    if (usesScratch && body > 1 && (!sums || second > 1)) IssueRound(call, scratch, perRepeat, 1);
    PassThroughScalarUnit(call, result);
    for (int round = 0; hasTail && round < 2; ++round) {
      IssueRound(call, scratch, perRepeat, 1);
      PassThroughScalarUnit(call, result);
    }
  }
  if (sums && ofCount) CurrentModes().lastSum = total.value;
  if (!computes) return;
  if (usesScratch) std::memset(machine.Data(scratch), 0xFF, partial.bytes);
  StoreFloat(target.type, machine.Data(target), total.value);
  if (withIndex) std::memcpy(machine.Data(target) + size, &total.index, size);
}

double LastSum(const Call& call, DType type) {
  RequireType(call, type, {kHalf, kFloat});
  if (!CurrentModes().lastSum) Refuse(call, "uninitialised: no ReduceSum of a count has run");
  return *CurrentModes().lastSum;
}

}  // namespace twin
