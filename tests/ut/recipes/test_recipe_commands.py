"""What `recipe render` prints."""

import json
import subprocess
import sys

import pytest
from vllm_router.launch_router import parse_router_args

from tests.support.full_size import DEPLOYMENTS, SHIPPED, label
from vllm_ascend_k3.cli import main
from vllm_ascend_k3.deploy import proxy
from vllm_ascend_k3.deploy.network import private_network
from vllm_ascend_k3.errors import CommandError
from vllm_ascend_k3.kv_transfer import STOCK_MODULE
from vllm_ascend_k3.recipes import loading
from vllm_ascend_k3.recipes.commands import processes
from vllm_ascend_k3.recipes.schema import RecipeError

RECORDER = f"""#!{sys.executable} -S
import json, os, sys
print(json.dumps([[os.path.basename(sys.argv[0]), *sys.argv[1:]], dict(os.environ)]))
"""


def value(process, flag, default=None):
    return process.command[process.command.index(flag) + 1] if flag in process.command else default


def test_a_shell_runs_what_the_json_says_and_users_text_stays_text(tmp_path, capsys):
    odd = """/my models/it's $(touch x) `touch y` "K3"; \\ é"""
    settings = [f"{field}={json.dumps(odd)}" for field in ("model.path", "draft.path", "environment.NOTE")]
    settings += [f"options.served_model_name={json.dumps('--' + odd)}", f"summary={json.dumps(odd)}"]
    arguments = ["recipe", "render", "a3-xpyd", "--node=0", *(f"--set={x}" for x in settings)]
    assert main(arguments) == 0
    script = capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0
    expected = json.loads(capsys.readouterr().out)["processes"]

    (programs := tmp_path / "bin").mkdir()
    for name in ("vllm", "vllm-router", "mooncake_master", "nginx"):
        (programs / name).write_text(RECORDER)
        (programs / name).chmod(0o755)
    run = subprocess.run(
        ["/bin/sh", "-ec", script], cwd=tmp_path, env={"PATH": programs}, capture_output=True
    )
    calls = list(map(json.loads, run.stdout.splitlines()))

    assert [command for command, _ in calls] == [process["command"] for process in expected]
    assert all(
        process["environment"].items() <= got.items()
        for process, (_, got) in zip(expected, calls, strict=True)
    )
    assert {odd, f"--served-model-name=--{odd}"} <= set(calls[1][0]) and calls[1][1]["NOTE"] == odd
    assert {path.name for path in tmp_path.iterdir()} == {"bin", "k3-mooncake.json", "k3-nginx.conf"}
    assert (tmp_path / "k3-nginx.conf").stat().st_mode & 0o777 == 0o600
    assert (
        json.loads((tmp_path / "k3-mooncake.json").read_text())["master_server_address"] == "192.0.2.1:8001"
    )


@pytest.mark.parametrize(("name", "point"), [*SHIPPED, *((path, None) for path in DEPLOYMENTS)], ids=label)
def test_no_npu_and_no_port_is_taken_twice(name, point):
    recipe, npus, ports = loading.read(name).at(point), [], []
    for process in processes(recipe):
        ports += [(process.node, process.port)] * bool(process.port)
        if role := recipe.roles.get(process.role):
            visible = process.environment["ASCEND_RT_VISIBLE_DEVICES"].split(",")
            engines = int(value(process, "--data-parallel-size-local", 1 if role.external_lb else role.dp))
            assert len(visible) == engines * role.tp * role.pp // int(value(process, "--nnodes", 1))
            npus += [(process.node, int(npu)) for npu in visible]
            transfer = json.loads(value(process, "--kv-transfer-config", "{}"))
            handoff = transfer.get("kv_connector_extra_config", {}).get("connectors", [transfer])[0]
            if handoff:
                ports += [(process.node, handoff["kv_port"] + x) for x in range(role.npus + role.dp)]
    assert len(set(npus)) == len(npus) == sum(role.count * role.npus for role in recipe.roles.values())
    assert max(npu for _, npu in npus) < recipe.npus_per_node and len(set(ports)) == len(ports)


