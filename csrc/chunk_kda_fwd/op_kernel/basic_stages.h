// The vector stages in the basic API. They leave the rest of the solve to the cube.
#pragma once

#include "norm_stage.h"
#include "operands.h"
#include "solve.h"

namespace k3 {
namespace chunk {

class BasicStages {
 public:
  __aicore__ inline BasicStages(const KdaInputs& inputs, const ConvInputs& conv, const NormInputs& norm,
                                const KdaArguments& kda, uint32_t)
      : operands_(ports, inputs, conv, kda), solve_(ports), norm_(norm) {}

  __aicore__ static inline Floats Spare() { return TileQ::Get(); }
  // The cube writes only their lower blocks.
  __aicore__ inline void ClearScores(const Workspace& workspace, uint32_t side) {
    for (int32_t step = 0; step < 2; ++step)
      ports.outQueue.StoreZeros(
          Matrix(workspace.Staging(side, step)[kStagingScores], kLeftRows, kChunk * sizeof(float)));
  }
  __aicore__ inline void Operands(const Item& item, int32_t step) {
    operands_.Run(item, MinusBeta::Get(step % 2));
  }
  __aicore__ inline void Solve(const Item& item, int32_t step) { solve_.Run(item, MinusBeta::Get(step % 2)); }
  __aicore__ inline void Norm(const TokenRange& tokens) { GatedNorm(ports, norm_, tokens); }

  VectorPorts ports;

 private:
  OperandStage operands_;
  SolveStage solve_;
  const NormInputs& norm_;
};

}  // namespace chunk
}  // namespace k3
