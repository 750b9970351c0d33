// ChunkKdaFwd: the delta rule in chunks of 64 tokens. docs/source/chunk-algorithm.md derives it.
//
// With K and Q decayed from the start of a chunk, and Kend to its end, a chunk acts on the state S [V, K] as
//
//   R = K S^T - V      O = Q S^T + P R      S = S * decay + R^T Z
//
// where P = Aqk W and Z = W^T Kend hold the triangular solve W, and do not depend on S. The chunks pass in
// windows that fit L2, each in two or three phases:
//
//   prepare, all chunks side by side:  operands (vector) > Score (cube) > solve (vector) > Fold (cube)
//   scan, chunk after chunk:           Scan (cube) <> state (vector)
//   with an output gate:               norm (vector), on the O that the scan has left in L2
//
// UB, in KiB: in 2 x 16, out 2 x 16, three float32 tiles of 32, decay factors 4, scratch 19,
//             and on A5 the state's updates 2 x 32.
// L1, in KiB: loaded operands 2 x 160, states 2 x 32, kept sums 2 x 16, minus the identity 8.
// L0A, L0B and L0C are each used in two halves.
#include "norm_stage.h"
#include "operands.h"
#include "products.h"
#include "solve.h"
#include "state_stage.h"

namespace k3 {
namespace chunk {

// A cube core runs this with its two vector cores. In the preparation the vector cores work on the next
// chunk's operands while the cube scores this one.
class Kernel {
 public:
  __aicore__ inline Kernel(const KdaAddresses& at, const SlotAddresses& slots, GM_ADDR workspace,
                           int64_t core, const ChunkKdaFwdTiling& tiling)
      : at_(at),
        kda_(tiling.kda),
        tiling_(tiling),
        core_(core),
        workspace_(workspace, core, tiling),
        table_(slots, tiling.kda.pool, tiling.given),
        window_(Cursor(Sequences(at.offsets, kda_.packing), table_), tiling) {}

  __aicore__ inline void RunCube() {
    Products products(workspace_, at_.out, kda_);
    for (; window_.chunks > 0; EndWindow()) {
      for (int64_t step = 0; step == 0 || HasStep(step - 1); ++step) {
        if (HasStep(step)) products.Score(Pair(step));
        if (step > 0) products.Fold(Pair(step - 1));
      }
      SyncAll<false>();
      products.Scan(ChunkScans(window_, kda_, core_), window_.width);
    }
  }

  __aicore__ inline void RunVector(uint32_t side, const NormAddresses& normAt) {
    VectorPorts ports;
    const KdaInputs inputs(at_, kda_);
    SolveStage solve(ports, inputs, workspace_, side);
    OperandStage operands(ports, inputs, workspace_, kda_);
    NormStage norm(ports, normAt, at_.out, tiling_);
    ZeroUnusedOutput(ports);
    while (window_.chunks > 0) {
      Cursor cursor = window_.start;
      int64_t chunk = 0;
      TokenRange ranges[2];
      for (int64_t step = 0; step == 0 || HasStep(step - 1); ++step) {
        const int64_t item = Item(side, step);
        if (window_.Has(item)) {
          cursor.Skip(item / kda_.heads - chunk);
          chunk = item / kda_.heads;
          ranges[step % 2] = cursor.Tokens(item % kda_.heads);
          operands.Run(ranges[step % 2], item, workspace_.Staging(side, step));
        }
        if (HasStep(step)) SignalCube(kOperandsReady);
        if (step == 0) continue;
        Await(kScoresReady);
        if (window_.Has(Item(side, step - 1)))
          solve.Run(ranges[(step - 1) % 2], workspace_.Staging(side, step - 1));
        SignalCube(kSolved);
      }
      // The states load while the cube ends the preparation.
      StateStage state(ports, table_, workspace_, window_, side);
      ChunkScans scans(window_, kda_, core_);
      for (uint32_t i = 0; i < kMaxScans; ++i) state.Begin(scans[i]);
      SyncAll<false>();
      while (ChunkScan* scan = scans.Turn()) state.Step(*scan);
      const Window scanned = window_;
      EndWindow();
      if (tiling_.hasNorm) norm.Run(scanned);
    }
  }

 private:
  __aicore__ inline int64_t Item(uint32_t side, int64_t step) const {
    return window_.Item(core_, side, step);
  }
  __aicore__ inline bool HasStep(int64_t step) const { return window_.Has(Item(0, step)); }
  __aicore__ inline ItemPair Pair(int64_t step) const {
    return {step, {Item(0, step), Item(1, step)}, window_.Has(Item(1, step)) ? 2u : 1u};
  }

  __aicore__ inline void EndWindow() {
    window_.Next();
    // The next window overwrites the packs, and the norm reads what other cores have written.
    if (window_.chunks > 0 || tiling_.hasNorm) SyncAll<false>();
  }

  __aicore__ inline void ZeroUnusedOutput(VectorPorts& ports) const {
    const TokenTensor out(at_.out, kda_.out);
    for (int32_t head = GetBlockIdx(); head < kda_.heads; head += 2 * GetBlockNum()) {
      for (Sequences sequence(at_.offsets, kda_.packing); !sequence.Done(); sequence.Next()) {
        sequence.ZeroUnused(ports.outQueue, out, table_.IsPadding(sequence.Index()), head, kda_.valueDim);
      }
    }
  }

  const KdaAddresses& at_;
  const KdaArguments& kda_;
  const ChunkKdaFwdTiling& tiling_;
  const int64_t core_;
  const Workspace workspace_;
  const SlotTable table_;
  Window window_;
};

}  // namespace chunk
}  // namespace k3

extern "C" __global__ __aicore__ void chunk_kda_fwd_k3(GM_ADDR q, GM_ADDR k, GM_ADDR v, GM_ADDR gate,
                                                       GM_ADDR beta, GM_ADDR state, GM_ADDR aLog,
                                                       GM_ADDR dtBias, GM_ADDR offsets, GM_ADDR slots,
                                                       GM_ADDR resumes, GM_ADDR checkpoints,
                                                       GM_ADDR checkpointSlots, GM_ADDR outputGate,
                                                       GM_ADDR normWeight, GM_ADDR out, GM_ADDR stateOut,
                                                       GM_ADDR workspace, GM_ADDR tilingData) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  REGISTER_TILING_DEFAULT(k3::ChunkKdaFwdTiling);
  GET_TILING_DATA(tiling, tilingData);
  const k3::KernelScope scope;
  const k3::KdaAddresses at{q, k, v, gate, beta, stateOut, aLog, dtBias, offsets, slots, out};
  const k3::SlotAddresses table{stateOut, slots, resumes, checkpoints, checkpointSlots};
  GM_ADDR user = AscendC::GetUserWorkspace(workspace);
  const int64_t block = AscendC::GetBlockIdx();
  if ASCEND_IS_AIC {
    k3::chunk::Kernel(at, table, user, block, tiling).RunCube();
  } else {
    k3::chunk::Kernel(at, table, user, block / 2, tiling).RunVector(block % 2, {outputGate, normWeight});
  }
}
