"""QuaRot: the model in another basis, where outliers are spread over 32 channels.

A hidden row x becomes x·Q, for an orthogonal Q of 32 × 32 Hadamard blocks. A matrix that reads it becomes
W·Q, and one that writes it Qᵀ·W. RMS does not change under Q but a norm's weight would, so that is folded
into the matrices behind it. MLA's two latents and the experts' latent are rotated likewise.

Whatever was trained apart from the text model stays in the plain basis: the vision tower, which gets
`mm_projector.rot_proj`, and drafts, whose inputs are rotated back.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_k3.checkpoint.errors import CheckpointError
from vllm_ascend_k3.checkpoint.formats import GLOBAL_ROTATION
from vllm_ascend_k3.checkpoint.layout import Config, size, text_config, text_prefix

BLOCK = 32
# Our addition to ModelSlim's file. Without it the head cannot be told from the norm that was folded into it.
FINAL_NORM = "final_norm"


class _Rule(NamedTuple):
    reads: bool = False
    writes: bool = False
    norm: str = ""  # within the layer; its weight is folded in


_RULES = {
    r"self_attn\.([qkvgb]|f_a)_proj": _Rule(reads=True, norm="input_layernorm"),
    r"self_attn\.(q_a_proj|kv_a_proj_with_mqa)": _Rule(reads=True, writes=True, norm="input_layernorm"),
    r"self_attn\.q_b_proj": _Rule(reads=True, norm="self_attn.q_a_layernorm"),
    r"self_attn\.kv_b_proj": _Rule(reads=True, norm="self_attn.kv_a_layernorm"),
    r".*\.(gate|gate_proj|up_proj)": _Rule(reads=True, norm="post_attention_layernorm"),
    r".*\.(o_proj|down_proj|w2)": _Rule(writes=True),
    r".*\.w[13]": _Rule(reads=True),
    r".*\.routed_expert_down_proj": _Rule(reads=True, writes=True, norm="post_attention_layernorm"),
    r".*\.routed_expert_up_proj": _Rule(reads=True, writes=True, norm="block_sparse_moe.routed_expert_norm"),
    r"self_attention_res_proj": _Rule(reads=True, norm="self_attention_res_norm"),
    r"mlp_res_proj": _Rule(reads=True, norm="mlp_res_norm"),
    # Outside the layers.
    r"model\.embed_tokens": _Rule(reads=True),
    r"model\.output_attn_res_proj": _Rule(reads=True, norm="model.output_attn_res_norm"),
    r"lm_head": _Rule(reads=True, norm="model.norm"),
}
_FOLDED = {rule.norm for rule in _RULES.values()}
_NAME = re.compile(r"((?:language_model\.)?(?:model\.layers\.(\d+)\.)?)(.*)\.weight")


class Rotation:
    """Makes the rotated weights from the plain ones, which `read` gives by name."""

    def __init__(self, config: Config, read: Callable[[str], Tensor]) -> None:
        self._text, self._prefix, self._read = text_config(config), text_prefix(config), read
        for name in ("hidden_size", "q_lora_rank", "kv_lora_rank", "routed_expert_hidden_size"):
            if size(self._text, name) % BLOCK:
                raise CheckpointError(
                    f"config.json: {name} is {self._text[name]}; QuaRot needs a multiple of 32"
                )
        hadamard = torch.ones(1, 1)
        while len(hadamard) < BLOCK:
            hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
        signs = torch.randint(2, (BLOCK, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
        self._block = signs * hadamard * BLOCK**-0.5

    def rotated(self, name: str) -> Tensor:
        if name == "mm_projector.rot_proj.weight":
            return self._global().T
        weight, parts = self._read(name), _NAME.fullmatch(name)
        if not parts or not name.startswith(self._prefix):
            return weight
        at, layer, module = parts.groups()
        if layer and int(layer) >= self._text["num_hidden_layers"]:  # MTP
            return weight
        if module in _FOLDED:
            return torch.ones_like(weight)
        rule = next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, module)), _Rule())
        if rule.norm:
            weight = weight * self._read(f"{at}{rule.norm}.weight")
        if rule.reads:
            weight = self._times_q(weight)
        if rule.writes:
            # The last rows of kv_a give the key's own part, which is no latent.
            rows = self._text["kv_lora_rank"] if module.endswith("mqa") else len(weight)
            weight = torch.cat([self._times_q(weight[:rows].T).T, weight[rows:]])
        return weight

    def file_tensors(self) -> dict[str, Tensor]:
        """The tensors of QuaRot's own file."""
        return {GLOBAL_ROTATION: self._global(), FINAL_NORM: self._read(f"{self._prefix}model.norm.weight")}

    def _global(self) -> Tensor:
        return self._times_q(torch.eye(self._text["hidden_size"]))

    def _times_q(self, rows: Tensor) -> Tensor:
        return (rows.unflatten(1, (-1, BLOCK)) @ self._block).flatten(1)
