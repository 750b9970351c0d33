#include <cstring>

#include "machine.h"
#include "others/units.h"

namespace twin {

void*& CoreAllocator() { return Machine::Running().Current().allocator; }
void AllowReservedEvents() { Machine::Running().Current().mayUseReservedEvents = true; }
uint32_t Capacity(Space space) { return Machine::Running().launch.chip.Bytes(space); }

// Each would hand out the same addresses.
void ClaimMemory(const Call& call, Space space, bool claims) {
  if (space == Space::kNone) return;
  Core& core = Machine::Running().Current();
  bool& claimed = core.claimed[static_cast<int>(space)];
  if (claims && (claimed || core.allocator))
    Refuse(call, "overlap: %s has a %s already", NameOf(space), claimed ? "LocalMemAllocator" : "TPipe");
  claimed = claims;
}

void SpreadBlocks(const Call& call, const View& target, const View& source, uint32_t rows,
                  uint32_t rowBytes) {
  RequireView(call, "dst", target, Space::kUb, kBlockBytes);
  const Access accesses[] = {{source, kRead, uint64_t{rows} * kBlockBytes},
                             {target, kWrite, uint64_t{rows} * rowBytes}};
  const Operand operands[] = {{target}, {source, 0, 1}};
  const uint64_t repeats = uint64_t{rows} * ((rowBytes + kRepeatBytes - 1) / kRepeatBytes);
  Machine& machine = Machine::Running();
  if (!machine.Issue({call, Pipe::kV, accesses, repeats, operands})) return;
  uint8_t *to = machine.Data(target), *from = machine.Data(source);
  for (uint64_t at = 0; at < uint64_t{rows} * rowBytes; at += kBlockBytes) {
    std::memcpy(to + at, from + at / rowBytes * kBlockBytes, kBlockBytes);
  }
}

}  // namespace twin
