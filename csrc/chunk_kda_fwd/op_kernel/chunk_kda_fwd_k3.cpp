// ChunkKdaFwd: the delta rule in chunks of 64 tokens. docs/source/chunk-algorithm.md derives it.
//
// With K and Q decayed from the start of a chunk, and Kend to its end, a chunk acts on the state S [V, K] as
//
//   R = K S^T - V      O = Q S^T + P R      S = S * decay + R^T Z
//
// where P = Aqk W and Z = W^T Kend hold the triangular solve W, and do not depend on S. So all chunks can be
// prepared side by side, and only the scan goes chunk after chunk:
//
//   prepare   any convolution, and operands (vector) > Score (cube) > solve (vector) > Join and Fold (cube)
//   scan      on the cube, with the state in L0C from a sequence's first chunk to its last
//   norm      with an output gate, on the vector cores
//
// In each step, every vector core prepares one chunk of one head. The scan follows a step or more behind,
// while the packs are still in L2. It needs those of all cores, which meetings.h tells it of. The numbers are
// steps:
//
//   vector    operands 2    solve 1       operands 3    solve 2       operands 4    solve 3
//   cube      Score 1, Fold 0    scan 0   Score 2, Fold 1    scan 1   Score 3, Fold 2    scan 2
//
// UB, in KiB: in 2 x 16, out 2 x 16, three float32 tiles of 32, decay factors 4, scratch 19.
//     With A5's registers: in 2 x 49, out 2 x 40, keys 2 x 32, factors 6.
// L1: identities 9, operands 2 x 72, packs 3 x 96 (Fold takes the third), kept sums 2 x 16, the state 2 x 16.
// L0C: two sums of 32, and two states of 32. Each of the cube's stages has its own plan for L0A and L0B.
#include "basic_stages.h"
#include "products.h"
#include "scan.h"
#if K3_VECTOR_REGISTERS
#include "register_stages.h"
#endif

namespace k3 {
namespace chunk {

// A cube core runs this with its two vector cores.
class Kernel {
 public:
  __aicore__ inline Kernel(const KdaAddresses& at, const SlotAddresses& slots, GM_ADDR workspace,
                           int32_t core, const ChunkKdaFwdTiling& tiling)
      : at_(at),
        kda_(tiling.kda),
        tiling_(tiling),
        core_(core),
        workspace_(workspace, core),
        table_(slots, tiling.kda.pool, tiling.given),
        first_(Sequences(at.offsets, kda_.packing), table_, tiling),
        items_(Sequences(at.offsets, kda_.packing), table_, kda_.heads) {}

  __aicore__ inline void RunCube() {
    CubePorts ports(workspace_, kda_.gate);
    if (items_.count == 0) return;
    Products products(ports, workspace_, items_, kda_.gate, core_);
    Scan scan(ports, workspace_, first_, items_, table_, at_, tiling_, core_);
    Meetings meetings(items_.steps);
    // Two more meetings tell of the last steps' scan.
    for (int32_t step = 0; step <= items_.steps + 2; ++step) {
      products.Prefetch(step);
      scan.Prefetch(meetings);
      products.Run(step);
      if (step > 0) meetings.Arrive();
      scan.Run(meetings);
    }
    meetings.AwaitAll(meetings.Arrived());
  }

