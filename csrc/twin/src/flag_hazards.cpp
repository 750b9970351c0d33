#include "flag_hazards.h"

#include <algorithm>
#include <functional>

namespace twin {

// For a receiver that is its own wait, and for any other core the waits of all.
bool FlagHazards::IsOver(const Round& round, const Core& core, const Clock& clock) {
  const auto done = [&](const auto& wait) { return wait.second && wait.second->Before(clock); };
  const auto own = round.waits.find(&core);
  return own != round.waits.end() ? done(*own) : std::ranges::all_of(round.waits, done);
}

void FlagHazards::Set(const Core& core, const Call& call, Pipe pipe, const Flag& flag, const Clock& clock) {
  const Group group(flag.mode, flag.senders.front());
  std::deque<Round>& rounds = rounds_[{group, flag.id}];
  Counter& counter = counters_[{&core, flag.id}];
  const size_t number = counter.sets[group]++;
  if (number == rounds.size()) {
    rounds.push_back({.mode = flag.mode, .core = &core, .call = call, .clock = clock});
    for (const Core* receiver : flag.receivers) rounds.back().waits[receiver];
  }
  Round& round = rounds[number];
  Enter(core, group, round, core, call, flag.id, clock);

  if (number >= Core::kMaxFlagCount && !IsOver(rounds[number - Core::kMaxFlagCount], core, clock))
    machine_.Report(CounterOverflow(flag.id) + "\n  " + Describe(core, call), call.site);
  // A wait cannot tell two sets apart, so the second must promise all that the first does.
  if (counter.lastSet && counter.lastSet->pipe != pipe &&
      !std::ranges::equal(counter.clockOfLastSet, clock, std::less_equal())) {
    Report(Format("reused flag: a set of flag %d on pipe %s can overtake the last one, on pipe %s", flag.id,
                  NameOf(pipe), NameOf(counter.lastSet->pipe)),
           core, counter.lastSet->call, core, call);
  }
  counter.lastSet = {call, pipe};
  counter.clockOfLastSet = clock;

  Join(round.clock, clock);
  if (++round.sets < flag.senders.size()) return;
  for (const Core* receiver : flag.receivers) {
    if (receiver->cube != core.cube) Enter(*receiver, group, round, core, call, flag.id, round.clock);
    counters_[{receiver, flag.id}].arrived.push_back(&round);
  }
  round.clock = Clock();
}

void FlagHazards::Enter(const Core& owner, const Group& group, const Round& round, const Core& core,
                        const Call& call, int id, const Clock& clock) {
  std::map<Group, const Round*>& latest = counters_[{&owner, id}].latest;
  for (const auto& [_, other] : latest) {
    if (other->mode == round.mode || IsOver(*other, owner, clock)) continue;
    Report(Format("reused flag: flag %d is set in mode %d while its use in mode %d may not be over", id,
                  round.mode, other->mode),
           *other->core, other->call, core, call);
  }
  latest[group] = &round;
}

void FlagHazards::Wait(const Core& core, const Call& call, Pipe pipe, int id, const Clock& clock,
                       Moment moment) {
  Counter& counter = counters_[{&core, id}];
  if (counter.lastWait && counter.lastWait->pipe != pipe && !counter.momentOfLastWait.Before(clock)) {
    Report(Format("reused flag: a wait for flag %d on pipe %s can overtake the last one, on pipe %s", id,
                  NameOf(pipe), NameOf(counter.lastWait->pipe)),
           core, counter.lastWait->call, core, call);
  }
  counter.lastWait = {call, pipe};
  counter.momentOfLastWait = moment;
  counter.arrived.front()->waits[&core] = moment;
  counter.arrived.pop_front();
}

void FlagHazards::Report(const std::string& rule, const Core& other, const Call& earlier, const Core& core,
                         const Call& call) {
  if (machine_.HasReported(call.site, earlier.site)) return;
  machine_.Report(rule + "\n  " + Describe(other, earlier) + "\n  " + Describe(core, call), call.site,
                  earlier.site);
}

}  // namespace twin
