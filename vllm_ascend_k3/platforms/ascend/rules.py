"""Which layers a deployment leaves to vllm-ascend, and why. Loads neither torch nor vLLM.

A server applies these rules as it builds a model, and `recipe fit` to a preset. A layer that they allow still
falls back if its operators are not built, do not take the model's sizes or fail their trial.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from vllm_ascend_k3.platforms.ascend import support

# vllm-ascend's `MLA_FLASH_SUPPORTED_Q_HEADS`.
FLASH_MLA_HEADS = frozenset((8, 12, 64, 96))
# By chip and by the weights of q, k and v: the most tokens that `kda_sublayer` serves. With more, the
# separate launches are modelled as faster.
KDA_SUBLAYER_TOKENS = {"A3": {"int8": 128, "plain": 16}, "A5": {"int8": 32, "plain": 16}}
# By chip: the most rows on a rank that `moe_front` serves. With more, it is not modelled as faster.
MOE_FRONT_ROWS = {"A3": 128, "A5": 32}
# The same for `moe_tail`.
MOE_TAIL_ROWS = 12

# Of a linear layer. "int8" is the dynamic scheme, and the static one is "other".
WeightKind = Literal["plain", "int8", "mxfp8", "other"]


class Outcome(NamedTuple):
    # `unused`: this deployment has no such work, for either side.
    served_by: Literal["ours", "partly ours", "vllm-ascend's", "unused"]
    reason: str = ""

    def __str__(self) -> str:
        return self.served_by + (self.reason and f", because {self.reason}")

    @property
    def runs_ours(self) -> bool:
        return self.served_by in ("ours", "partly ours")

    @property
    def label(self) -> str:
        """As `/metrics` has it."""
        return {"partly ours": "partly", "vllm-ascend's": "stock"}.get(self.served_by, self.served_by)


OURS = Outcome("ours")
NEEDS_KDA = "it needs the layer kda to be wholly ours"


def stock(reason: str) -> Outcome:
    return Outcome("vllm-ascend's", reason)


def prefill_only(reason: str) -> Outcome:
    return Outcome("partly ours", f"{reason}. Only the prefill's recurrence is ours")


@dataclass(frozen=True)
class Features:
    """Of one server. The defaults are those of a plain `vllm serve` on A3."""

    chip: str = "A3"  # One of `support.CHIPS`.
    k31: bool = False  # The model is K3.1.
    prefix_caching: bool = True
    only_prefills: bool = False  # Its KV connector is a producer and no consumer.
    prefill_context_parallel: bool = False
    decode_context_parallel: bool = False
    fine_grained_tp: bool = False  # Of KDA's projections.
    o_proj_tp: bool = False  # Fine-grained too.
    replay: bool = False
    conv_state_dim_first: bool = False
    flash_mla: bool = False  # See `uses_flash_mla`.
    quantized_cache: bool = False
    nz_cache: bool = False
    # Neither 8-bit kind covers the output gate.
    mla_projections: WeightKind = "plain"
    kda_projections: WeightKind = "plain"  # 8 bits only for q, k and v.
    experts: Literal["w4a8", "mxfp4", "other"] = "w4a8"
    # The kind of rows that vllm-ascend's SiTU writes for the down projection.
    shared_experts: Literal["plain", "int8", "mxfp8"] = "plain"
    shared_width: int = 0  # Their activation's, on one rank.
    latent_projections: WeightKind = "int8"
    nz_plain_weights: bool = False  # `weight_nz_mode` is 2.
    # The shared experts' input is gathered on a second stream, beside the latent down projection.
    overlapped_gather: bool = False
    fused_mc2: bool = False  # MegaMoE, or its forerunner.
    expert_ffn: bool = False  # That layer is asked for.
    eplb: bool = False
    lora: bool = False
    offloaded_weights: bool = False
    batch_invariant: bool = False
    super_kernel: bool = False  # The kernels of each captured graph are fused into one.


def uses_flash_mla(chip: str, heads: int, decode_context_parallel_size: int, method: str | None) -> bool:
    """With `heads` MLA heads on a rank, an unquantised cache and drafts by `method`.

    A connector can still turn it off: any `MultiConnector`, or ours with `"flash_mla": false`.
    """
    has_kernel = {heads, heads * decode_context_parallel_size} <= FLASH_MLA_HEADS
    return chip.upper() == "A5" and has_kernel and method in (None, "dspark", "dflash")


def outcome(layer: str, features: Features) -> Outcome:
    """For a name in `support.LAYERS`."""
    if features.k31 and layer not in ("kda", "kda_sublayer", "state_copy"):
        return stock("this is K3.1, which shares only KDA with K3")
    if layer == "state_copy" and not features.prefix_caching:
        return Outcome("unused", "prefix caching is off")
    if layer in ("mla_prolog", "kda_sublayer") and features.only_prefills:
        return Outcome("unused", "this server only prefills")
    if layer == "shared_experts" and _has_a_fast_situ(features):
        return Outcome("unused", "their SiTU is already one kernel, and ours is not modelled as faster")
    # There a kernel may get other cores than it asks for, and hang at a barrier. No graph has the state copy.
    if features.super_kernel and layer != "state_copy":
        return stock("enable_super_kernel is on, by itself or through enable_static_kernel")
    if layer == "situ" and features.expert_ffn and not first(_fallbacks(features)["expert_ffn"]):
        return Outcome("unused", "expert_ffn includes it")
    if layer == "kda_sublayer" and features.replay:
        return Outcome("unused", "with replay, the layer kda decodes")
    if reason := first(_fallbacks(features)[layer]):
        return stock(reason)
    if layer == "kda" and (reason := first(_kda_decode_fallbacks(features))):
        return prefill_only(reason)
    return OURS


def left_out(layer: str, features: Features) -> str:
    """Why a layer of `support.DEFAULT_LAYERS` is off here unless the user names it, or ""."""
    return first(_not_faster(features).get(layer, {}))


def default_layers(features: Features) -> tuple[str, ...]:
    return tuple(layer for layer in support.DEFAULT_LAYERS if not left_out(layer, features))


def _not_faster(on: Features) -> dict[str, dict[str, object]]:
    """By layer: where it is not modelled as faster than vllm-ascend's kernels at their best."""
    return {
        "kda_sublayer": {"on A5 it is not modelled as faster than the separate launches": on.chip == "A5"},
        "moe_front": {
            "vllm-ascend hides an all-gather behind the down projection here": on.overlapped_gather,
            "it has no kernel for MXFP8": on.latent_projections == "mxfp8",
        },
        "moe_tail": {
            "it is modelled as faster only on A3, with int8": (on.chip, on.latent_projections)
            != ("A3", "int8"),
            "vllm-ascend hides a reduce-scatter behind the up projection here": on.overlapped_gather,
        },
    }


