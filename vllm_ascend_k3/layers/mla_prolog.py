"""MLA up to the attention itself, in one launch."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from vllm_ascend_k3 import ops

# Of `q_a_layernorm` and `kv_a_layernorm`. Moonshot AI's modeling code leaves them at its default, where
# vLLM gives them the config's rms_norm_eps.
INNER_NORM_EPS = 1e-6


@dataclass(frozen=True)
class MlaProlog:
    """One layer's weights, as the operator takes them."""

    down_q: Tensor
    down_kv: Tensor
    up_q: Tensor
    up_k: Tensor
    q_gamma: Tensor
    kv_gamma: Tensor
    eps: float
    # For those that are int8, which is `up_q` or all three: float32, one for each output.
    down_q_scales: Tensor | None = None
    down_kv_scales: Tensor | None = None
    up_q_scales: Tensor | None = None

    @classmethod
    def pack(
        cls,
        q_a: Tensor,
        kv_a: Tensor,
        q_b: Tensor,
        up_k: Tensor,
        q_gamma: Tensor,
        kv_gamma: Tensor,
        eps: float,
        *scales: Tensor | None,
    ) -> Self:
        """The first three are the checkpoint's [out, in]. `up_k` is [heads, nope_dim, kv_rank].

        Int8 weights bring `scales`, three in the same order, with None for a float one.
        """
        down_q, down_kv, up_q = (ops.pack_nz(weight.T) for weight in (q_a, kv_a, q_b))
        return cls(down_q, down_kv, up_q, up_k.contiguous(), q_gamma, kv_gamma, eps, *scales)

    def __call__(
        self,
        hidden: Tensor,
        kv_cache: Tensor,
        kr_cache: Tensor,
        slots: Tensor,
        *,
        hidden_scales: Tensor | None = None,
        sin: Tensor | None = None,
        cos: Tensor | None = None,
        packed: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Caches each token's key at its slot, and returns the two parts of its absorbed queries.

        The caches are [pages, page size, 1, width], and may be two views of one. Slot -1 is padding.
        Int8 down projections need an int8 `hidden`, with a scale for each token. Only drafts rotate.
        If they are to be `packed`, the first result holds both parts.
        """
        mode = (self.up_q_scales is not None) + (self.down_q_scales is not None)
        query, query_rope, *_ = ops.npu_mla_prolog_v3(
            hidden, self.down_q, self.up_q, self.up_k, self.down_kv, self.q_gamma, self.kv_gamma, sin, cos,
            kv_cache, kr_cache, cache_index=slots, rmsnorm_epsilon_cq=self.eps, rmsnorm_epsilon_ckv=self.eps,
            weight_quant_mode=mode, dequant_scale_x=hidden_scales,
            dequant_scale_w_dq=self.down_q_scales, dequant_scale_w_dkv_kr=self.down_kv_scales,
            dequant_scale_w_uq_qr=self.up_q_scales, pack_query=packed,
        )  # fmt: skip
        return query, query_rope
