// Vector functions, and their loads and stores.
#include "function.h"

#include <algorithm>
#include <cstring>

#include "machine.h"
#include "mutation.h"

namespace twin {
namespace {

constexpr uint32_t kLaneBytes = 4, kLanes = kRepeatBytes / kLaneBytes;
constexpr uint32_t kBlocks = kRepeatBytes / kBlockBytes;
// A bank gives one block in a cycle, and a group of two banks takes one.
constexpr uint32_t kBanks = 16, kBankGroups = 8;

void RequireRegisters(const Call& call) {
  Machine& machine = Machine::Running();
  if (machine.launch.chip.architecture != kA5.architecture)
    Refuse(call, "no path: %s has no vector registers", machine.launch.chip.name);
  machine.RequirePipe(call, Pipe::kV);
}

// A pointer carries no bounds. So each load or store in the code must start in a buffer that the function was
// given, and stay in that one.
View Locate(const Call& call, Function& function, const void* pointer, DType type, uint32_t alignment) {
  const uint64_t address = Machine::Running().UbAddress(pointer);
  auto home = std::ranges::find(function.homes, call.site, &std::pair<const void*, View>::first);
  if (home == function.homes.end()) {
    const auto holds = [&](const View& buffer) { return buffer.begin <= address && address < buffer.end; };
    const auto buffer = std::ranges::find_if(function.buffers, holds);
    if (buffer == function.buffers.end())
      Refuse(call, "out of bounds: the address lies in no buffer that the vector function was given");
    home = function.homes.emplace(home, call.site, *buffer);
  }
  const View view{Space::kUb, type, address, home->second.begin, home->second.end};
  RequireView(call, "the address", view, Space::kUb, alignment);
  return view;
}

void RequireWidth(const Call& call, Layout layout, DType type) {
  using enum DType;
  if (layout == Layout::kLowHalves || layout == Layout::kOneHalf)
    return RequireType(call, type, {kHalf, kBFloat16, kInt16, kUint16});
  if (layout == Layout::kLowBytes) return RequireType(call, type, {kInt8, kUint8, kFloat8E4M3, kFloat8E5M2});
  if (layout != Layout::kDense || SizeOf(type) > kLaneBytes)
    RequireType(call, type, {kFloat, kInt32, kUint32});
}

// Of a whole register in the UB.
uint32_t BytesOf(Layout layout) {
  constexpr uint32_t kBytes[] = {kRepeatBytes, kLaneBytes,       kBlockBytes, 2 * kLanes,
                                 kLanes,       2 * kRepeatBytes, 2,           kBlockBytes};
  return kBytes[static_cast<int>(layout)];
}

// The mask's bits that stand for elements of `size` bytes.
uint64_t LeadingBits(uint32_t size) { return UINT64_MAX / ((uint64_t{1} << size) - 1); }

Mask Prefix(uint32_t size, uint64_t count) {
  Mask mask{};
  for (uint64_t word = 0, bits = count * size; word < 4 && bits > 64 * word; ++word) {
    const uint64_t left = bits - 64 * word;
    mask.bits[word] = LeadingBits(size) & (left < 64 ? (uint64_t{1} << left) - 1 : UINT64_MAX);
  }
  return mask;
}

uint32_t LengthOfPrefix(const Call& call, const Mask& mask, uint32_t size) {
  uint32_t count = 0;
  for (uint64_t word : mask.bits) count += __builtin_popcountll(word & LeadingBits(size));
  const auto agree = [&](uint64_t given, uint64_t prefix) { return (given & LeadingBits(size)) == prefix; };
  if (!std::ranges::equal(mask.bits, Prefix(size, count).bits, agree))
    Refuse(call, "the twin stores only a register's first elements");
  return count;
}

// Eight blocks that are `stride` apart: how many of them lie in the fullest of `ways` places.
uint8_t RequireBlocks(const Call& call, DType type, uint32_t stride, const Mask& mask, uint32_t ways) {
  RequireWidth(call, Layout::kDense, type);
  RequireRange(call, "dataBlockStride", stride, 0, UINT16_MAX);
  if (!std::ranges::equal(mask.bits, Prefix(SizeOf(type), kRepeatBytes / SizeOf(type)).bits))
    Refuse(call, "the twin moves strided blocks only with a full mask");
  uint8_t depths[kBanks] = {};
  for (uint32_t i = 0; i < kBlocks; ++i) ++depths[i * stride % ways];
  return std::ranges::max(depths);
}

// The UB's bytes, or null if this run moves no data.
uint8_t* Touch(const Call& call, const Function& function, const Access& access) {
  Machine& machine = Machine::Running();
  const Instruction instruction{
      .call = call, .pipe = Pipe::kV, .accesses = {&access, 1}, .function = &function};
  return machine.Issue(instruction) ? machine.Data(access.view) : nullptr;
}

}  // namespace

Function& Function::Running(const Call& call) {
  Function& function = Machine::Running().function;
  if (!function.running) Refuse(call, "wrong scope: registers exist only under asc_vf_call");
  return function;
}

uint32_t Function::Source(const Call& call, const Origin& origin) const {
  if (origin.function != number)
    Refuse(call, "uninitialised: this vector function never wrote a register that it reads");
  return origin.step;
}

void BeginFunction(const Call& call, std::initializer_list<const void*> pointers) {
  RequireRegisters(call);
  Machine& machine = Machine::Running();
  Function& function = machine.function;
  function.running = true;
  ++function.number;
  function.buffers.clear();
  function.homes.clear();
  function.steps.clear();
  std::memset(function.barriers, 0, sizeof(function.barriers));
  const std::vector<View>& exposed = machine.Current().exposed;
  for (const void* pointer : pointers) {
    const uint64_t address = machine.UbAddress(pointer);
    const auto holds = [&](const View& buffer) { return buffer.begin <= address && address < buffer.end; };
    const auto latest = std::find_if(exposed.rbegin(), exposed.rend(), holds);
    if (latest != exposed.rend()) function.buffers.push_back(*latest);
  }
}

void EndFunction(const Call& call) {
  Machine& machine = Machine::Running();
  machine.function.running = false;
  for (Observer* observer : machine.Observers()) observer->Return(machine.Current(), call, machine.function);
}

void Barrier(const Call& call, Accesses earlier, Accesses later) {
  Function& function = Function::Running(call);
  if (mutation::FateOf(call) == mutation::Fate::kDropped) return;
  const uint32_t step = function.Append({call, RegisterStep::kBarrier, {}, 0, {}}).step;
  const auto covers = [](Accesses accesses, bool stores) {
    return accesses != (stores ? Accesses::kLoads : Accesses::kStores);
  };
  for (bool first : {kRead, kWrite}) {
    for (bool second : {kRead, kWrite}) {
      if (covers(earlier, first) && covers(later, second)) function.barriers[first][second] = step;
    }
  }
}

void LetCastsSaturate(const Call& call, bool lets) {
  RequireRegisters(call);
  Machine::Running().Current().letCastsSaturate = lets ? std::optional(call) : std::nullopt;
}

Mask FirstLanes(const Call& call, DType type, uint32_t count) {
  Mask mask = Prefix(SizeOf(type), count);
  mask.origin.function = Function::Running(call).number;
  return mask;
}

void LoadRegister(const Call& call, Layout layout, DType type, const void* address, Register& first,
                  Register* second) {
  Function& function = Function::Running(call);
  RequireWidth(call, layout, type);
  if (&first == second) Refuse(call, "overlap: the two targets are one register");
  const uint32_t bytes = BytesOf(layout);
  const View view = Locate(call, function, address, type, std::min(bytes, kBlockBytes));
  first.origin = function.Append({call, RegisterStep::kLoad, type, uint8_t(second ? 2 : 1), {}});
  if (second) second->origin = first.origin;
  const uint8_t* data = Touch(call, function, {view, kRead, bytes});
  if (!data) return;

  const auto each = [&]<typename T>(Register& target, T, auto index) {
    const T* __restrict from = reinterpret_cast<const T*>(data);
    for (uint32_t i = 0; i < kLanes; ++i) reinterpret_cast<uint32_t*>(target.bytes)[i] = from[index(i)];
  };
  switch (layout) {
    case Layout::kOne:
      return each(first, uint32_t(), [](uint32_t) { return 0; });
    case Layout::kOneHalf:
      return void(std::fill_n(reinterpret_cast<uint16_t*>(first.bytes), 2 * kLanes,
                              *reinterpret_cast<const uint16_t*>(data)));
    case Layout::kOnePerBlock:
      return each(first, uint32_t(), [](uint32_t i) { return i * kLaneBytes / kBlockBytes; });
    case Layout::kOneBlock:
      return each(first, uint32_t(), [](uint32_t i) { return i % (kBlockBytes / kLaneBytes); });
    case Layout::kLowHalves:
      return each(first, uint16_t(), std::identity());
    case Layout::kAlternating:
      each(first, uint32_t(), [](uint32_t i) { return 2 * i; });
      return each(*second, uint32_t(), [](uint32_t i) { return 2 * i + 1; });
    default:
      return each(first, uint32_t(), std::identity());
  }
}

void LoadBlocks(const Call& call, DType type, const void* address, uint32_t stride, Register& target,
                const Mask& mask) {
  Function& function = Function::Running(call);
  const uint8_t depth = RequireBlocks(call, type, stride, mask, kBanks);
  const View view = Locate(call, function, address, type, kBlockBytes);
  target.origin =
      function.Append({call, RegisterStep::kLoad, type, 1, {function.Source(call, mask.origin)}, depth});
  const uint8_t* data = Touch(call, function, {view, kRead, kBlockBytes, kBlocks, stride * kBlockBytes});
  for (uint32_t i = 0; data && i < kBlocks; ++i)
    std::memcpy(target.bytes + i * kBlockBytes, data + i * stride * kBlockBytes, kBlockBytes);
}

void StoreBlocks(const Call& call, DType type, void* address, uint32_t stride, const Register& source,
                 const Mask& mask) {
  Function& function = Function::Running(call);
  const uint8_t depth = RequireBlocks(call, type, stride, mask, kBankGroups);
  if (stride == 0) Refuse(call, "overlap: the blocks have one target");
  const View view = Locate(call, function, address, type, kBlockBytes);
  function.Append({call,
                   RegisterStep::kStore,
                   type,
                   1,
                   {function.Source(call, source.origin), function.Source(call, mask.origin)},
                   depth});
  uint8_t* data = Touch(call, function, {view, kWrite, kBlockBytes, kBlocks, stride * kBlockBytes});
  for (uint32_t i = 0; data && i < kBlocks; ++i)
    std::memcpy(data + i * stride * kBlockBytes, source.bytes + i * kBlockBytes, kBlockBytes);
}

void LoadMask(const Call& call, const void* address, Mask& mask) {
  Function& function = Function::Running(call);
  const View view = Locate(call, function, address, DType::kUint8, sizeof(mask.bits));
  mask.origin = function.Append({call, RegisterStep::kLoad, DType::kUint8, 1, {}});
  const uint8_t* data = Touch(call, function, {view, kRead, sizeof(mask.bits)});
  // Without values, every lane takes part.
  data ? std::memcpy(mask.bits, data, sizeof(mask.bits)) : std::memset(mask.bits, 0xFF, sizeof(mask.bits));
}

void StoreRegister(const Call& call, Layout layout, DType type, void* address, const Register& first,
                   const Register* second, const Mask& mask) {
  Function& function = Function::Running(call);
  RequireWidth(call, layout, type);
  uint32_t bytes = BytesOf(layout);
  const View view = Locate(call, function, address, type, std::min(bytes, kBlockBytes));
  function.Append({call,
                   RegisterStep::kStore,
                   type,
                   uint8_t(second ? 2 : 1),
                   {function.Source(call, first.origin), second ? function.Source(call, second->origin) : 0,
                    function.Source(call, mask.origin)}});
  // The other layouts ignore the mask.
  if (layout == Layout::kDense) bytes = LengthOfPrefix(call, mask, SizeOf(type)) * SizeOf(type);
  const bool packs = layout == Layout::kLowBytes || layout == Layout::kLowHalves;
  if (packs) bytes = LengthOfPrefix(call, mask, kLaneBytes) * SizeOf(type);
  uint8_t* data = bytes ? Touch(call, function, {view, kWrite, bytes}) : nullptr;
  if (!data) return;

  if (layout == Layout::kLowBytes) {
    for (uint32_t i = 0; i < bytes; ++i) data[i] = first.bytes[i * kLaneBytes];
  } else if (packs) {
    for (uint32_t i = 0; i < bytes; i += 2) std::memcpy(data + i, first.bytes + 2 * i, 2);
  } else if (layout == Layout::kAlternating) {
    for (uint32_t i = 0; i < 2 * kLanes; ++i)
      std::memcpy(data + i * kLaneBytes, (i % 2 ? *second : first).bytes + i / 2 * kLaneBytes, kLaneBytes);
  } else {
    std::memcpy(data, first.bytes, bytes);
  }
}

}  // namespace twin
