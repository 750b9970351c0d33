"""Kimi Delta Attention, from the projections' outputs to the input of `o_proj`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vllm_ascend_k3 import ops
from vllm_ascend_k3.layers.kda_step import Decodes, KdaStep, Prefills

# Also the step of the offsets at which a prefill can leave a checkpoint.
CHUNK_SIZE = 64


@dataclass(frozen=True)
class KdaCore:
    """One layer's weights and state pools, for the H heads of this rank."""

    conv_weight: Tensor  # float32 [W, 3·H·D], the channels of q, k and v in turn
    norm_weight: Tensor  # float32 [D]
    epsilon: float
    A_log: Tensor  # [H]
    dt_bias: Tensor  # [H·D]
    lower_bound: float | None  # None selects the softplus gate
    conv_pool: Tensor  # [slots, W - 1 + drafts, 3·H·D]
    state_pool: Tensor  # [slots, H, V, K]
    record_pool: Tensor | None = None  # With replay: float32 [requests, H, 3, 1 + drafts, D]

    def __call__(
        self, qkv: Tensor, gate: Tensor, beta: Tensor, output_gate: Tensor, step: KdaStep,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Advance every request of a step, and return the outputs [T, H, D], in `out` if that is given.

        `qkv` [T, 3·H·D], both gates [T, H, D] and `beta` [T, H] are raw projections. Padding gives zeros.
        """
        inputs, null_slot = (qkv, gate, beta, output_gate), step.null_slot
        out = gate.new_empty(gate.shape) if out is None else out
        # The operators zero the rows behind their last sequence, so a step of one kind is never cut.
        if step.prefills is None:
            return out.zero_() if step.decodes is None else self._decode(inputs, step.decodes, null_slot, out)
        if step.decodes is None:
            return self._prefill(inputs, step.prefills, null_slot, out)
        end, start = step.decode_end, step.prefill_start
        interleaved = end > start  # Then each kind gives zeros in the rows of the other.
        target = None if interleaved else out[:end]
        decoded = self._decode([x[:end] for x in inputs], step.decodes, null_slot, target)
        self._prefill([x[start:] for x in inputs], step.prefills, null_slot, out[start:])
        if interleaved:
            out[:start] = decoded[:start]
            out[start:end].add_(decoded[start:])
        return out

    def _decode(
        self, inputs: Sequence[Tensor], decodes: Decodes, null_slot: int, out: Tensor | None
    ) -> Tensor:
        qkv, gate, beta, output_gate = inputs
        return ops.npu_kda_decode(
            qkv,
            gate,
            beta,
            output_gate,
            self.conv_weight,
            self.norm_weight,
            self.A_log,
            self.dt_bias,
            self.conv_pool,
            self.state_pool,
            decodes.cu_seqlens,
            decodes.slots,
            num_accepted_tokens=decodes.accepted,
            record_pool=self.record_pool,
            lower_bound=self.lower_bound,
            epsilon=self.epsilon,
            null_slot=null_slot,
            out=out,
        )

    def _prefill(self, inputs: Sequence[Tensor], prefills: Prefills, null_slot: int, out: Tensor) -> Tensor:
        qkv, gate, beta, output_gate = inputs
        q, k, v = qkv.unflatten(1, (3, *gate.shape[1:])).unbind(1)
        return ops.npu_chunk_kda_fwd(
            q,
            k,
            v,
            gate,
            beta,
            q.shape[-1] ** -0.5,
            CHUNK_SIZE,
            "TND",
            safe_gate=self.lower_bound is not None,
            lower_bound=self.lower_bound,
            use_gate_in_kernel=True,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            state_pool=self.state_pool,
            output_gate=output_gate,
            norm_weight=self.norm_weight,
            epsilon=self.epsilon,
            conv_weight=self.conv_weight,
            conv_pool=self.conv_pool,
            cu_seqlens=prefills.cu_seqlens,
            state_indices=prefills.slots,
            has_initial_state=prefills.has_initial_state,
            checkpoint_offsets=prefills.checkpoint_offsets,
            checkpoint_indices=prefills.checkpoint_slots,
            null_slot=null_slot,
            out=out,
        )[0]
