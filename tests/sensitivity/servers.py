"""Servers that differ from a baseline by rounding alone, and ones that are wrong on purpose."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.support.random_k3 import write_checkpoint
from tests.support.serving import running
from vllm_ascend_k3.deploy.topology import Role, deployed
from vllm_ascend_k3.fixtures import MODEL

ROOT = Path(__file__).parents[2]
A_LOG = "model.layers.1.self_attn.A_log"
DRAFT = {"method": "dspark", "model": str(MODEL.with_name("tiny-dspark-gqa")), "num_speculative_tokens": 3}


@dataclass(frozen=True)
class Variant:
    arguments: tuple = ()
    backend: str = "torch"
    changes: dict = field(default_factory=dict)  # By tensor, a function of it.
    fault: str = ""  # In `faulty_worker`.
    disaggregated: bool = False

    @contextmanager
    def serving(self, model, folder):
        if self.changes:
            model = changed(model, folder / "changed", self.changes)
        arguments = ["--enable-prompt-tokens-details", *self.arguments]
        environment = {
            "VLLM_ASCEND_K3_BACKEND": self.backend,
            "PYTHONPATH": str(ROOT),
            "K3_FAULT": self.fault,
        }
        if self.fault:
            arguments.append("--worker-cls=tests.sensitivity.faulty_worker.FaultyWorker")
        if self.disaggregated:
            with deployed(
                model, [Role("prefill", arguments), Role("decode", arguments)], environment
            ) as both:
                yield both.router
        else:
            with running(model, *arguments, **environment) as server:
                yield server


def changed(model, folder, changes):
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    tensors |= {name: change(tensors[name]) for name, change in changes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def deep_model(folder):
    """Random weights in 12 layers, each with 4 of 32 experts, so that rounding changes many routes."""
    layers = range(1, 13)
    kda = {
        "num_heads": 2,
        "head_dim": 32,
        "kda_layers": [layer for layer in layers if layer % 4],
        "full_attn_layers": [layer for layer in layers if layer % 4 == 0],
    }
    write_checkpoint(
        folder, mxfp4=False, kda=kda, num_hidden_layers=len(layers), attn_res_block_size=12,
        first_k_dense_replace=1, num_experts=32, num_experts_per_token=4, num_attention_heads=2,
        num_key_value_heads=2, kv_lora_rank=64, rms_norm_eps=1e-5,
    )  # fmt: skip
    # As after training, each layer adds a little and the predictions are sharp. Otherwise rounding grows
    # until it is as large as the signal.
    tensors = load_file(folder / "model.safetensors")
    outputs = ("o_proj.weight", ".down_proj.weight", "routed_expert_up_proj.weight")
    tensors |= {name: x / 4 for name, x in tensors.items() if name.endswith(outputs)}
    tensors["lm_head.weight"] *= 4
    save_file(tensors, folder / "model.safetensors")
    return folder


def _shifted(amount):
    return Variant(changes={A_LOG: lambda x: x + amount})


def _scaled(name, factor):
    return Variant(changes={f"model.layers.{name}": lambda x: x * factor})


ROUNDING = {
    "The same server again": Variant(),
    "The AscendC kernels": Variant(backend="ascendc"),
    "TP2": Variant(("--tensor-parallel-size=2",)),
    "Steps of 48 tokens and 3 requests": Variant(("--max-num-batched-tokens=48", "--max-num-seqs=3")),
    "float32": Variant(("--dtype=float32",)),
    "A DSpark draft": Variant(("--speculative-config", json.dumps(DRAFT))),
    "Prefill, decode and a router": Variant(disaggregated=True),
}
FAULTS = {
    **{f"`A_log` + {amount}": _shifted(amount) for amount in (1, 0.3, 0.1, 0.03, 0.01)},
    "An MLA layer's `o_proj` halved": _scaled("2.self_attn.o_proj.weight", 0.5),
    "Prefill leaves the state transposed": Variant(fault="transposed_state"),
    "A prompt starts from the last one's state": Variant(fault="inherited_state"),
    "Decode does not store the state": Variant(fault="state_not_stored"),
    "The state is not copied to a new block": Variant(fault="state_not_copied"),
    "One row of a batch gets its neighbour's state": Variant(fault="neighbours_state"),
    "Every 64th output of a prefill is zero": Variant(fault="chunk_ends_lost"),
}
# The deep model's widths are not the kernels' or the draft's.
ON_DEEP_MODEL = (
    "TP2",
    "float32",
    "`A_log` + 1",
    "Prefill leaves the state transposed",
)