  template <typename Stages>
  __aicore__ inline void RunVector(uint32_t side, GM_ADDR convWeight, GM_ADDR convPool,
                                   const NormInputs& norm) {
    const KdaInputs inputs(at_, kda_);
    const ConvInputs conv(convWeight, convPool, inputs, norm.out, table_, tiling_);
    Stages stages(inputs, conv, norm, kda_, side);
    StoreIdentities(workspace_, side, stages.ports.outQueue, Stages::Spare());
    stages.ClearScores(workspace_, side);
    ZeroUnusedOutput(stages.ports.outQueue);
    if (items_.count == 0) return;
    Cursor prepared(first_), normed(first_);
    Item items[2];
    for (int32_t step = 0; step < items_.steps + kRingSteps; ++step) {
      // This step's packs replace those of an old one, whose outputs are then ready too.
      const int32_t old = step - kRingSteps;
      if (old >= 0) Await(kStepScanned);
      // The registers write the operands straight into L1, where each side has one slot.
      if (UsesRegisters(kda_.gate) && step > 0 && step < items_.steps) Await<PIPE_MTE3>(kOperandsUsed);

      const int32_t number = items_.Of(core_, side, step);
      Item& item = items[step % 2];
      if (items_.Has(number)) {
        item = prepared.Find(number);
        item.staging = workspace_.Staging(side, step);
        item.pack = workspace_.Pack(number);
        stages.Operands(item, step);
      }
      if (step < items_.steps + (UsesRegisters(kda_.gate) ? 2 : 0)) SignalCube(kOperandsReady);
      if (items_.Has(number)) conv.SaveStates(stages.ports, item);
      if (const int32_t scanned = items_.Of(core_, side, old); tiling_.hasNorm && items_.Has(scanned))
        stages.Norm(normed.Find(scanned).tokens);

      // The cube has scored the last step meanwhile.
      if (step > 0 && step <= items_.steps) {
        Await(kScoresReady);
        if (items_.Has(items_.Of(core_, side, step - 1))) stages.Solve(items[(step - 1) % 2], step - 1);
        if (!UsesRegisters(kda_.gate)) SignalCube(kSolved);
      }
    }
  }

 private:
  template <typename OutQueue>
  __aicore__ inline void ZeroUnusedOutput(OutQueue& outQueue) const {
    const TokenTensor out(at_.out, kda_.out);
    for (int32_t head = GetBlockIdx(); head < kda_.heads; head += 2 * GetBlockNum()) {
      for (Sequences sequence(at_.offsets, kda_.packing); !sequence.Done(); sequence.Next())
        sequence.ZeroUnused(outQueue, out, table_.IsPadding(sequence.Index()), head, kda_.valueDim);
    }
  }

  const KdaAddresses& at_;
  const KdaArguments& kda_;
  const ChunkKdaFwdTiling& tiling_;
  const int32_t core_;
  const Workspace workspace_;
  const SlotTable table_;
  const Cursor first_;
  const Items items_;
};

}  // namespace chunk
}  // namespace k3

extern "C" __global__ __aicore__ void chunk_kda_fwd_k3(
    GM_ADDR q, GM_ADDR k, GM_ADDR v, GM_ADDR gate, GM_ADDR beta, GM_ADDR state, GM_ADDR aLog, GM_ADDR dtBias,
    GM_ADDR offsets, GM_ADDR slots, GM_ADDR resumes, GM_ADDR checkpoints, GM_ADDR checkpointSlots,
    GM_ADDR outputGate, GM_ADDR normWeight, GM_ADDR convWeight, GM_ADDR convState, GM_ADDR out,
    GM_ADDR stateOut, GM_ADDR convStateOut, GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(k3::ChunkKdaFwdTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::KdaAddresses at{q, k, v, gate, beta, stateOut, aLog, dtBias, offsets, slots, out};
  const k3::SlotAddresses table{stateOut, slots, resumes, checkpoints, checkpointSlots};
  GM_ADDR user = AscendC::GetUserWorkspace(workspace);
  const int32_t block = AscendC::GetBlockIdx();
  if ASCEND_IS_AIC {
    k3::chunk::Kernel(at, table, user, block, tiling).RunCube();
  } else {
    k3::chunk::Kernel kernel(at, table, user, block / 2, tiling);
    const k3::chunk::NormInputs norm{
        {out, tiling.kda.out}, {outputGate, tiling.outputGate}, k3::Global(normWeight), tiling.normEpsilon};
#if K3_VECTOR_REGISTERS
    if (k3::chunk::UsesRegisters(tiling.kda.gate))
      return kernel.RunVector<k3::chunk::RegisterStages>(block % 2, convWeight, convStateOut, norm);
#endif
    kernel.RunVector<k3::chunk::BasicStages>(block % 2, convWeight, convStateOut, norm);
  }
}
