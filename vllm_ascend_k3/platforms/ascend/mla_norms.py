"""The epsilon of MLA's two inner norms, which each of vllm-ascend's prologs and ours read from the norms."""

from torch import nn
from vllm_ascend.models.kimi_k3.kimi_k3 import AscendKimiMLAAttention
from vllm_ascend.models.kimi_k3.kimi_k3_dspark import AscendK3DSparkForCausalLM

from vllm_ascend_k3.layers.mla_prolog import INNER_NORM_EPS


def use_published_eps(model: nn.Module) -> None:
    """A DSpark draft is a model of its own, and keeps the value in its config."""
    if isinstance(model, AscendK3DSparkForCausalLM):
        return
    for layer in model.modules():
        if isinstance(layer, AscendKimiMLAAttention):
            layer.kv_a_layernorm.variance_epsilon = INNER_NORM_EPS
            if layer.q_lora_rank is not None:
                layer.q_a_layernorm.variance_epsilon = INNER_NORM_EPS
