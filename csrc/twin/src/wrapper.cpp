// From asc-devkit's compile_op.py and get_op_tiling.py, and ClearWorkspaceImpl in its kfc_comm.h.
#include "wrapper.h"

#include <cstring>

namespace twin {
namespace {

// For each vector core, the Matmul API has two queues of 64 messages in the system workspace.
constexpr uint64_t kQueueBytes = 2 * 64 * 128;
constexpr uint64_t kZerosBytes = 2 * kKiB;

View At(Space space, uint64_t address, uint64_t bytes) {
  return {space, DType::kUint8, address, address, address + bytes};
}

void Show(const Call& call, Pipe pipe, std::initializer_list<Access> accesses) {
  Machine& machine = Machine::Running();
  for (Observer* observer : machine.Observers())
    observer->Execute(machine.Current(),
                      {.call = call, .pipe = pipe, .accesses = accesses, .generated = true});
}

void BarrierAll(const Call& call) {
  Machine& machine = Machine::Running();
  for (Observer* observer : machine.Observers()) observer->Barrier(machine.Current(), call, Pipe::kAll);
}

// Each cube core zeroes the queues of its vector cores, and then a line that belongs to them.
void ClearWorkspace(const Launch& launch) {
  const Call call("clearWorkspace", reinterpret_cast<const char*>(launch.kernel.entry) + 1);
  const View zeros = At(Space::kL1, 0, kZerosBytes);
  Show(call, Pipe::kMte2, {{zeros, kWrite, kZerosBytes}});
  BarrierAll(call);
  const uint64_t vectors = launch.kernel.type == KERNEL_TYPE_MIX_AIC_1_2 ? 2 : 1;
  const uint64_t first = reinterpret_cast<uint64_t>(launch.systemWorkspace) + BlockIndex() * 4 * kQueueBytes;
  for (uint64_t done = 0; done <= vectors * kQueueBytes; done += kZerosBytes) {
    const uint64_t bytes = done < vectors * kQueueBytes ? kZerosBytes : vectors * 64;
    Show(call, Pipe::kMte3, {{zeros, kRead, bytes}, {At(Space::kGm, first + done, bytes), kWrite, bytes}});
  }
  BarrierAll(call);
}

}  // namespace

void RunWrapped() {
  const Launch& launch = Machine::Running().launch;
  if (launch.systemWorkspace && ClearsWorkspace(launch.kernel) && OnCube() &&
      BlockIndex() < launch.chip.cubeCores) {
    ClearWorkspace(launch);
  }
  const Kernel& kernel = launch.kernel;
  (OnCube() && kernel.cubeEntry ? kernel.cubeEntry : kernel.entry)(launch.arguments.data());
}

// A cube core reads the tiling with its scalar unit, and a vector core through the start of its UB.
void LoadTiling(const Call& call, const void* address, uint64_t bytes, void* tiling) {
  const View source = GlobalView(address, DType::kUint8);
  if (source.end - source.address < bytes) Refuse(call, "the host wrote a smaller tiling");
  std::memcpy(tiling, address, bytes);

  Machine& machine = Machine::Running();
  const Launch& launch = machine.launch;
  if (OnCube()) {
    for (uint64_t at = 0; at < bytes; at += 64)
      Show(call, Pipe::kS, {{At(Space::kGm, source.address + at, 1), kRead, 1}});
  } else {
    // Where the cube may already write to the UB, the copy goes above all that a kernel can use.
    const bool above =
        launch.chip.architecture == kA5.architecture && launch.kernel.type == KERNEL_TYPE_MIX_AIC_1_2;
    const uint64_t blocks = (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
    Access target(At(Space::kUb, above ? launch.chip.Bytes(Space::kUb) : 0, blocks), kWrite, blocks);
    target.defined = false;
    Show(call, Pipe::kMte2, {{source, kRead, bytes}, target});
  }
  BarrierAll(call);
}

}  // namespace twin
