"""A server with a connector does not start if one of its nodes has another copy of the checkpoint."""

from dataclasses import replace

import pytest

from tests.support.disaggregation import fine_tuned
from vllm_ascend_k3.cli import demo
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.recipes import launching, loading
from vllm_ascend_k3.recipes.commands import processes

pytestmark = pytest.mark.long


@pytest.mark.parametrize("split", [{"pp": 2}, {"dp": 2, "external_lb": True}], ids=["stages", "engines"])
def test_a_stale_copy_on_the_second_node(tiny_k3, tmp_path, monkeypatch, split):
    stale = str(fine_tuned(tiny_k3, tmp_path))
    recipe = loading.validated(
        {
            "chip": "host",
            "model": {"path": str(tiny_k3), "format": "bf16"},
            "roles": {"both": split},
            "store": {"gib_per_npu": 1},
            "cluster": {"npus_per_node": 1, "addresses": ["127.0.0.1"] * 2},
            "options": {"max_model_len": 256, "kv_cache_memory_bytes": 50_000_000, "max_num_seqs": 2},
        }
    )

    def with_the_stale_copy(*args):
        first, second, *rest = processes(*args)
        return [first, replace(second, command=["vllm", "serve", stale, *second.command[3:]]), *rest]

    monkeypatch.setattr(launching, "processes", with_the_stale_copy)
    cause = "different copies of the model: rank 0 on .* has the digest .*, and rank 1 on"
    with pytest.raises(CommandError, match=cause), launching.running(recipe, demo.ENVIRONMENT):
        pass
