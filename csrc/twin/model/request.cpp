#include "request.h"

#include <dlfcn.h>

#include "../src/platform.h"
#include "recorder.h"
#include "timeline.h"

namespace twin::model {
namespace {

struct Request {
  bool computes, guessesDoubled, warmL2;
  uint64_t slices;
  // Null for the default part of each kernel's chip.
  const Part* part;
};

thread_local std::optional<Request> request;
// A line of JSON for each launch.
thread_local std::string answer;

const Part& DefaultPart(const Chip& chip) {
  return chip.architecture == kA5.architecture ? kDefaultA5 : kDefaultA3;
}

std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  for (unsigned char letter : text) {
    quoted +=
        letter < ' ' || letter == '"' || letter == '\\' ? Format("\\u%04x", letter) : Format("%c", letter);
  }
  return quoted + '"';
}

template <typename Items, typename Write>
std::string List(const Items& items, Write write) {
  std::string list(1, '[');
  for (const auto& item : items) list.append(list.size() > 1, ',').append(write(item));
  return list += ']';
}

// All the steps that one call in the kernel's code became, on one pipe.
struct Site {
  const Step* step;
  Timeline::Total total;
  double conflicts = 0;
};

std::string Json(const Site& site) {
  Dl_info library{};
  dladdr(site.step->call.site, &library);
  // The site is a return address, which may already belong to the next line.
  const long offset =
      static_cast<const char*>(site.step->call.site) - 1 - static_cast<char*>(library.dli_fbase);
  const Pipe pipe = site.step->pipe == Pipe::kAll ? Pipe::kS : site.step->pipe;
  return Format("[") + Quoted(library.dli_fname) +
         Format(R"(,%ld,"%s",%d,"%s",%lu,%.1f,%.1f,%.1f])", offset, site.step->call.name, site.total.cube,
                NameOf(pipe), site.total.executions, site.total.busy, site.conflicts, site.total.waited);
}

std::string Json(const Program& program, const Timeline& timeline, const Constants& c) {
  std::vector<Site> sites;
  std::vector<size_t> siteOfStep;
  std::map<std::tuple<const void*, Pipe, bool>, size_t> numbers;
  for (const Step& step : program.steps) {
    const Timeline::Total& total = timeline.steps[siteOfStep.size()];
    const auto [entry, fresh] = numbers.try_emplace({step.call.site, step.pipe, total.cube}, sites.size());
    if (fresh) sites.push_back({&step, {.cube = total.cube}});
    Site& site = sites[siteOfStep.emplace_back(entry->second)];
    site.total.executions += total.executions;
    site.total.busy += total.busy;
    site.total.waited += total.waited;
    site.conflicts += total.executions * step.conflicts;
  }
  const auto core = [](const Timeline::CoreUse& use) {
    return Format("[%d,", use.cube) + List(use.busy, [](double cycles) { return Format("%.1f", cycles); }) +
           "]";
  };
  const auto slice = [&](const Timeline::Slice& each) {
    return Format("[%u,%zu,%.2f,%.2f]", each.core, siteOfStep[each.step], each.start, each.end);
  };
  return Format(R"({"megahertz":%g,"launch_us":%g,"cycles":%.1f,"memory":[%lu,%.1f],"l2":[%lu,%.1f],)",
                c.megahertz, c.launchUs + c.launchUsPerCore * timeline.cores.size(), timeline.cycles,
                timeline.memoryBytes, timeline.memoryBytes / c.MemoryRate(), timeline.l2Bytes,
                timeline.l2Bytes / c.L2Rate()) +
         "\"cores\":" + List(timeline.cores, core) +
         ",\"sites\":" + List(sites, [](const Site& site) { return Json(site); }) +
         ",\"slices\":" + List(timeline.slices, slice) + "}\n";
}

// The peaks are what no kernel can beat: a launch's microseconds, then bytes and 16-bit operations in one.
std::string Json(const Part& part) {
  const Constants c = Constants::Of(part);
  return R"({"names":)" + Quoted(part.names) +
         Format(
             R"(,"chip":"%s","default":%d,"cube_cores":%u,"megahertz":%g,"l2_mib":%lu,"peaks":[%g,%f,%f]})",
             part.family.name, part.names == DefaultPart(part.family).names, c.cubeCores, c.megahertz,
             part.l2MiB, c.launchUs, c.MemoryRate() * c.megahertz,
             2.0 * 16 * 16 * 16 * c.cubeCores * c.megahertz);
}

}  // namespace

bool IsDry() { return request && !request->computes; }

std::vector<std::string> Run(Machine& machine) {
  if (!request) return machine.Run();
  const Chip& chip = machine.launch.chip;
  const Part& part = request->part ? *request->part : DefaultPart(chip);
  if (part.family.architecture != chip.architecture)
    return {Format("the part to model is an %s, and this kernel is for an %s", part.family.name, chip.name)};
  Constants constants = Constants::Of(part);
  if (request->guessesDoubled) constants = constants.WithGuessesDoubled();

  Recorder recorder(machine, constants);
  machine.Observe(recorder);
  if (std::vector<std::string> reports = machine.Run(); !reports.empty()) return reports;
  L2 l2(recorder.program, constants.l2Bytes);
  if (request->warmL2) {
    Program earlier = recorder.program;
    Play(earlier, constants, l2, 0);
  }
  const Timeline timeline = Play(recorder.program, constants, l2, request->slices);
  if (!timeline.ended)
    return {"deadlock: a full instruction queue holds back a flag that another core awaits"};
  answer += Json(recorder.program, timeline, constants);
  return {};
}

#pragma GCC visibility push(default)
extern "C" {

// Returns false if this thread is being timed already. `part` is a row of twinModelParts, or negative.
bool twinModelBegin(bool computes, bool guessesDoubled, bool warmL2, uint64_t slices, int part) {
  if (request) return false;
  request = {computes, guessesDoubled, warmL2, slices, part < 0 ? nullptr : &kParts[part]};
  if (request->part) modelledChip = request->part->AsChip();
  answer = {};
  return true;
}

const char* twinModelEnd() {
  request.reset();
  modelledChip.reset();
  return answer.c_str();
}

const char* twinModelParts() {
  static const std::string parts = List(kParts, [](const Part& part) { return Json(part); });
  return parts.c_str();
}
}
#pragma GCC visibility pop

}  // namespace twin::model