def test_engines_fill_nodes_and_join_the_first():
    changes = {"roles": {"both": {"dp": 7, "tp": 8}}, "cluster": {"port": 9000}}
    first, *others = processes(loading.read("a3-4node").at(None, [changes]))
    assert (value(first, "--port"), value(first, "--data-parallel-size-local")) == ("9000", "2")
    assert [value(x, "--data-parallel-start-rank") for x in others] == ["2", "4", "6"]
    assert [value(x, "--data-parallel-size-local") for x in others] == ["2", "2", "1"]
    assert {value(x, "--data-parallel-address") for x in (first, *others)} == {first.address}
    assert all("--headless" in x.command and x.environment["HCCL_IF_IP"] == x.address for x in others)


def test_the_router_knows_every_server():
    *others, router, _ = processes(loading.read("a3-xpyd").at("throughput"))
    listed = [
        (flag, url) for flag, url in zip(router.command, router.command[1:], strict=False) if "//" in url
    ]
    servers = [x for x in others if x.port and x.role != "store"]
    assert listed == [(f"--{x.role}", f"http://{x.address}:{x.port}") for x in servers] and len(servers) == 12

    *replicas, router, _ = processes(loading.read("a3-1node").at(None, [{"roles": {"both": {"count": 2}}}]))
    assert router.command[-3:] == ["--worker-urls", *(f"http://{x.address}:{x.port}" for x in replicas)]


def test_a_single_node_stays_on_loopback():
    [server] = processes(loading.read("a3-1node").at())
    assert value(server, "--host") == "127.0.0.1"


def handoffs(name, point, *changes):
    """Of each process with an API."""
    servers = [x for x in processes(loading.read(name).at(point, changes)) if x.port and x.environment]
    transfers = [json.loads(value(server, "--kv-transfer-config")) for server in servers]
    return [x["kv_connector_extra_config"].get("connectors", [x])[0] for x in transfers]


OFF = {"environment": {"VLLM_ASCEND_K3_LAYERS": "none"}}


@pytest.mark.parametrize("off", [OFF, {"roles": {"decode": OFF}}], ids=["everywhere", "on decode"])
def test_the_off_switch_gives_both_sides_the_stock_connector(off):
    settings = {"connector": {"kv_lease_duration": 60, "transfer_timeout": 5}}
    found = [
        (x["kv_connector"], x["kv_connector_extra_config"]) for x in handoffs("a3-xpyd", None, off, settings)
    ]
    assert found == [("MooncakeConnectorV2", {"kv_lease_duration": 60})] * 8


@pytest.mark.long
def test_the_off_switch_lets_no_two_sequences_share_an_offer(monkeypatch):
    from vllm import SamplingParams
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    def decode(name, *changes):
        return [x for x in processes(loading.read(name).at(None, changes)) if "serve" in x.command][-1]

    for unlimited in (decode("a3-pd"), decode("a3-1node", OFF)):
        assert not any(name.startswith("VLLM_MAX_") for name in unlimited.environment)
    for name, text in decode("a3-pd", OFF).environment.items():
        monkeypatch.setenv(name, text)
    CompletionRequest(prompt=[1, 2, 3])
    with pytest.raises(Exception, match="n must be at most 1"):
        SamplingParams(n=2)
    with pytest.raises(Exception, match="prompt list length 2"):
        CompletionRequest(prompt=["a", "b"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"environment": {"VLLM_MAX_N_SEQUENCES": 4}}, "wrong text"),
        ({"options": {"additional_config": {"recompute_scheduler_enable": True}}}, "ends replies early"),
        (
            {"options": {"additional_config": {"scheduler_config": {"recompute_scheduler_enable": "true"}}}},
            "ends replies early",
        ),
    ],
)
def test_the_off_switch_refuses_what_would_give_wrong_replies(changes, cause):
    processes(loading.read("a3-pd").at(None, [changes]))
    with pytest.raises(RecipeError, match=cause):
        processes(loading.read("a3-pd").at(None, [OFF, changes]))


