// Holds the flags between cores to the vendor's rules in every order that the synchronisation allows.
//
// A round is one set by each sender, and then one wait by each receiver. A flag is only a counter, and the
// vendor promises no order among a core's sets, so nothing but its waits shows that a round is over.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "machine.h"
#include "scalar_cache.h"

namespace twin {

// A step of one pipe, which a clock may have passed.
struct Moment {
  bool Before(const Clock& clock) const { return ticket <= clock[agent]; }

  uint32_t agent;
  Ticket ticket;
};

class FlagHazards {
 public:
  explicit FlagHazards(Machine& machine) : machine_(machine) {}

  // Each clock holds what is sure to be done before the call takes effect.
  void Set(const Core& core, const Call& call, Pipe pipe, const Flag& flag, const Clock& clock);
  void Wait(const Core& core, const Call& call, Pipe pipe, int id, const Clock& clock, Moment moment);

 private:
  struct Round {
    int mode;
    // One of its sets.
    const Core* core;
    Call call;
    // By receiver.
    std::map<const Core*, std::optional<Moment>> waits = {};
    // Until it is complete: how many have set it, and all that is done before the last set.
    size_t sets = 0;
    Clock clock = {};
  };
  // Those who set a flag together: its mode, and the first of them.
  using Group = std::pair<int, const Core*>;
  struct Use {
    Call call;
    Pipe pipe;
  };
  // One flag of one core.
  struct Counter {
    std::map<Group, size_t> sets;
    std::map<Group, const Round*> latest;
    std::deque<Round*> arrived;
    std::optional<Use> lastSet, lastWait;
    Clock clockOfLastSet;
    Moment momentOfLastWait;
  };

  static bool IsOver(const Round& round, const Core& core, const Clock& clock);
  // `owner` takes part in `round`, which `core` sets.
  void Enter(const Core& owner, const Group& group, const Round& round, const Core& core, const Call& call,
             int id, const Clock& clock);
  void Report(const std::string& rule, const Core& other, const Call& earlier, const Core& core,
              const Call& call);

  Machine& machine_;
  std::map<std::pair<const Core*, int>, Counter> counters_;
  std::map<std::pair<Group, int>, std::deque<Round>> rounds_;
};

}  // namespace twin
