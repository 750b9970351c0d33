"""The MLA layer on our prolog, against the same layer on vLLM's."""

import pytest
import torch

from tests.support.random_k3 import PROLOG_SHAPE
from vllm_ascend_k3 import ops


@pytest.fixture
def layer(build_model):
    """In float32, with its weights as loaded."""
    model, tensors = build_model(mxfp4=False, **PROLOG_SHAPE)
    model.load_weights(tensors.items())
    layer = model.model.layers[1].self_attn.mla_attn.float()
    layer.mla_attn.act_dtype = torch.float32
    layer.mla_attn.process_weights_after_loading()
    return layer


def step(layer, hidden):
    """Two requests and a padding token. Returns the real tokens' output, and the cache."""
    from vllm.forward_context import ForwardContext, override_forward_context

    from vllm_ascend_k3.platforms.host.attention import HostMLAMetadata, Request

    attention = layer.mla_attn
    attention.kv_cache = torch.zeros(3, 2, 16, 336)[:, 1]
    requests = [
        Request(slice(0, 18), 18, torch.tensor([2, 0]), causal=True),
        Request(slice(18, 19), 1, torch.tensor([1]), causal=True),
    ]
    slots = torch.tensor([*range(32, 48), 0, 1, 16, -1])
    name = attention.layer_name
    batch = HostMLAMetadata(requests, 19, 19, 2)
    context = ForwardContext(
        no_compile_layers={name: attention}, attn_metadata={name: batch}, slot_mapping={name: slots}
    )
    with torch.inference_mode(), override_forward_context(context):
        return layer(torch.arange(20), hidden)[:19], attention.kv_cache


def launches():
    return sum(calls for (operator, _), calls in ops.launch_counts().items() if operator == "mla_prolog_v3")


def bytes_held(layer):
    tensors = [*layer.parameters(), *(vars(layer.prolog).values() if layer.prolog else ())]
    storages = [x.untyped_storage() for x in tensors if isinstance(x, torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_one_launch_gives_the_output_and_cache_of_vllms_prolog(layer):
    # So small that the inner norms' eps shows.
    hidden = 1e-3 * torch.randn(20, 80, generator=torch.Generator().manual_seed(0))
    hidden[::2] *= 1e3
    before = launches()
    want = step(layer, hidden)
    layer.process_weights_after_loading()
    torch.testing.assert_close(step(layer, hidden), want)
    assert launches() == before + 1


def test_packing_keeps_no_second_copy_and_happens_once(layer):
    before = bytes_held(layer)
    layer.process_weights_after_loading()
    assert layer.prolog and bytes_held(layer) == before
    with pytest.raises(RuntimeError, match="packed once"):
        layer.process_weights_after_loading()
