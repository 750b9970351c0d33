"""Each test fails if the private part of vllm-ascend that a patch relies on has moved."""

import inspect

import pytest

pytestmark = [pytest.mark.usefixtures("ascend_platform"), pytest.mark.chips("a3")]


@pytest.mark.parametrize(
    "name", ["WholeKdaCore", "ChunkKdaOnly", "OpenMlaImpl", "OpenMlaDecode", "OpenModelState"]
)
def test_each_private_name_overrides_one_with_the_same_arguments(name):
    from vllm_ascend_k3.platforms.ascend import patches

    cls = getattr(patches, name)
    private = [key for key in vars(cls) if key.startswith("_") and not key.startswith(("__", "_abc"))]
    assert private
    for key in private:
        ours, theirs = getattr(cls, key), getattr(cls.__base__, key)
        if callable(ours):
            assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


def test_a_router_keeps_its_class_and_its_methods_arguments():
    from vllm_ascend_k3.platforms.ascend import patches

    router = patches.AscendFusedTopKRouter(top_k=2, global_num_experts=8)
    theirs = inspect.signature(router._compute_native_routing)
    patches.replace_routing(router, route=None)
    assert list(inspect.signature(router._compute_native_routing).parameters) == list(theirs.parameters)
    assert type(router) is patches.AscendFusedTopKRouter


def test_our_commit_takes_the_arguments_of_the_one_that_it_replaces():
    from vllm_ascend.ops.triton.kda.recoverssm import KDARecoverSSMCommitContext

    from vllm_ascend_k3.platforms.ascend import patches, replay

    assert patches.recoverssm_metadata.KDARecoverSSMCommitContext is KDARecoverSSMCommitContext
    for name in ("commit", "is_bound_to"):
        ours, theirs = (
            inspect.signature(getattr(x, name)) for x in (replay.Commit, KDARecoverSSMCommitContext)
        )
        assert list(ours.parameters) == list(theirs.parameters)


def test_our_rules_know_which_heads_get_flash_mla():
    from vllm_ascend.attention.utils import MLA_FLASH_SUPPORTED_Q_HEADS

    from vllm_ascend_k3.platforms.ascend import rules

    assert rules.FLASH_MLA_HEADS == MLA_FLASH_SUPPORTED_Q_HEADS


def test_only_a_layers_own_subclass_takes_its_place():
    import torch

    from vllm_ascend_k3.platforms.ascend import patches

    with pytest.raises(TypeError, match="WholeKdaCore does not extend Identity"):
        patches.swap_class(torch.nn.Identity(), patches.WholeKdaCore)
