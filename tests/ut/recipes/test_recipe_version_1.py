"""A preset stored with the first release, against what that release printed for it."""

import json
from pathlib import Path

import pytest

from vllm_ascend_k3.cli import main
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.commands import processes

STORED = Path(__file__).parents[2] / "support/stored/recipes_v1"


def then_and_now(action, point, capsys):
    assert main(["recipe", action, str(STORED / "site.yaml"), "--json", f"--point={point}"]) == 0
    return json.loads((STORED / f"{action}-{point}.json").read_bytes()), json.loads(capsys.readouterr().out)


def part_like(old, new):
    """A later release may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: part_like(old[key], new[key]) for key in old if key in new}
    return new


def flags_of(command):
    flags = {(flag := ""): []}
    for word in command:
        if word.startswith("--"):
            flags[flag := word] = []
        elif word.startswith("{"):
            flags[flag] = json.loads(word)
        else:
            flags[flag].append(word)
    return flags


@pytest.mark.parametrize("point", ["chat", "2"])
def test_fit_has_the_same_keys_and_figures(point, capsys):
    then, now = then_and_now("fit", point, capsys)
    assert part_like(then, now) == then


def test_render_gives_the_same_servers_at_the_same_url(capsys):
    then, now = then_and_now("render", "chat", capsys)
    assert (now["version"], now["url"]) == (then["version"], then["url"])
    for process in (*then["processes"], *now["processes"]):
        process["command"] = flags_of(process["command"])
    *servers, router = then["processes"]
    *servers_now, router_now, proxy = now["processes"]

    for old, new in zip(servers, servers_now, strict=True):
        assert part_like(old, new) == old
        # What the preset removed stays removed.
        assert new["command"].keys() - old["command"].keys() == {"--allowed-media-domains"}
        assert "HCCL_BUFFSIZE" not in new["environment"]

    # nginx has taken the router's port.
    assert (proxy["address"], proxy["port"]) == (router["address"], router.pop("port"))
    del router["command"]["--host"], router["command"]["--port"]
    assert part_like(router, router_now) == router


def extending(parent, version, text, folder):
    (path := folder / "child.yaml").write_text(f"version: {version}\nextends: {parent}\n{text}")
    return str(path)


@pytest.mark.parametrize(
    ("parent", "version", "text", "retries"),
    [
        ("a3-pd", 1, "", False),
        ("a3-pd", 1, "router: {retries: 1}", True),
        ("a3-pd", 2, "", True),
        (STORED / "site.yaml", 2, "", False),
    ],
)
def test_nginx_retries_only_if_the_file_asks(parent, version, text, retries, tmp_path):
    *_, proxy = processes(loading.read(extending(parent, version, text, tmp_path)).at())
    [config] = proxy.files.values()
    assert ("@retry1" in config) == retries == ("proxy_request_buffering off" not in config)


def test_the_router_still_retries_among_whole_servers(tmp_path):
    preset = loading.read(extending("a3-1node", 1, "roles: {both: {count: 2}}", tmp_path))
    *_, router, _ = processes(preset.at())
    assert flags_of(router.command)["--retry-max-retries"] == ["2"]


def test_a_file_of_version_2_that_only_extends_it_fits_the_same(tmp_path, capsys):
    assert main(["recipe", "fit", extending(STORED / "site.yaml", 2, "", tmp_path), "--json"]) == 0
    then, now = json.loads((STORED / "fit-chat.json").read_bytes()), json.loads(capsys.readouterr().out)
    assert part_like(then["roles"], now["roles"]) == then["roles"]


RESERVE = "cluster: {reserve_gib: 6}"


@pytest.mark.parametrize(
    ("old", "new", "settings", "has_gate"),
    [
        (RESERVE, "cluster:", [], True),
        (RESERVE, RESERVE, [], False),
        (RESERVE, "cluster: {reserve_gib: null}", [], False),
        (RESERVE, f"points: {{a: {{{RESERVE}}}}}", [], False),
        (RESERVE, "", ["cluster.reserve_gib=6"], False),
        (f"points: {{a: {{{RESERVE}}}}}", RESERVE, [], True),
        ("", "", [], False),
    ],
)
def test_the_file_that_sets_the_reserve_says_whether_it_has_the_gate(old, new, settings, has_gate, tmp_path):
    (tmp_path / "old.yaml").write_text(f"version: 1\nextends: a3-pd\n{old}")
    preset = loading.read(extending("old.yaml", 2, new, tmp_path))
    assert preset.at(None, list(map(loading.override, settings))).reserve_has_gate == has_gate
