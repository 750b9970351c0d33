"""A preset takes what `vllm serve` takes."""

import json

import pytest

from vllm_ascend_k3.cli import main
from vllm_ascend_k3.fixtures import MODEL
from vllm_ascend_k3.fixtures.drafts import DSPARK_GQA, DSPARK_MLA
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.fit import fit
from vllm_ascend_k3.recipes.scale_down import SMALL
from vllm_ascend_k3.recipes.sizes import sizes_of


@pytest.fixture
def run(capsys):
    def run(action, preset, *settings):
        status = main(["recipe", action, preset, "--json", *(f"--set={x}" for x in settings)])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    return run


def command(rendered):
    assert isinstance(rendered, dict), rendered
    return " ".join(rendered["processes"][0]["command"]) + " "


@pytest.mark.parametrize(
    ("preset", "draft"),
    [
        ("a3-4node-gqa", "{tokens: 8}"),
        ("a3-4node-mla", "{tokens: 15}"),
        ("a5-4node", "{kind: mla-block5, path: /d, tokens: 7}"),
        ("a3-4node", "{kind: ngram, tokens: 10}"),
    ],
)
def test_a_draft_may_give_more_tokens_than_it_was_trained_for(run, preset, draft):
    tokens = draft.split()[-1].rstrip("}")
    assert f'"num_speculative_tokens":{tokens}' in command(run("render", preset, f"draft={draft}"))


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(("kind", "path"), [("gqa", DSPARK_GQA), ("mla", DSPARK_MLA)], ids=["gqa", "mla"])
def test_a_miniature_has_room_for_a_cached_prefix_with_the_longest_draft(kind, path, tp):
    model = {"path": str(MODEL), "format": "mxfp4"}
    draft = {"kind": kind, "path": str(path), "tokens": 15}
    roles = {"both": {"tp": tp, "options": SMALL}}
    recipe = loading.validated({"chip": "host", "model": model, "draft": draft, "roles": roles})
    assert fit(recipe, "both", sizes_of(recipe)).hit_tokens + 100 < SMALL["max_model_len"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("options.max_model_len=auto", "--max-model-len -1 "),
        ("options.max_model_len=-1", "--max-model-len -1 "),
        ("options.max_num_seqs='8'", "--max-num-seqs 8 "),
        ("options.gpu_memory_utilization='0.85'", "--gpu-memory-utilization 0.85 "),
        ("options.device_memory_utilization=0.85", "--gpu-memory-utilization 0.85 "),
        ("options.kv_cache_memory_bytes=8G", "--kv-cache-memory-bytes 8589934592 "),
        ("options.kv_cache_dtype=bfloat16", "--kv-cache-dtype bfloat16 "),
        ("options.dtype=half", "--dtype half "),
        ("options.--no-enable-prefix-caching=true", "--no-enable-prefix-caching "),
        ("options.disable_prefix_caching=true", "--no-enable-prefix-caching "),
        ("options={--compilation-config.mode: 0}", '{"cudagraph_mode":"FULL_DECODE_ONLY","mode":0} '),
        ("""options.additional_config='{"a": 1}'""", '--additional-config {"a":1} '),
        ("options.pipeline_parallel_size=1", "--pipeline-parallel-size 1 "),
        ("options.data_parallel_coordinator_startup_timeout_seconds=900", "-timeout-seconds 900 "),
        ("cluster.port=30000", "--port 30000 "),
    ],
)
def test_a_spelling_that_vllm_takes_is_rendered(run, setting, words):
    assert words in command(run("render", "a3-4node", setting)).replace("=-1", " -1")


@pytest.mark.parametrize("text", ["32k", "32K", "25.6k", "1M", "016"])
def test_a_unit_means_what_it_does_to_vllm(text):
    from vllm.utils.argparse_utils import human_readable_int

    recipe = loading.read("a3-4node").at(None, [loading.override(f"options.max_model_len={text}")])
    assert recipe.options.max_model_len == human_readable_int(text)


def test_auto_is_the_longest_request_that_fits(run):
    longest = run("fit", "a3-4node", "options.max_model_len=auto")["roles"]["both"]["context"]
    assert run("fit", "a3-4node", f"options.max_model_len={longest}")["roles"]["both"]["requests"] > 1
    one_more = f"options.max_model_len={longest + 1}", "cluster.reserve_gib=8"
    assert f"a request of {longest + 1:,} tokens takes" in run("fit", "a3-4node", *one_more)


@pytest.mark.parametrize(
    "leave",
    [
        "environment.VLLM_ALLOW_LONG_MAX_MODEL_LEN=1",
        "options.hf_overrides.text_config.max_position_embeddings=2097152",
    ],
)
def test_a_request_may_outgrow_the_positions_where_vllm_lets_it(run, leave):
    long = "options.max_model_len=2M", "options.decode_context_parallel_size=16"
    assert "positions" in run("render", "a3-4node", *long)
    assert "--max-model-len 2097152 " in command(run("render", "a3-4node", *long, leave))


def test_a_variable_may_be_empty_and_there_may_be_two_interfaces(run):
    rendered = run("render", "a3-4node", "environment.http_proxy=''", "cluster.interface=eth0,eth1")
    environment = rendered["processes"][0]["environment"]
    assert (environment["http_proxy"], environment["GLOO_SOCKET_IFNAME"]) == ("", "eth0,eth1")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("cluster.port=65535", "would go past 65535"),
        ("cluster.port=35999", "the handoff takes the ports 36000 to 36033"),
        ("options.max_model_len=0", "at least 1, or auto"),
        ("options.max_model_len=1.5K", "options.max_model_len: "),
        ("options.additional_config='{a'", "or be their JSON"),
        ("options.kv_cache_dtype=fp8", "a quantised cache for K3"),
    ],
)
def test_what_cannot_work_is_still_refused(run, setting, message):
    assert message in run("render", "a3-pd", setting)
