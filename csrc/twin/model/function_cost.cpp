// Instructions are dispatched in order, each with a fresh register for its result, until the registers or the
// queue run out. Each cycle, the oldest ones whose sources have arrived start on a port that can take them.
// So a long chain of dependent instructions is slow although the ports are idle: it fills the registers.
#include "function_cost.h"

#include <algorithm>
#include <limits>
#include <vector>

namespace twin::model {
namespace {

constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

struct Job {
  const RegisterStep* step;
  const RegisterTiming* timing;
  int cycles;       // for which it holds its unit
  int readers = 0;  // that have yet to start
  int64_t arrival = kNever;
};

struct ArithmeticPort {
  // When the port, and each of its units, takes another instruction.
  int64_t free = 0, simpleFree = 0, specialFree = 0;
  // When each of the instructions in flight ends.
  std::array<int64_t, kInFlightOnPort> ends{};
};

Job JobOf(const RegisterStep& step) {
  const auto found = std::ranges::find(kRegisterTimings, step.call.name, &RegisterTiming::name);
  const RegisterTiming& timing = found == std::end(kRegisterTimings) ? kRegisterTimings[0] : *found;
  const bool ofFloats = step.type == DType::kFloat || step.type == DType::kBFloat16;
  if (step.bankDepth) return {&step, &timing, std::max<int>(kStridedAccessCycles, step.bankDepth)};
  if (step.kind != RegisterStep::kCompute) return {&step, &timing, step.registers};
  const double cycles =
      !ofFloats && timing.slowerOnIntegers ? kA5IntegerCycles : RateNamed(timing.name).a5Wide;
  return {&step, &timing, static_cast<int>(cycles)};
}

class Schedule {
 public:
  explicit Schedule(const Function& function) {
    for (const RegisterStep& step : function.steps) {
      jobs_.push_back(JobOf(step));
      ForSources(jobs_.back(), [](Job& source) { ++source.readers; });
    }
  }

  int64_t Run() {
    for (; next_ < jobs_.size() || !queue_.empty(); ++now_) {
      freeRegisters_ += std::erase(releases_, now_);
      accesses_ = ubFree_ > now_ ? 0 : kUbAccesses;
      std::erase_if(queue_, [&](Job* job) { return TryToStart(*job); });
      for (int i = 0; i < kDispatchWidth && TryToDispatch(); ++i) ++next_;
    }
    return end_;
  }

 private:
  template <typename Visit>
  void ForSources(const Job& job, Visit visit) {
    for (uint32_t source : job.step->sources) {
      if (source) visit(jobs_[source - 1]);
    }
  }

  static int Results(const Job& job) {
    return job.step->kind == RegisterStep::kStore ? 0 : job.step->registers;
  }

  bool TryToDispatch() {
    if (next_ == jobs_.size()) return false;
    Job& job = jobs_[next_];
    if (job.step->kind == RegisterStep::kBarrier) return queue_.empty() && now_ >= end_;
    // A function with more live values than registers would spill. That is not modelled, and it goes on.
    if (!queue_.empty() && (freeRegisters_ < Results(job) || waiting_ == kRegisterQueueDepth)) return false;
    freeRegisters_ -= Results(job);
    waiting_ += job.step->kind != RegisterStep::kLoad;
    queue_.push_back(&job);
    return true;
  }

  bool TryToStart(Job& job) {
    bool ready = true;
    ForSources(job, [&](const Job& source) { ready &= source.arrival <= now_; });
    if (!ready || !(job.step->kind == RegisterStep::kCompute ? TakePort(job) : TakeUb(job))) return false;
    waiting_ -= job.step->kind != RegisterStep::kLoad;
    job.arrival = now_ + job.timing->latency - kForwarding;
    end_ = std::max(end_, now_ + job.timing->latency);
    const auto release = [&](const Job& dead) {
      if (dead.readers == 0) releases_.insert(releases_.end(), Results(dead), now_ + kRegisterRelease);
    };
    release(job);
    ForSources(job, [&](Job& source) {
      --source.readers;
      release(source);
    });
    return true;
  }

  bool TakeUb(const Job& job) {
    const bool stores = job.step->kind == RegisterStep::kStore;
    const int accesses = job.step->bankDepth ? kUbAccesses : stores ? 1 : job.cycles;
    if (accesses_ < accesses || (stores && storeFree_ > now_)) return false;
    accesses_ -= accesses;
    if (stores) storeFree_ = now_ + job.cycles;
    if (job.step->bankDepth) ubFree_ = now_ + job.cycles;
    return true;
  }

  bool TakePort(const Job& job) {
    // The last port first, since some instructions have only the first.
    for (int i = job.timing->unit == RegisterTiming::kFirstPort ? 0 : kArithmeticPorts - 1; i >= 0; --i) {
      ArithmeticPort& port = ports_[i];
      int64_t& unitFree = job.timing->unit == RegisterTiming::kSpecial ? port.specialFree : port.simpleFree;
      int64_t& end = *std::ranges::min_element(port.ends);
      if (std::max({port.free, unitFree, end}) > now_) continue;
      port.free = now_ + 1;
      unitFree = now_ + job.cycles;
      end = now_ + job.timing->latency;
      return true;
    }
    return false;
  }

  std::vector<Job> jobs_;
  size_t next_ = 0;
  std::vector<Job*> queue_;
  int waiting_ = 0;  // in the queue, but for loads, which have their own
  int freeRegisters_ = kPhysicalRegisters;
  std::vector<int64_t> releases_;
  std::array<ArithmeticPort, kArithmeticPorts> ports_;
  int accesses_ = 0;  // left in this cycle
  int64_t now_ = 0, end_ = 0, storeFree_ = 0, ubFree_ = 0;
};

}  // namespace

double CostOfFunction(const Function& function, const Constants& constants) {
  return constants.vectorStartup + Schedule(function).Run();
}

}  // namespace twin::model
