"""The presets against the settings of vllm-ascend's guide to K3 (commit 00f74f2), sections 5.1 to 5.3."""

import json

import pytest

from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.commands import processes

EVERYWHERE = {
    "served-model-name": "kimi-k3",
    "trust-remote-code": True,
    "enable-expert-parallel": True,
    "enable-prefix-caching": True,
    "enable-auto-tool-choice": True,
    **dict.fromkeys(("reasoning-parser", "tool-call-parser", "tokenizer-mode"), "kimi_k3"),
    "mm-encoder-tp-mode": "data",
}
DISAGGREGATED = {"seed": 1024, "max-num-seqs": 32, "mm-processor-cache-gb": 1, "skip-mm-profiling": True}
GRAPHS = {"compilation-config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
CHIPS = {
    "a3": {"tp": 16, "partition": "25,25,24,19", "block": 384, "batched": (8192, 8192), "decode memory": 0.8},
    "a5": {"tp": 8, "partition": "24,24,24,21", "block": 768, "batched": (16384, 768), "decode memory": 0.9},
}
# The manual gives the reason for each. The guide's flags that we leave out are not in the tables above.
ONLY_OURS = {"quantization", "enable-prompt-tokens-details", "allowed-media-domains"}
OF_THE_SITE = {"host", "port", "master-port", "data-parallel-rpc-port", "kv-transfer-config"}


def flags_of(process):
    words, flags = process.command[3:], {}
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            is_json = following[0] in "{0123456789" and following.count(".") < 2
            flags[word[2:]] = following.startswith("--") or (json.loads(following) if is_json else following)
    assert flags.keys() >= ONLY_OURS
    return {name: value for name, value in flags.items() if name not in ONLY_OURS | OF_THE_SITE}


def draft(recipe, eager):
    config = {"method": "dspark", "model": recipe.draft.path, "num_speculative_tokens": 7}
    return {"speculative-config": config | {"draft_sample_method": "greedy", "enforce_eager": eager}}


def variables(process, npus):
    return {
        "ASCEND_RT_VISIBLE_DEVICES": ",".join(map(str, range(npus))),
        **dict.fromkeys(("HCCL_IF_IP", "VLLM_HOST_IP"), process.address),
        **dict.fromkeys(("HCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"), "eth0"),
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
        "VLLM_ENGINE_READY_TIMEOUT_S": "14400",  # Ours.
    }


@pytest.mark.parametrize(("point", "length"), [("256k", 262144), ("1m", 1048576)])
@pytest.mark.parametrize("chip", CHIPS)
def test_eight_nodes_have_the_guides_flags_and_variables(chip, point, length):
    recipe, guide = loading.read(f"{chip}-8node-pd").at(point), CHIPS[chip]
    *servers, router, _ = processes(recipe)
    shared = EVERYWHERE | DISAGGREGATED | {"tensor-parallel-size": guide["tp"], "max-model-len": length}
    prefill = shared | draft(recipe, eager=True) | {
        "pipeline-parallel-size": 4,
        "nnodes": 4,
        "distributed-executor-backend": "mp",
        "master-addr": servers[0].address,
        "max-num-batched-tokens": guide["batched"][0],
        "gpu-memory-utilization": 0.8,
        "enforce-eager": True,
        "additional-config": {
            "enable_flashcomm1": True,
            "multistream_overlap_shared_expert": False,
            "enable_fused_mc2": 2,
            "enable_shared_expert_dp": True,
        },
    }  # fmt: skip
    decode = shared | draft(recipe, eager=False) | GRAPHS | {
        "data-parallel-size": 4,
        "data-parallel-address": servers[4].address,
        **dict.fromkeys(("block-size", "cp-kv-cache-interleave-size"), guide["block"]),
        "max-num-batched-tokens": guide["batched"][1],
        "gpu-memory-utilization": guide["decode memory"],
        "additional-config": {"multistream_overlap_shared_expert": True, "enable_mlapo": True},
        **({"decode-context-parallel-size": guide["tp"]} if point == "1m" else {}),
    }  # fmt: skip
    assert list(map(flags_of, servers)) == [
        prefill | {"node-rank": 0},
        *(prefill | {"node-rank": rank, "headless": True} for rank in (1, 2, 3)),
        *(decode | {"data-parallel-rank": rank} for rank in range(4)),
    ]
    assert [server.node for server in servers] == list(range(8))
    assert recipe.draft.kind == {"a3": "mla", "a5": "mla-block5"}[chip]
    assert recipe.model.format == {"a3": "w4a8", "a5": "w4a8-mxfp"}[chip]
    assert (router.command.count("--prefill"), router.command.count("--decode")) == (1, 4)

    for server in servers:
        expected = variables(server, guide["tp"]) | {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "30000"}
        if server.role == "prefill":
            expected |= {"PYTHONHASHSEED": "0", "VLLM_PP_LAYER_PARTITION": guide["partition"]}
        if chip == "a5":
            expected |= {"HCCL_BUFFSIZE": "800", "HCCL_OP_EXPANSION_MODE": "CCU_SCHED"}
        else:
            expected |= {"HCCL_BUFFSIZE": "1024"}
            expected |= {"HCCL_OP_EXPANSION_MODE": "AIV"} if server.role == "decode" else {}
        assert server.environment == expected


@pytest.mark.parametrize(("name", "tp", "batched"), [("a3-4node-mla", 16, 8192), ("a5-4node", 8, 24576)])
def test_four_nodes_have_the_guides_flags_and_variables(name, tp, batched):
    # a5-4node serves the released checkpoint, and has no draft.
    as_in_the_guide = loading.read("a3-4node-mla").fields
    recipe = loading.read(name).at(None, [{key: as_in_the_guide[key] for key in ("model", "draft")}])
    head, *others = processes(recipe)
    expected = EVERYWHERE | GRAPHS | draft(recipe, eager=True) | {
        "tensor-parallel-size": tp,
        "data-parallel-size": 4,
        "data-parallel-size-local": 1,
        "data-parallel-address": head.address,
        "max-num-seqs": 16,
        "max-model-len": 131072,
        "max-num-batched-tokens": batched,
        "gpu-memory-utilization": 0.9,
        "mm-processor-cache-gb": 0,
        "additional-config": {"enable_cpu_binding": True, "enable_flashcomm1": True},
    }  # fmt: skip
    assert flags_of(head) == expected
    for rank, other in enumerate(others, 1):
        assert flags_of(other) == expected | {"headless": True, "data-parallel-start-rank": rank}
    assert head.environment == variables(head, tp) | {"HCCL_BUFFSIZE": "800"}
