// Addresses, and the scalar unit's loads and stores.
#include <cstring>

#include "machine.h"
#include "mutation.h"

namespace twin {

View LocalView(const Call& call, Space space, DType type, uint64_t address, uint64_t bytes) {
  if (space == Space::kGm || space == Space::kNone)
    Refuse(call, "the twin has no on-chip memory at this position");
  const View view{space, type, address, address, address + bytes};
  RequireView(call, "the buffer", view, space, kBlockBytes);
  const uint32_t capacity = Machine::Running().Capacity(space);
  if (view.end > capacity)
    Refuse(call, "overflow: the buffer ends at %lu, and %s holds %u bytes", view.end, NameOf(space),
           capacity);
  return view;
}

View GlobalView(const void* pointer, DType type) {
  const uint64_t address = reinterpret_cast<uint64_t>(pointer);
  // Views of one storage overlap. The tensor that starts here is meant, or else the one that reaches
  // furthest.
  const auto fit = [&](uint64_t begin, uint64_t end) {
    return std::pair(begin == address && end > address, end);
  };
  View view{Space::kGm, type, address, address, address};
  for (const Region& region : Machine::Running().launch.regions) {
    if (region.begin <= address && fit(region.begin, region.end) > fit(view.begin, view.end)) {
      view.begin = region.begin;
      view.end = region.end;
    }
  }
  return view;
}

uint64_t HostAddress(const Call& call, const View& view) {
  RequireView(call, "the tensor", view, Space::kUb, 1);
  Machine& machine = Machine::Running();
  uint8_t* data = machine.Data(view);
  uint64_t& dirty = machine.Current().seat->dirty[static_cast<int>(Space::kUb)];
  dirty = std::max(dirty, std::min<uint64_t>(view.end, machine.Capacity(Space::kUb)));
  std::vector<View>& exposed = machine.Current().exposed;
  std::erase_if(exposed,
                [&](const View& other) { return other.begin == view.begin && other.end == view.end; });
  exposed.push_back(view);
  return reinterpret_cast<uint64_t>(data);
}

View ViewAt(const Call& call, uint64_t hostAddress, DType type) {
  Machine& machine = Machine::Running();
  const uint64_t address = machine.UbAddress(reinterpret_cast<const void*>(hostAddress));
  const std::vector<View>& exposed = machine.Current().exposed;
  for (auto buffer = exposed.rbegin(); buffer != exposed.rend(); ++buffer) {
    if (buffer->begin <= address && address < buffer->end)
      return {Space::kUb, type, address, buffer->begin, buffer->end};
  }
  Refuse(call, "out of bounds: an address lies in no tensor whose GetPhyAddr the kernel has called");
}

namespace {

uint8_t* IssueScalar(const Call& call, const View& view, bool write) {
  RequireView(call, "the element", view, view.space == Space::kGm ? Space::kGm : Space::kUb,
              SizeOf(view.type));
  Machine& machine = Machine::Running();
  const Access access(view, write, SizeOf(view.type));
  // Loads happen even in a dry run, since offsets and slots steer the kernel.
  return machine.Issue({call, Pipe::kS, {&access, 1}}) || !write ? machine.Data(view) : nullptr;
}

}  // namespace

void ScalarLoad(const Call& call, const View& source, void* value) {
  std::memcpy(value, IssueScalar(call, source, kRead), SizeOf(source.type));
}

void ScalarStore(const Call& call, const View& target, const void* value) {
  if (uint8_t* data = IssueScalar(call, target, kWrite)) std::memcpy(data, value, SizeOf(target.type));
}

void RefreshScalarCache(const Call& call, const View* line) {
  if (mutation::FateOf(call) != mutation::Fate::kKept) return;
  Machine& machine = Machine::Running();
  // A core gives way only when it waits for a flag, so such a loop would never end.
  if (++machine.Current().polls > 100'000)
    Refuse(call, "deadlock: the twin cannot run a core that polls global memory; wait for a flag instead");
  for (Observer* observer : machine.Observers()) {
    observer->Refresh(machine.Current(), call, line ? std::optional(line->address) : std::nullopt);
  }
}

}  // namespace twin
