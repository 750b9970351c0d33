// One launch of a kernel. Each core runs its program in order, and an instruction takes effect at once.
// Whether the hardware would also have kept that order is for the hazard checks to say.
#pragma once

#include <array>
#include <deque>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "chip.h"
#include "cube_state.h"
#include "fiber.h"
#include "function.h"
#include "modes.h"
#include "observer.h"
#include "twin/package.h"

namespace twin {

class AutoSync;

// A tensor, the tiling or the workspace.
struct Region {
  std::string name;
  uint64_t begin, end;
  bool writable;
  bool initialised;
};

struct Launch {
  const Chip& chip;
  const Kernel& kernel;
  std::vector<uint8_t*> arguments;
  std::vector<Region> regions;
  uint8_t* userWorkspace;
  uint32_t blocks;
  bool batchSchedule;
  // Only an operator's kernel is given one.
  uint8_t* systemWorkspace = nullptr;
  // Whether the kernel is built with --cce-auto-sync.
  bool autoSync = false;
};

// A core's memories and stack, which pass to the next core once it has ended.
struct Seat {
  Fiber fiber;
  std::array<std::vector<uint8_t>, kSpaces> memory;
  std::array<uint64_t, kSpaces> dirty{};
};

struct RaisedSignal {
  uint64_t signal;
  Call call;
  const Core* core;
};

struct Core {
  static constexpr int kEventIds = 8, kFlagIds = 16;
  static constexpr size_t kMaxFlagCount = 15;

  std::string Name() const { return (cube ? "cube core " : "vector core ") + std::to_string(blockIndex); }

  int index;
  bool cube;
  int64_t block;  // which it shares with its partners in a mixed launch
  int64_t subBlock;
  int64_t blockIndex;

  std::unique_ptr<Seat> seat = nullptr;
  bool ended = false;
  std::map<std::tuple<Pipe, Pipe, int>, RaisedSignal> events = {};
  // By mode and id, the flags that this core has set and others of its group have not.
  std::map<std::pair<int, int>, std::deque<RaisedSignal>> offered = {};
  // By id, the complete sets of signals that a wait may take.
  std::map<int, std::deque<std::vector<RaisedSignal>>> arrived = {};
  std::optional<std::pair<Call, int>> waitingFor = {};
  // Whether InitSocState has run, which a TPipe also does.
  bool initialised = false;
  // Its TPipe, and whether that has handed out a reserved event.
  void* allocator = nullptr;
  bool mayUseReservedEvents = false;
  // The buffers that the kernel has taken pointers into, the latest last.
  std::vector<View> exposed = {};
  std::optional<Call> letCastsSaturate = {};
  Modes modes = {};
  // How often it has refreshed its scalar cache since it last did more than read.
  uint32_t polls = 0;
  // The memories that have a LocalMemAllocator.
  std::array<bool, kSpaces> claimed = {};
  CubeState cubeState = {};
};

class Machine {
 public:
  // Without `computes`, instructions are checked and observed, but move no data.
  Machine(const Launch& launch, bool computes);
  ~Machine();

  void Observe(Observer& observer) { observers_.push_back(&observer); }
  // Returns the reports: none if all went well.
  std::vector<std::string> Run();

  // For the units.
  static Machine& Running() { return *running_; }
  static bool IsRunning() { return running_; }
  Core& Current() { return *current_; }
  const std::vector<Observer*>& Observers() const { return observers_; }
  uint64_t NewSignal() { return signals_++; }
  // Checks an instruction and shows it to the observers. Returns whether to carry it out.
  bool Issue(const Instruction& instruction);
  void CheckAccess(const Call& call, const Access& access);
  // A barrier, or an event with its wait, that takes no id: one inside a routine, or one that the compiler
  // inserts.
  void Order(const Call& call, Pipe from, Pipe to);
  // The bytes that this kernel may use.
  uint32_t Capacity(Space space) const;
  bool Computes() const { return computes_; }
  void RequirePipe(const Call& call, Pipe pipe);
  uint8_t* Data(const View& view, Core* owner = nullptr);
  // Far outside the UB, for a pointer to anything else.
  uint64_t UbAddress(const void* pointer) {
    return reinterpret_cast<uint64_t>(pointer) - reinterpret_cast<uint64_t>(Data({Space::kUb}));
  }
  std::string Describe(Space space, uint64_t address) const;
  // The launch goes on, and fails in the end. Each pair of sites is reported once.
  void Report(const std::string& text, const void* site, const void* otherSite = nullptr);
  bool HasReported(const void* site, const void* otherSite) const {
    return reported_.contains({site, otherSite});
  }
  [[noreturn]] void Stop(const std::string& text);

  const Launch& launch;
  std::vector<Core> cores;
  std::optional<bool> syncAllHasItsFlags;
  // No core gives way to another within a vector function, so one serves them all.
  Function function;

 private:
  static inline Machine* running_;

  void Seat(Core& core);
  void Unseat(Core& core);
  void ReportLeftovers(const Core& core);

  const bool computes_;
  Core* current_ = nullptr;
  std::unique_ptr<AutoSync> autoSync_;
  std::vector<Observer*> observers_;
  std::vector<std::string> reports_;
  std::set<std::pair<const void*, const void*>> reported_;
  uint64_t signals_ = 0;
  bool stopped_ = false;
};

std::string Format(const char* format, ...) __attribute__((format(printf, 1, 2)));
// "<library>+0x…", which the caller resolves with addr2line.
std::string PlaceOf(const void* site);
// "Name on vector core 3 at " and the place.
std::string Describe(const Core& core, const Call& call);
std::string CounterOverflow(int flag);

void RequireView(const Call& call, const char* operand, const View& view, Space space, uint32_t alignment);
void RequireType(const Call& call, DType type, std::initializer_list<DType> accepted);

}  // namespace twin