@pytest.mark.parametrize(
    ("changes", "allowed"),
    [
        ({}, True),
        ({"store": {"gib_per_npu": 1}}, False),
        ({"roles": {"decode": {"tp": 4}}}, False),
        ({"roles": {"decode": {"options": {"decode_context_parallel_size": 2}}}}, False),
        ({"roles": {"decode": {"dcp": 8}}}, True),
        ({"roles": {"decode": {"dcp": 2}}, "connector": {"flash_mla": True}}, True),
    ],
    ids=["alike", "store", "tp", "dcp", "dcp with 96 heads", "asked for"],
)
def test_flash_mla_is_on_for_both_sides_or_for_neither(changes, allowed):
    a5 = {"chip": "a5", "roles": {"prefill": {"tp": 8}, "decode": {"tp": 8}}}
    settings = [x["kv_connector_extra_config"] for x in handoffs("a3-pd", None, a5, changes)]
    assert [x.get("flash_mla", True) for x in settings] == [allowed] * 2


@pytest.mark.parametrize(("name", "point"), SHIPPED, ids=label)
def test_no_timeout_ends_a_slow_start_or_a_long_reply(name, point):
    recipe = loading.read(name).at(point)
    for process in processes(recipe):
        if process.role == "router":
            args = parse_router_args(process.command[1:])
            # The longest reply, at five tokens a second.
            assert args.request_timeout_secs > recipe.options.max_model_len / 5
            assert args.worker_startup_timeout_secs >= 7200
        elif process.role in recipe.roles:
            assert int(process.environment["VLLM_ENGINE_READY_TIMEOUT_S"]) >= 7200
            step = process.environment.get("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS")
            assert step == ("30000" if "decode" in recipe.roles else None)


def test_a_preset_s_own_timeout_stays():
    [server] = processes(
        loading.read("a3-1node").at(None, [{"environment": {"VLLM_ENGINE_READY_TIMEOUT_S": 9}}])
    )
    assert server.environment["VLLM_ENGINE_READY_TIMEOUT_S"] == "9"


CONNECTORS = ["K3MooncakeConnector", "MooncakeConnectorV2"]


@pytest.mark.parametrize("name", CONNECTORS)
def test_decode_is_told_every_node_that_prefills(name):
    changes = {"roles": {"prefill": {"count": 2}}, "connector": {"name": name, "peers": ["10.1.0.0/24"]}}
    found = handoffs("a3-8node-pd", None, changes)
    nodes = [f"192.0.2.{node}" for node in range(1, 9)]
    peers = [x["kv_connector_extra_config"].get("peers") for x in found]
    assert peers == [None] * 2 + [[*nodes, "10.1.0.0/24"]] * 4
    module = None if name == "K3MooncakeConnector" else STOCK_MODULE
    assert {(x["kv_connector"], x.get("kv_connector_module_path")) for x in found} == {(name, module)}


def settings_in(process):
    [text] = process.files.values()
    return dict(line.removeprefix("ock.mmc.").split(" = ") for line in text.splitlines())


@pytest.mark.parametrize("chip", ["a3", "a5"])
def test_memcache_gets_each_prefill_npus_share_once(chip):
    recipe = loading.read(f"{chip}-8node-pd").at(
        None, [{"store": {"gib_per_npu": 10, "backend": "memcache"}}]
    )
    meta, *clients = (x for x in processes(recipe) if x.files and x.role != "proxy")
    given = 0
    for process in clients:
        settings = settings_in(process)
        assert settings["meta_service_url"] == f"tcp://{meta.address}:{meta.port}"
        assert (
            settings["local_service.config_store_url"] == settings_in(meta)["meta_service.config_store_url"]
        )
        assert process.environment["MMC_LOCAL_CONFIG_PATH"] in process.files
        ranks = recipe.roles["prefill"].tp if process.role == "prefill" else 1
        given += ranks * int(settings["local_service.dram.size"].removesuffix("GB"))
    assert given == 10 * recipe.roles["prefill"].npus