def _has_a_fast_situ(on: Features) -> bool:
    """On A5, vllm-ascend's is priced at its limit. Ours activates an int8 row above 3,072 twice."""
    if on.shared_experts == "int8":
        return on.chip == "A5" or on.shared_width > 3072
    return on.shared_experts == "mxfp8"


def first(reasons: dict[str, object]) -> str:
    """The first reason that holds, or ""."""
    return next((reason for reason, holds in reasons.items() if holds), "")


def _fallbacks(on: Features) -> dict[str, dict[str, object]]:
    every_token: dict[str, object] = {"prefill context parallelism is on": on.prefill_context_parallel}
    mla = every_token | {
        "the cache is quantised": on.quantized_cache,
        "enable_kv_nz is on": on.nz_cache,
        "VLLM_BATCH_INVARIANT is on": on.batch_invariant,
    }
    latent: dict[str, object] = {
        "the latent projections are neither plain nor dynamic int8": on.latent_projections
        not in ("plain", "int8"),
        "VLLM_BATCH_INVARIANT is on": on.batch_invariant,
    }
    replicas: dict[str, object] = {"its router also maps experts to their replicas": on.eplb}
    return {
        "kda": every_token,
        "mla_prolog": {
            **mla,
            "its projections are neither plain, dynamic int8 nor MXFP8": on.mla_projections == "other",
            # Ours expands them. That beats only the separate operators that vllm-ascend runs beside FlashMLA.
            "CANN's prolog reads MXFP8 as it is": on.mla_projections == "mxfp8" and not on.flash_mla,
            **_displaced_weights(on),
        },
        "state_copy": {
            **every_token,
            "VLLM_SSM_CONV_STATE_LAYOUT is DS": on.conv_state_dim_first,
        },
        "kda_sublayer": {
            **every_token,
            **_kda_decode_fallbacks(on),
            "fine-grained TP exchanges the input of o_proj": on.o_proj_tp,
            "its projections are neither plain nor dynamic int8": on.kda_projections not in ("plain", "int8"),
            **hidden_weights(on),
            "VLLM_BATCH_INVARIANT is on": on.batch_invariant,
        },
        "shared_experts": {},
        "attn_residual": {},
        "situ": {"the experts are not SiTU in W4A8 or MXFP4": on.experts == "other"},
        "expert_ffn": {
            "an A5's cube has no int4": on.chip == "A5",
            "the experts are not SiTU in ModelSlim's W4A8": on.experts != "w4a8",
            "enable_fused_mc2 fuses the experts with the exchange of tokens": on.fused_mc2,
            "EPLB is on": on.eplb,
            **_displaced_weights(on),
        },
        "router": replicas,
        "moe_front": latent | hidden_weights(on) | replicas,
        "moe_tail": latent | _displaced_weights(on),  # It reads plain weights in FRACTAL_NZ too.
        "mla_decode": {
            **mla,
            "decode context parallelism is on": on.decode_context_parallel,
            "FlashMLA is on": on.flash_mla,
        },
    }


def hidden_weights(on: Features) -> dict[str, object]:
    """Why a linear layer's `weight` is not simply the rows that it multiplies by."""
    return {"weight_nz_mode is 2": on.nz_plain_weights, **_displaced_weights(on)}


def _displaced_weights(on: Features) -> dict[str, object]:
    """Why a layer's `weight`, in any layout, is not all that it multiplies by, or not on the device."""
    return {"LoRA is on": on.lora, "weights are offloaded": on.offloaded_weights}


def _kda_decode_fallbacks(on: Features) -> dict[str, object]:
    return {
        "fine-grained TP overlaps its exchanges with the separate kernels": on.fine_grained_tp,
        "VLLM_SSM_CONV_STATE_LAYOUT is DS": on.conv_state_dim_first,
    }
