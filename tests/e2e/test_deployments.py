"""Four deployments, with dummy weights on a node of 16 NPUs and in miniature elsewhere, and the presets."""

import glob
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.full_size import DEPLOYMENTS, SHIPPED, label, on_this_machine
from tests.support.serving import CHECKS, complete
from vllm_ascend_k3.cli import demo, main
from vllm_ascend_k3.fixtures import drafts
from vllm_ascend_k3.fixtures.multimodal import image_part, random_image
from vllm_ascend_k3.recipes import loading, scale_down
from vllm_ascend_k3.recipes.launching import running
from vllm_ascend_k3.recipes.rehearsal import rehearsal
from vllm_ascend_k3.recipes.schema import Role

HAS_NPUS = find_spec("torch_npu") is not None and len(glob.glob("/dev/davinci[0-9]*")) >= 16
LONG = {"w4a8-gqa-dp2-tp8", "mla-block5-tp16"}
EVERYWHERE = {"known text", "a batch", "a long prompt", "prefix cache", "image", "engines", "memory"}


@pytest.fixture(autouse=True)
def without_the_twins_slower_checks(monkeypatch):
    monkeypatch.setenv(CHECKS, "0")


def assert_it_serves(recipe, deployment):
    """What holds with any weights: replies are whole and finite, and every feature did its work."""
    front, decoders = deployment.front, deployment.servers.get("decode") or deployment.servers["both"]
    prompts = [[10 + (at + length) % 200 for at in range(length)] for length in (1, 127, 129, 1100)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        for completion in pool.map(lambda prompt: complete(front, prompt, 4), prompts):
            assert len(completion.tokens) == 4 and all(-100 < value <= 0 for value in completion.logprobs)
    message = {"role": "user", "content": [image_part(random_image(0))]}
    reply = front.call("/v1/chat/completions", {"messages": [message], "max_tokens": 4, "ignore_eos": True})
    assert reply["usage"]["completion_tokens"] == 4
    for engine in range(max(role.dp for role in recipe.roles.values())):
        assert decoders[0].metric("vllm:spec_decode_num_drafts_total", engine=str(engine))
    if "decode" in recipe.roles:
        assert decoders[0].metric("vllm:k3_transfer_tokens_total") >= 1099
        assert not decoders[0].metric("vllm:k3_transfer_fallbacks_total")


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.long] * (label(path) in LONG)) for path in DEPLOYMENTS],
    ids=label,
)
def test_a_deployment(path, tmp_path):
    if HAS_NPUS:
        recipe = on_this_machine(path, None, tmp_path)
        with running(recipe, {}) as deployment:
            assert_it_serves(recipe, deployment)
        return
    recipe = scale_down.scaled_down(loading.read(path).at(), tmp_path)
    with running(recipe, demo.ENVIRONMENT) as deployment:
        assert_it_serves(recipe, deployment)
        # The miniature's weights are trained.
        assert complete(deployment.front, demo.PROMPT, 16).text == " conditional exe"


@pytest.mark.parametrize(
    ("name", "point"),
    [pytest.param(*case, marks=[pytest.mark.long] * (case[0] != "a3-4node")) for case in SHIPPED],
    ids=label,
)
def test_every_preset_rehearses(name, point, capsys):
    status = main(["recipe", "rehearse", name, *([f"--point={point}"] if point else [])])
    output = capsys.readouterr()
    assert status == 0, output.out + output.err

    recipe = loading.read(name).at(point)
    features = {"draft": recipe.draft, "store": recipe.store, "handoff": "decode" in recipe.roles}
    features |= dict.fromkeys(("router", "each server"), recipe.roles.get("prefill", Role()).apis > 1)
    checked = {line[9:24].strip() for line in output.out.splitlines() if line.startswith("  ok ")}
    assert checked == EVERYWHERE | {feature for feature, used in features.items() if used}


@pytest.mark.long
def test_a_rehearsal_fails_a_draft_that_is_never_right_and_another_models_outputs(tmp_path, monkeypatch):
    from safetensors.torch import load_file, save_file

    os.symlink(drafts.DSPARK_MLA / "config.json", tmp_path / "config.json")
    weights = load_file(drafts.DSPARK_MLA / "model.safetensors")
    save_file({name: weight.flip(0) for name, weight in weights.items()}, tmp_path / "model.safetensors")
    monkeypatch.setitem(scale_down._DRAFTS, "mla", tmp_path)
    monkeypatch.setitem(scale_down.SMALL, "hf_overrides", {"text_config": {"rms_norm_eps": 0.3}})

    recipe = loading.read("a3-4node-mla").at(None, [{"roles": {"both": {"dp": 1, "tp": 1}}}])
    with rehearsal(recipe, demo.ENVIRONMENT) as stage:
        failed = {check.subject for check in stage.checks() if not check.passed}
    assert failed >= {"draft", "a batch", "a long prompt"}
    assert not Path(stage.recipe.model.path).exists()
