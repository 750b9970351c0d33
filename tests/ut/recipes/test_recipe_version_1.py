"""A preset stored with the first release, against what that release printed for it."""

import json
from pathlib import Path

import pytest

from vllm_ascend_k3.cli import main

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