@pytest.mark.parametrize("backend", ["mooncake", "memcache"])
@pytest.mark.parametrize("name", CONNECTORS)
def test_the_store_is_ours_and_has_the_model_s_id(name, backend):
    changes = {"connector": {"name": name, "model_id": "mine"}, "store": {"backend": backend}}
    prefill = next(x for x in processes(loading.read("a3-xpyd").at(None, [changes])) if x.role == "prefill")
    transfer = json.loads(value(prefill, "--kv-transfer-config"))
    _, store = transfer["kv_connector_extra_config"]["connectors"]
    assert (store["kv_connector"], transfer["kv_load_failure_policy"]) == ("K3StoreConnector", "recompute")
    assert store["kv_connector_extra_config"]["model_id"] == "mine"
    assert store["kv_connector_extra_config"].get("backend", "mooncake") == backend


@pytest.mark.parametrize("domains", [None, [], ""], ids=repr)
@pytest.mark.parametrize(("name", "point"), SHIPPED, ids=label)
def test_no_server_may_fetch_an_image_unless_domains_are_listed(name, point, domains):
    recipe = loading.read(name).at(point, [{"options": {"allowed_media_domains": domains}}])
    allowed = {value(x, "--allowed-media-domains") for x in processes(recipe) if x.role in recipe.roles}
    assert allowed == {"none:send-images-inline"}


def test_a_listed_domain_cannot_redirect():
    listed = {"options": {"allowed_media_domains": ["images.example"]}}
    [server] = processes(loading.read("a3-1node").at(None, [listed]))
    assert value(server, "--allowed-media-domains") == "images.example"
    assert server.environment["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] == "0"


def test_only_the_proxy_faces_clients_and_nginx_accepts_its_config(tmp_path):
    here = {"cluster": {"addresses": ["127.0.0.2", "127.0.0.3"]}, "options": {"api_key": "s3cret"}}
    *_, router, front = processes(loading.read("a3-pd").at(None, [here]))
    assert (value(router, "--host"), front.role, front.port) == ("127.0.0.1", "proxy", 8000)
    (tmp_path / proxy.CONFIG_FILE).write_text(front.files[proxy.CONFIG_FILE])
    with private_network() as network:  # The check binds the port.
        subprocess.run([*proxy.local_command(tmp_path), "-t"], check=True, preexec_fn=network.enter)


@pytest.mark.parametrize("name", ["a3-1node", "a3-4node", "a3-xpyd", "a5-8node-pd"])
@pytest.mark.parametrize(
    "key",
    [
        {"options": {"api_key": "s3cret"}},
        {"options": {"api_key": ["s3cret"]}},
        {"environment": {"VLLM_API_KEY": "s3cret"}},
    ],
)
def test_a_key_reaches_every_port_and_no_command_line(name, key):
    for process in processes(loading.read(name).at(None, [key])):
        assert "s3cret" not in " ".join(process.command)
        if process.port and process.role not in ("store", "proxy"):
            assert process.environment["VLLM_API_KEY"] == "s3cret"
            assert process.role == "router" or value(process, "--middleware").endswith("RequireKey")


@pytest.mark.parametrize(
    "changes",
    [
        *({"options": {"api_key": key}} for key in ('s3cret"; }', "$s3cret", "", ["s3cret", "other"], 5)),
        {"roles": {"decode": {"options": {"api_key": "s3cret"}}}},
    ],
)
def test_a_key_that_cannot_guard_every_port_is_refused_and_not_quoted(changes):
    with pytest.raises(CommandError, match=r"options\.api_key") as error:
        loading.read("a3-pd").at(None, [changes])
    assert "s3cret" not in str(error.value)
